"""Cuts a document into pieces for a model, and works its answers back in."""
