"""Speculative decoding: drafters and verifiers. They are pure Python and import no back end."""
