"""Find a Hugging Face model, build its skeleton and stream its tensors."""
