"""Finding the place in a known text from which the model is copying."""
