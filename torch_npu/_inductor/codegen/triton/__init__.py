"""Emission of Triton source from a planned kernel."""
