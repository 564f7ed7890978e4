"""The error for a model that a GGUF file would not reproduce."""

from prep.errors import UserError


class NotForGguf(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"--format gguf cannot hold this model: {cause}. Export it with `--format merged --base original` "
            "instead, and give that folder to llama.cpp's convert_hf_to_gguf.py, which knows more models."
        )
