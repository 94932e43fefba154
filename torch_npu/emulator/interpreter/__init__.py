"""Runs Triton kernels: front end, then Triton IR, then one NumPy call per operation and program."""
