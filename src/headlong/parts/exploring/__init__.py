"""What every search stands on: scores for any path, and drafts that save passes."""
