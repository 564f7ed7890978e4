"""The parts of a decoder layer as transformers builds them, and what each keeps for backward."""
