"""Drafting with networks that were trained for the target: published ones, and our own."""
