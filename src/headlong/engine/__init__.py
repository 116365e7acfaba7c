"""The scheduler, and the three decoding loops that it batches."""
