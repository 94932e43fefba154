"""Emission of the Python module that allocates buffers and launches kernels."""
