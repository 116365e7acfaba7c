"""Searches and guides: methods that look for another answer than plain decoding's."""
