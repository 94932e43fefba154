"""Builds the launch sequence of a forward or a backward pass."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sympy
import torch

from ...codegen import pipeline
from ...codegen.ir import axes, ops
from ...codegen.ir.buffers import get_buffer_length
from ...codegen.ir.nodes import Axis, Kernel, Load, Reduce, Value, walk
from ...codegen.launch import LaunchSequence, TritonLaunch
from ...codegen.triton.signature import Signature, select_index_type
from ...reasons import Reason, ReasonCode
from ...runtime.source import TritonSource
from ...target.chips import Chip
from . import kernels
from .descriptors import Descriptors
from .emitter import AttentionEmitter, KernelSpec
from .heuristics import create_planner
from .pipelined_kernels import PIPELINED_EMITTERS, PipelinedQueryGradientEmitter
from .planner import MIN_TILE, AttentionPlanner, Plan
from .problem import Attention, Scratch, Tensor, UnsupportedAttention

_STATISTICS = ("lse", "max_scores")


@dataclass(frozen=True)
class _PlannedKernel:
    """One kernel with its candidate plans, largest tiles first."""

    emitter_class: type[AttentionEmitter]
    spec: KernelSpec
    plans: Sequence[Plan]
    chip: Chip

    def _select_index_type(self) -> torch.dtype:
        attention = self.spec.attention
        mods = attention.mods
        tensors = [*attention.tensors.values(), *self.spec.traversal.tensors, *filter(None, [self.spec.stored_mask])]
        captured = (value.buffer for value in walk([mods.mask, mods.score.value]) if isinstance(value, Load))
        lengths = {*map(get_buffer_length, (*captured, *(tensor.buffer for tensor in tensors)))}
        lengths |= {sympy.prod(tensor.sizes) for tensor in tensors}
        return select_index_type(lengths)

    def _generate_sources(self, emitters: Sequence[AttentionEmitter]) -> Iterator[TritonSource]:
        yield from [emitter.create_source() for emitter in emitters]
        space = self.spec.attention.space
        cause = (
            f"the minimum tile size {MIN_TILE} does not fit on {self.chip.name}; simplify score_mod and mask_mod, "
            f"or reduce qk_head_dim={space.qk_head_dim.size} and v_head_dim={space.v_head_dim.size}"
        )
        raise UnsupportedAttention(self.spec.attention.source_line, cause)

    def create_launch(self) -> TritonLaunch:
        signature = Signature((), (), self._select_index_type())
        descriptors = Descriptors(signature)
        emitters = [self.emitter_class(self.spec, plan, self.chip, signature, descriptors) for plan in self.plans]
        for axis in self.spec.attention.space:
            emitters[0].print_operand(emitters[0].to_index(axis.size))
        for emitter in emitters:
            emitter.emit_kernel()
        sources = self._generate_sources(emitters)
        writes = [output.buffer for output in emitters[0].written]
        return TritonLaunch(
            name_prefix=f"flex_attention_{self.emitter_class.role}",
            source=next(sources),
            smaller_sources=sources,
            arguments=[*signature.arguments, *descriptors.arguments],
            reads=[buffer for buffer in signature.pointers if buffer not in writes],
            writes=writes,
        )


def _add_scratch(sequence: LaunchSequence, dtype: torch.dtype, *shape: sympy.Expr) -> Tensor:
    return Tensor.create_contiguous(sequence.add_scratch(dtype, sympy.prod(shape)), *map(sympy.sympify, shape))


def _create_scratch(sequence: LaunchSequence) -> Scratch:
    tensors: dict[str, Tensor] = {}

    def get_scratch(name: str, dtype: torch.dtype, length: int) -> Tensor:
        if name not in tensors:
            tensors[name] = _add_scratch(sequence, dtype, length)
        assert length <= tensors[name].sizes[0], f"scratch buffer {name} has fewer than {length=} elements"
        return tensors[name]

    return get_scratch


def _add_tensors(attention: Attention, **tensors: Tensor) -> Attention:
    return dataclasses.replace(attention, tensors={**attention.tensors, **tensors})


def _plan_kernel(
    sequence: LaunchSequence, emitter_class: type[AttentionEmitter], planner: AttentionPlanner
) -> _PlannedKernel:
    """Plan the kernel of `emitter_class`. Under mask-out, also append the mask kernel's launch to `sequence`."""
    attention, traversal, chip = planner.attention, planner.traversal, planner.chip
    mask_mode = planner.select_mask_mode()
    spec = KernelSpec(attention, traversal)
    if mask_mode.is_stored:
        *outer_shape, row_count = planner.mask_outer_shape
        shape = *outer_shape, planner.select_mask_slot_count(), row_count, traversal.loop_block_size
        spec = KernelSpec(attention, traversal, _add_scratch(sequence, torch.int8, *shape))
        mask_kernel = _PlannedKernel(kernels.MaskEmitter, spec, planner.create_mask_plans(), chip)
        sequence.launches.append(mask_kernel.create_launch())
    sequence.reasons.append(Reason(ReasonCode.MASK_MODE, mask_mode.reason))
    plans = planner.create_plans(mask_mode)
    if plans[0].pipeline:
        spec = dataclasses.replace(spec, scratch=_create_scratch(sequence))
        emitter_class = PIPELINED_EMITTERS[emitter_class.role]
    return _PlannedKernel(emitter_class, spec, plans, chip)


def _build_combine_kernels(
    attention: Attention, split_results: dict[str, Tensor], split_count: int
) -> Iterator[Kernel]:
    """Yield the kernels that combine the splits' results, each weighted by its fraction of the row sum."""
    space, split_axis = attention.space, Axis(split_count)
    *row, v_head_dim = map(Axis, (space.batch.size, space.head_count, space.query.size, space.v_head_dim.size))

    def reduce_splits(kind: str, value: Value) -> Value:
        return Reduce(torch.float32, kind, (value,), frozenset([split_axis]))

    lse = split_results["lse"].load(split_axis, *row)
    shift = ops.where(ops.eq(reduce_splits("max", lse), -math.inf), 0.0, reduce_splits("max", lse))
    weight = ops.op("exp2", ops.sub(lse, shift))
    row_sum = reduce_splits("sum", weight)
    weighted = reduce_splits("sum", ops.mul(weight, split_results["out"].load(split_axis, *row, v_head_dim)))
    out = ops.div(weighted, ops.where(ops.eq(row_sum, 0.0), 1.0, row_sum))
    yield Kernel((attention.tensors["out"].store(out, *row, v_head_dim),))
    statistics = {"lse": ops.add(shift, ops.op("log2", row_sum))}
    if "max_scores" in split_results:
        statistics["max_scores"] = reduce_splits("max", split_results["max_scores"].load(split_axis, *row))
    if stores := [
        tensor.store(statistics[name], *row) for name, tensor in attention.tensors.items() if name in statistics
    ]:
        yield Kernel(tuple(stores))


def build_forward(attention: Attention, chip: Chip, name: str) -> LaunchSequence:
    sequence = LaunchSequence(name)
    planner = create_planner(attention, "forward", attention.key_traversal, chip)
    planned = _plan_kernel(sequence, kernels.ForwardEmitter, planner)
    split_count = planner.select_split_count(planned.plans[0])
    if split_count == 1:
        sequence.launches.append(planned.create_launch())
        return sequence
    cause = f"query_count={attention.space.query.size} does not occupy core_count={chip.cube_cores}"
    sequence.reasons.append(Reason(ReasonCode.SPLIT_KEYS, f"split keys: split_count={split_count}, because {cause}"))
    shape = attention.tensors["out"].sizes
    split_results = {"out": _add_scratch(sequence, torch.float32, split_count, *shape)}
    names = (name for name in _STATISTICS if name == "lse" or name in attention.tensors)
    split_results |= {name: _add_scratch(sequence, torch.float32, split_count, *shape[:-1]) for name in names}
    split_attention = _add_tensors(attention, **split_results)
    spec = dataclasses.replace(planned.spec, attention=split_attention, split_axis=Axis(split_count))
    sequence.launches.append(dataclasses.replace(planned, spec=spec).create_launch())
    for kernel in _build_combine_kernels(attention, split_results, split_count):
        pipeline.add_kernel(sequence, axes.canonicalize_axes(kernel), chip)
    return sequence


def _build_statistics_kernel(attention: Attention, chip: Chip) -> Kernel:
    space, tensors = attention.space, attention.tensors
    *row, v_head_dim = map(Axis, (space.batch.size, space.head_count, space.query.size, space.v_head_dim.size))
    product = ops.mul(tensors["out"].load(*row, v_head_dim), tensors["dout"].load(*row, v_head_dim))
    out_dot_dout = Reduce(torch.float32, "sum", (product,), frozenset([v_head_dim]))
    dlse = tensors["dlse"].load(*row) if "dlse" in tensors else None
    shift, delta = kernels.compute_row_statistics(out_dot_dout, dlse, tensors["lse"].load(*row), chip)
    return Kernel((tensors["shift"].store(shift, *row), tensors["delta"].store(delta, *row)))


def build_backward(attention: Attention, chip: Chip, name: str) -> LaunchSequence:
    """Use two kernels, so that the gradients of queries, keys and values need no atomics and are deterministic."""
    assert attention.query_traversal
    sequence, row_shape = LaunchSequence(name), attention.tensors["lse"].sizes
    statistics = {name: _add_scratch(sequence, torch.float32, *row_shape) for name in ("shift", "delta")}
    emitter_classes = kernels.QueryGradientEmitter, kernels.KeyGradientEmitter
    for emitter_class, traversal in zip(emitter_classes, (attention.key_traversal, attention.query_traversal)):
        planner = create_planner(_add_tensors(attention, **statistics), emitter_class.role, traversal, chip)
        planned = _plan_kernel(sequence, emitter_class, planner)
        if planned.emitter_class is PipelinedQueryGradientEmitter:  # it would compute them again for each chunk
            pipeline.add_kernel(
                sequence, axes.canonicalize_axes(_build_statistics_kernel(planner.attention, chip)), chip
            )
        sequence.launches.append(planned.create_launch())
    return sequence
