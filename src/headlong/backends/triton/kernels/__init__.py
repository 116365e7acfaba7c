"""The kernels. The order of every sum depends only on the model's shapes and a row's position.

No argument of a kernel depends on the pass: the row count and all lengths are read from device
memory. So one compiled kernel serves every pass, and a CUDA graph can be replayed for any.

A barrier stands between reading and writing the same memory, since the compiler may give the two
to different threads.
"""
