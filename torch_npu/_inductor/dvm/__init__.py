"""The backend that generates kernels for DVM, the vendor's kernel virtual machine."""

from . import config

__all__ = ["config"]
