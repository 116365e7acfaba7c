"""The page that shows how answers were decoded."""
