"""`python -m prep`."""

from prep.cli import main

main(prog_name="prep")
