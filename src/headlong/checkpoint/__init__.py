"""Finding and reading the files of a Hugging Face checkpoint."""
