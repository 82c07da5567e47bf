"""Word vector files and Hugging Face models."""
