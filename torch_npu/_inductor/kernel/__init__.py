"""Lowerings of matmuls, scans, gathers and scatters, pooling and attention."""
