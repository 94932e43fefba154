"""Selection of tiles, loops and splits for a kernel."""
