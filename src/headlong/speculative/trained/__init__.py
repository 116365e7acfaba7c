"""Drafting with the networks that `headlong train` makes."""
