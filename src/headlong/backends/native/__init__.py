"""The native back end: our own kernels on the CPU."""
