"""Decoding methods, as small parts. They are pure Python and import no back end."""
