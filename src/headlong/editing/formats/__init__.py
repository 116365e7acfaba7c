"""Document formats. Each finds the prose of a file, and writes changes back into it."""
