"""INDUCTOR_ASCEND_CHECK_ACCURACY=1: compares each generated kernel with a reference as it runs.

The reference is Inductor's own loop body, evaluated with PyTorch's CPU operators on the kernel's real arguments. It
shares nothing with the tile IR, the planner or the emitters, and an earlier kernel's error does not propagate into it.
"""
