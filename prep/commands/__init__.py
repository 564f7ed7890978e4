"""One module for each `prep` command."""
