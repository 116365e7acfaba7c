"""Speed measurements. docs/reference/benchmarks.md says how to run them."""
