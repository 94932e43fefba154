"""Runs the Ascend compiler's output on the host, for its values and for an estimate of its time on a 910B or an A3."""
