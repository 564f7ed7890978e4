"""Find a Hugging Face model, describe its structure and stream its tensors.

Only this package uses transformers' private names. tests/hf/test_private_names.py pins each of them.
"""
