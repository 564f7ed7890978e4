"""Images: their bytes and pixels, their tokens, and what the decoder is given for them. Start at image.py."""
