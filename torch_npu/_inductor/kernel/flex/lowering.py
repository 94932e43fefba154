"""Lowers FlexAttention's two higher-order operators to template buffers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as inductor_lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE
from torch.utils._ordered_set import OrderedSet

from ... import target
from ...codegen.ir import ops
from ...codegen.ir.nodes import Axis
from ...codegen.launch import CallSite, LaunchSequence
from ...runtime import compiler
from ...target.chips import Chip
from . import launches, mods
from .problem import Attention, BlockList, BlockTraversal, IterationSpace, Tensor, UnsupportedAttention

_FRAME_PATTERN = re.compile(r'File "(.*)", line (\d+)')
_ROW_TENSORS = ("lse", "max_scores", "dlse")  # one element per query


@dataclass(frozen=True)
class _BlockMask:
    """A `BlockMask`. Each group holds the counts and indices of the partial blocks, then of the full ones."""

    key_lists: Sequence[Any] = ()
    query_lists: Sequence[Any] = ()
    query_block_size: int | None = None
    key_block_size: int | None = None


@dataclass(frozen=True)
class _Call:
    inputs: Mapping[str, ir.TensorBox]
    blocks: _BlockMask
    graphs: mods.Graphs
    captured: Sequence[Any]
    scale: Any
    options: Mapping[str, Any]
    source_line: str


class AttentionBuffer(ir.TemplateBuffer):
    """The result `name` of `call`. The kernels write the other `results`, and add to `gradients`, in place."""

    def __init__(
        self,
        call: _Call,
        name: str,
        layout: ir.Layout,
        results: Mapping[str, ir.TensorBox],
        gradients: Mapping[int, ir.TensorBox],
    ) -> None:
        self.call, self.gradients = call, gradients
        self.tensors: dict[str, Any] = {**call.inputs, **results, name: self}
        written = [*results.values(), *gradients.values()]
        read = [*call.inputs.values(), *call.blocks.key_lists, *call.blocks.query_lists, *call.captured]
        super().__init__(layout, [x for x in (*read, *written) if isinstance(x, ir.IRNode)], None)
        self.mutation_outputs = [ir.MutationOutput(ir.NoneLayout(device=layout.device), x, self) for x in written]

    def get_outputs(self) -> list[ir.Buffer]:
        return [self, *self.mutation_outputs]

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> OrderedSet[sympy.Symbol]:
        layouts = [node.get_layout() for node in (self, *self.inputs)]
        expressions = [x for layout in layouts for x in (*layout.size, *layout.stride, layout.offset)]
        expressions = [x for x in (*expressions, *self.call.captured, self.call.scale) if isinstance(x, sympy.Expr)]
        return OrderedSet((free_unbacked_symbols if unbacked_only else free_symbols)(expressions))

    @property
    def call_site(self) -> CallSite:
        operator = "higher_order.flex_attention" + "_backward" * ("dq" in self.tensors)
        return CallSite(self.get_layout().device, (operator,), (self.call.source_line,), names_kernels=False)

    def build_launches(self, chip: Chip) -> LaunchSequence:
        call, blocks, device = self.call, self.call.blocks, self.get_layout().device
        tensors = {name: Tensor.from_node(x, 3 if name in _ROW_TENSORS else 4) for name, x in self.tensors.items()}
        batch_size, head_count, query_length, qk_head_dim = tensors["q"].sizes
        _, kv_head_count, key_length, v_head_dim = tensors["v"].sizes
        static_sizes = head_count, kv_head_count, qk_head_dim, v_head_dim
        head_count, kv_head_count, *head_dims = map(V.graph.sizevars.guard_int, static_sizes)
        axis_sizes = batch_size, kv_head_count, head_count // kv_head_count, query_length, key_length, *head_dims
        space = IterationSpace(*map(Axis, axis_sizes))
        gradients = {i: Tensor.from_node(node, len(node.get_size())) for i, node in self.gradients.items()}
        try:
            traced = mods.trace_mods(
                call.graphs, space, tensors["q"].buffer.dtype, call.scale, gradients, chip, blocks.key_block_size
            )
        except NotImplementedError as error:
            cause = f"in score_mod or mask_mod, {str(error).split(';')[0]}"
            raise UnsupportedAttention(call.source_line, cause) from error
        axes, block_sizes = (space.query, space.key), (blocks.query_block_size, blocks.key_block_size)
        key_traversal = BlockTraversal(*axes, *block_sizes, *_to_block_lists(blocks.key_lists))
        query_traversal = BlockTraversal(*axes[::-1], *block_sizes[::-1], *_to_block_lists(blocks.query_lists))
        on_gpu = device.type == "cuda" and compiler.runs_on_hardware(device)
        backward = query_traversal if "dq" in tensors else None
        attention = Attention(space, tensors, traced, key_traversal, backward, call.options, call.source_line, on_gpu)
        return (launches.build_backward if backward else launches.build_forward)(attention, chip, self.get_name())


def _to_block_lists(group: Sequence[Any]) -> list[BlockList]:
    pairs = (pair for pair in zip(group[::2], group[1::2], strict=True) if pair[0] is not None)
    return [BlockList(Tensor.from_node(counts, 3), Tensor.from_node(indices, 4)) for counts, indices in pairs]


def _find_user_source_line() -> str:
    frames = _FRAME_PATTERN.findall(V.graph.current_node.meta.get("stack_trace") or "")
    user_frames = [frame for frame in frames if not Path(frame[0]).is_relative_to(Path(torch.__file__).parent)]
    return ":".join(user_frames[-1]) if user_frames else "the top of the compiled function"


def _realize_input(x: Any) -> Any:
    if not isinstance(x, ir.IRNode):
        return x
    stored = ir.ExternKernel.realize_input(x)
    ir.as_storage_and_layout(stored, freeze=True)
    return stored if isinstance(stored, ir.TensorBox) else ir.TensorBox(stored)


def _require_contiguous_rows(x: ir.TensorBox) -> ir.TensorBox:
    if not ir.is_storage_and_layout(x) or isinstance(x.get_layout(), ir.FlexibleLayout):
        x.realize()
    stored = _realize_input(x)
    if stored.get_stride()[-1] == 1 or stored.get_size()[-1] == 1:
        return stored
    return _realize_input(ir.ExternKernel.require_contiguous(ir.ExternKernel.copy_input(stored)))


def _parse_block_mask(block_mask: Sequence[Any], query: ir.TensorBox, backward: bool, source_line: str) -> _BlockMask:
    query_size, key_size = (V.graph.sizevars.guard_int(size) for size in block_mask[-3:-1])
    if query_size == key_size == _LARGE_SPARSE_BLOCK_SIZE:  # PyTorch's sentinel for "no block mask"
        return _BlockMask()
    key_lists, query_lists = block_mask[2:6], block_mask[6:10] if backward else ()
    if backward and query_lists[0] is None:
        raise UnsupportedAttention(source_line, "gradients require a BlockMask created with compute_q_blocks=True")
    mask_sizes = [1, 1, *key_lists[0].get_size()][-3:-1]
    for dimension, actual, expected in zip(("batches", "heads"), mask_sizes, query.get_size(), strict=False):
        if actual != 1 and V.graph.sizevars.guard_or_false(sympy.Lt(actual, expected)):
            cause = f"the BlockMask has {actual} {dimension}, expected 1 or the query's {expected}"
            raise UnsupportedAttention(source_line, cause)
    return _BlockMask([*map(_realize_input, key_lists)], [*map(_realize_input, query_lists)], query_size, key_size)


def _parse_call(
    inputs: Mapping[str, Any],
    score: ir.Subgraph,
    joint: ir.Subgraph | None,
    block_mask: Sequence[Any],
    scale: Any,
    options: Mapping[str, Any],
    score_captured: Sequence[Any] = (),
    mask_captured: Sequence[Any] = (),
) -> _Call:
    query, line = inputs["q"], _find_user_source_line()
    dtypes = {inputs[name].get_dtype() for name in "qkv"}
    if len(dtypes) > 1 or not dtypes <= {torch.float32, *ops.HALF_TYPES}:
        names = " and ".join(sorted(map(str, dtypes)))
        raise UnsupportedAttention(line, f"input dtypes are {names}, expected all float16, bfloat16 or float32")
    batch_size, kv_batch_size = query.get_size()[0], inputs["k"].get_size()[0]
    if kv_batch_size != 1 and not V.graph.sizevars.guard_or_false(sympy.Eq(batch_size, kv_batch_size)):
        raise UnsupportedAttention(line, f"key batch size is {kv_batch_size}, expected 1 or the query's {batch_size}")
    stored = {name: _require_contiguous_rows(x) for name, x in inputs.items() if x is not None}
    captured = list(map(_realize_input, score_captured)), list(map(_realize_input, mask_captured))
    chip = target.get_chip(query.get_device())
    all_captured = [*captured[0], *captured[1]]
    tensors = [x for x in all_captured if isinstance(x, ir.IRNode) and target.is_supported_device(x.get_device())]
    if not chip.supports_float64 and any(x.get_dtype() == torch.float64 for x in tensors):
        raise UnsupportedAttention(line, f"a mod captures a float64 tensor, which {chip.name} does not support")
    graphs = mods.lower_mods(score, block_mask[-1], joint, captured, query.get_device(), line)
    options = {name: V.graph.sizevars.guard_int(x) if isinstance(x, sympy.Expr) else x for name, x in options.items()}
    blocks = _parse_block_mask(block_mask, query, joint is not None, line)
    return _Call(stored, blocks, graphs, all_captured, scale, options, line)


def _get_eager_layout(index: int) -> ir.FixedLayout:
    return ir.FallbackKernel.tensor_to_layout(V.graph.current_node.meta["val"][index])


def _allocate_result(index: int) -> ir.TensorBox:
    layout = _get_eager_layout(index)
    return inductor_lowering.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=layout.device)


def _lower_forward(q: Any, k: Any, v: Any, score: ir.Subgraph, block_mask: Any, *rest: Any) -> Any:
    if not target.is_supported_device(q.get_device()):
        return None
    call = _parse_call({"q": q, "k": k, "v": v}, score, None, block_mask, *rest)
    lse, max_scores = _allocate_result(1), _allocate_result(2)
    optional = {"lse": (lse, "OUTPUT_LOGSUMEXP"), "max_scores": (max_scores, "OUTPUT_MAX")}
    results = {name: result for name, (result, option) in optional.items() if call.options.get(option, name == "lse")}
    return ir.TensorBox.create(AttentionBuffer(call, "out", _get_eager_layout(0), results, {})), lse, max_scores


def _allocate_gradient(captured: ir.TensorBox) -> ir.TensorBox:
    zeros = inductor_lowering._full(0, captured.get_device(), torch.float32, captured.get_size())
    return _realize_input(ir.ExternKernel.require_contiguous(ir.ExternKernel.copy_input(zeros)))


def _lower_backward(q: Any, k: Any, v: Any, out: Any, lse: Any, dout: Any, dlse: Any, *rest: Any) -> Any:
    if not target.is_supported_device(q.get_device()):
        return None
    if dout is None:  # only the log-sum-exp was used
        dout = inductor_lowering._full(0, out.get_device(), out.get_dtype(), out.get_size())
    call = _parse_call({"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout, "dlse": dlse}, *rest)
    captured = rest[-2]
    gradients = {i: _allocate_gradient(captured[i]) for i in sorted({term.capture for term in call.graphs.terms})}
    results = {"dk": _allocate_result(1), "dv": _allocate_result(2)}
    dq = ir.TensorBox.create(AttentionBuffer(call, "dq", _get_eager_layout(0), results, gradients))
    converted = (
        inductor_lowering.to_dtype(gradients[i], x.get_dtype()) if i in gradients else None
        for i, x in enumerate(captured)
    )
    return dq, results["dk"], results["dv"], tuple(converted)


LOWERINGS = {
    torch.ops.higher_order.flex_attention: _lower_forward,
    torch.ops.higher_order.flex_attention_backward: _lower_backward,
}
