"""Every monkey-patch of PyTorch and triton-ascend, grouped by subject. `install` applies them."""
