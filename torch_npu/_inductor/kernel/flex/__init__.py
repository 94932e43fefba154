"""FlexAttention, forward and backward. docs/attention.md describes the kernels."""

from .lowering import LOWERINGS

__all__ = ["LOWERINGS"]
