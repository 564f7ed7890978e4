"""`--format gguf`: one file for llama.cpp and Ollama. Start at format.py."""
