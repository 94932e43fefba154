"""Analyses and transformations of FX graphs. They install nothing: see `patches`."""
