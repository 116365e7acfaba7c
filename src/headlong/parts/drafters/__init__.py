"""Drafters guess what the model will say next."""
