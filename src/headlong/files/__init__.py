"""Users' files: their encodings, their rows, and the templates that rows fill."""
