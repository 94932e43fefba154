"""From Inductor scheduler nodes to the tile IR, and from there to Triton source."""
