"""The decoding loop, the cache's tables, and the scheduler that batches loops."""
