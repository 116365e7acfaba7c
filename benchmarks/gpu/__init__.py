"""The GPU benchmark, on models with random weights. It needs no download."""
