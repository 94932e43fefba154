"""The description of one FlexAttention call, which is the input of the planner and the emitters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir as inductor_ir
from torch._inductor.virtualized import V

from ...codegen.ir.buffers import get_graph_buffer
from ...codegen.ir.nodes import Address, Axis, Buffer, Load, Param, Store, Value
from ...errors import NpuInductorError

type IndexExpr = sympy.Expr | int
# Returns the buffer with a name. The first call allocates it, with a dtype and a number of elements.
type Scratch = Callable[[str, torch.dtype, int], Tensor]


class UnsupportedAttention(NpuInductorError):
    def __init__(self, source_line: str, cause: str) -> None:
        super().__init__(f"cannot compile the flex_attention call at {source_line}: {cause}")


@dataclass(frozen=True)
class Tensor:
    """A strided view of a buffer."""

    buffer: Buffer
    sizes: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    offset: sympy.Expr = sympy.S.Zero

    @staticmethod
    def create_contiguous(buffer: Buffer, *sizes: sympy.Expr) -> Tensor:
        strides = (sympy.prod(filter(None, sizes[i + 1 :]), sympy.S.One) for i in range(len(sizes)))
        return Tensor(buffer, sizes, tuple(strides))

    @staticmethod
    def from_node(node: inductor_ir.IRNode, rank: int) -> Tensor:
        layout, simplify = node.get_layout(), V.graph.sizevars.simplify
        padding = [sympy.S.One] * (rank - len(layout.size))
        sizes, strides = ([*padding, *map(simplify, group)] for group in (layout.size, layout.stride))
        contiguous = Tensor.create_contiguous(get_graph_buffer(node.get_name()), *sizes)
        if 0 in sizes:
            return contiguous
        # A dimension of size 1 may have any stride, including one that a tensor descriptor does not support.
        strides = [default if n == 1 else x for n, x, default in zip(sizes, strides, contiguous.strides, strict=True)]
        return Tensor(contiguous.buffer, contiguous.sizes, tuple(strides), simplify(layout.offset))

    def get_address(self, *indices: IndexExpr, shift: Value | None = None) -> Address:
        """Return the address of the element at `indices`, advanced by `shift` elements along the last dimension."""
        index = self.offset + sum(i * stride for i, stride in zip(indices, self.strides, strict=True))
        return Address(sympy.expand(index), () if shift is None else ((shift, self.strides[-1]),))

    def load(self, *indices: IndexExpr, shift: Value | None = None, mask: Value | None = None) -> Load:
        return Load(self.buffer.dtype, self.buffer, self.get_address(*indices, shift=shift), mask)

    def store(self, value: Value, *axes: Axis) -> Store:
        return Store(self.buffer, self.get_address(*axes), value, frozenset(axes))

    def broadcast_indices(self, *indices: IndexExpr) -> tuple[IndexExpr, ...]:
        """Return `indices` for the leading dimensions, with 0 for each dimension of size 1."""
        return tuple(0 if size == 1 else index for index, size in zip(indices, self.sizes, strict=False))


class IterationSpace(NamedTuple):
    batch: Axis
    kv_head: Axis
    group: Axis  # the query heads that share one head of keys
    query: Axis
    key: Axis
    qk_head_dim: Axis
    v_head_dim: Axis

    @property
    def head(self) -> sympy.Expr:
        return self.kv_head * self.group.size + self.group

    @property
    def head_count(self) -> sympy.Expr:
        return self.kv_head.size * self.group.size

    @property
    def query_index(self) -> tuple[sympy.Expr, ...]:
        """The batch, head and sequence indices of one query."""
        return self.batch, self.head, self.query

    @property
    def qk_product(self) -> Param:
        """The placeholder for the product of a query and a key, before scaling."""
        return Param(torch.float32, "product", frozenset(self[:5]))

    @property
    def key_tile_start(self) -> Param:
        """The placeholder for the index of a tile's first key."""
        return Param(torch.int32, "key_tile_start", frozenset())

    @property
    def grad_score(self) -> Param:
        """The placeholder for the gradient of the modified score."""
        return Param(torch.float32, "upstream", frozenset(self[:5]))


class BlockList(NamedTuple):
    counts: Tensor  # batch, head, block
    indices: Tensor  # batch, head, block, slot


@dataclass(frozen=True)
class BlockTraversal:
    """Each program takes one tile of `grid_axis`, and loops over the listed blocks of `loop_axis`."""

    grid_axis: Axis
    loop_axis: Axis
    # Without a block mask these are None, and the loop covers the whole axis.
    grid_block_size: int | None = None
    loop_block_size: int | None = None
    partial: BlockList | None = None
    full: BlockList | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for blocks in (self.partial, self.full) if blocks for tensor in blocks]

    def varies_along(self, dimension: int) -> bool:
        """Return whether the block lists differ between batches (`dimension` 0) or heads (`dimension` 1)."""
        return any(tensor.sizes[dimension] != 1 for tensor in self.tensors)


class Scaled(NamedTuple):
    """`value * factor`. A kernel folds `factor` into a multiplication that it needs anyway."""

    value: Value
    factor: float


@dataclass(frozen=True)
class Mods:
    """`score_mod` and `mask_mod`, as functions of `IterationSpace.qk_product` and `IterationSpace.grad_score`."""

    score: Scaled
    gradient: Scaled  # of the product
    mask: Value
    captured_gradients: tuple[Store, ...]
    has_score_mod: bool
    # If false, a score such as -1e9 may act as a mask, and the rounding error of scaling it would overflow `exp`.
    has_small_scores: bool


@dataclass(frozen=True)
class Attention:
    space: IterationSpace
    tensors: Mapping[str, Tensor]
    mods: Mods
    key_traversal: BlockTraversal
    query_traversal: BlockTraversal | None  # for a backward pass
    options: Mapping[str, Any]  # the user's `kernel_options`
    source_line: str  # of the user's call
    on_gpu: bool  # whether it runs on GPU hardware, which has instructions that the emulator lacks

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors["q"].buffer.dtype

    def get_option(self, name: str, default: Any = None) -> Any:
        """Return the kernel option `name` for this pass."""
        prefix = "bwd_" if self.query_traversal else "fwd_"
        return self.options.get(prefix + name, self.options.get(name, default))
