"""Speculative decoding: drafters and verifiers. They run on any back end."""
