"""The Triton back end: our own kernels on an NVIDIA GPU."""
