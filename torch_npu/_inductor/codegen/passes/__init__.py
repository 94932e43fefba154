"""Transformations from kernels to kernels."""
