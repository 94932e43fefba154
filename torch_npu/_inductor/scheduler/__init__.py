"""Fusion, and the backend's interface to Inductor's scheduler."""
