"""From a fused kernel to launches of Triton kernels: the passes in order, planning, splitting and emission."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import sympy
from torch._inductor import config as inductor_config

from ..logs import ir_log, plan_log
from ..reasons import Reason, ReasonCode
from ..target.chips import Chip
from .ir import axes, ops
from .ir.analysis import analyze, find_chain
from .ir.buffers import get_buffer_length
from .ir.nodes import Assert, Kernel, Scan
from .ir.printer import KernelListing
from .ir.sorting import get_batch_axes, is_sort_kernel
from .ir.verifier import verify
from .launch import LaunchSequence, TritonLaunch
from .passes import legalize, masks, reduction_rewrites
from .passes.ascend_accesses import remove_mask_selection, split_strided_indices
from .passes.boolean_reductions import rewrite_boolean_reductions
from .passes.extern_matmul import get_epilogue
from .passes.integer_division import vectorize_division
from .passes.pack_pairs import pack_pairs
from .passes.unroll_concat import unroll_concat
from .passes.value_ranges import ValueRanges, to_range_condition
from .passes.vector_arithmetic import simplify_arithmetic
from .planning.cost_model import LAUNCH_SECONDS
from .planning.fusion_risks import find_recomputed_windows, has_noncontiguous_rows
from .planning.heuristics import create_planner, get_heuristics
from .planning.matmul_selection import get_chain_rejection_reason, select_matmul_implementation, separate_matmuls
from .planning.plan import Plan, Planner, PlanOverrides
from .planning.sorting import SortPlanner
from .planning.split import split_kernel
from .planning.tiling import has_enough_rows
from .triton.emitter import Emitter
from .triton.signature import Signature, select_index_type
from .triton.sorting import SortEmitter

MAX_ACCESSES = 48
MAX_FUSION_SLOWDOWN = 1.3  # by the cost model, which is uncertain by about that much
RETRY_SCALES = (0.85, 0.7, 0.5, 0.25, 0.125, 1 / 32, 1 / 256)
# What max-autotune times besides the planner's choice.
AUTOTUNE_OVERRIDES = (
    PlanOverrides(scale=0.5),
    PlanOverrides(scale=2),
    PlanOverrides(contiguous_bytes=256),
    PlanOverrides(persistent_reduction=False),
    PlanOverrides(num_stages=3),
    PlanOverrides(programs_per_core=2),
)
MATMUL_AUTOTUNE_OVERRIDES = (
    PlanOverrides(scale=0.5),
    PlanOverrides(persistent_grid=True),
    PlanOverrides(persistent_grid=False),
)
NO_OVERRIDES = PlanOverrides()

_default_overrides = ContextVar("default_overrides", default=NO_OVERRIDES)


def get_plan_overrides() -> PlanOverrides:
    return _default_overrides.get()


@contextlib.contextmanager
def override_plans(overrides: PlanOverrides) -> Iterator[None]:
    """Apply `overrides` to the kernels that compile inside the block. It is not part of any cache key."""
    token = _default_overrides.set(overrides)
    try:
        yield
    finally:
        _default_overrides.reset(token)


class Pass(NamedTuple):
    name: str
    run: Callable[[Kernel, Chip], Kernel]


# They change a kernel's axes, so they do not apply to attention.
STRUCTURAL_PASSES = (
    Pass("expand_scaled_dots", lambda kernel, _: kernel.transform(ops.expand_scaled_dot) if kernel.dots else kernel),
    Pass("reduce_vector_dots", lambda kernel, _: reduction_rewrites.reduce_vector_dots(kernel)),
    Pass(
        "rewrite_boolean_reductions",
        lambda kernel, chip: rewrite_boolean_reductions(kernel) if chip.is_ascend else kernel,
    ),
    Pass("unroll_concat", lambda kernel, chip: unroll_concat(kernel, unrolls_reduced_pairs=chip.is_ascend)),
)


# They follow the value passes, and do not apply to attention either.
ACCESS_PASSES = (
    Pass("pack_pairs", lambda kernel, chip: kernel if chip.supports_interleaving else pack_pairs(kernel)),
    Pass(
        "split_strided_indices",
        lambda kernel, chip: kernel if chip.supports_int64_vectors else split_strided_indices(kernel),
    ),
    Pass(
        "remove_mask_selections",
        lambda kernel, chip: kernel.transform(remove_mask_selection) if chip.is_ascend else kernel,
    ),
)


def get_value_passes(allow_scalar_axes: bool) -> tuple[Pass, ...]:
    """`allow_scalar_axes` says whether the planner can give an axis a tile of 1 to turn a mask into a range."""
    return (
        Pass("lower_non_affine_indices", lambda kernel, _: legalize.lower_non_affine_indices(kernel)),
        Pass("normalize_range_conditions", lambda kernel, _: legalize.rewrite_kernel(kernel, to_range_condition)),
        Pass("clamp_masked_addresses", lambda kernel, chip: masks.clamp_addresses(kernel, chip, allow_scalar_axes)),
        Pass("eliminate_one_hot_sums", lambda kernel, _: kernel.transform(reduction_rewrites.eliminate_one_hot_sum)),
        Pass(
            "vectorize_division",
            lambda kernel, chip: kernel if chip.supports_int64_vectors else vectorize_division(kernel),
        ),
        Pass(
            "narrow_integers",
            lambda kernel, chip: legalize.rewrite_kernel(kernel, ValueRanges(saturate=not chip.supports_int64_vectors)),
        ),
        Pass("simplify_arithmetic", lambda kernel, chip: simplify_arithmetic(kernel) if chip.is_ascend else kernel),
        Pass("legalize_operations", legalize.legalize_operations),
        Pass("fold_store_masks", lambda kernel, _: legalize.fold_store_masks(kernel)),
    )


def run_passes(kernel: Kernel, chip: Chip, passes: Sequence[Pass]) -> Kernel:
    ir_log.debug("Before the passes:\n%s", KernelListing(kernel))
    for name, run in passes:
        previous, kernel = kernel, run(kernel, chip)
        if ir_log.isEnabledFor(logging.DEBUG) and kernel != previous:
            ir_log.debug("After %s:\n%s", name, KernelListing(kernel))
    verify(kernel)
    return kernel


def _run_all_passes(kernel: Kernel, chip: Chip) -> Kernel:
    if is_sort_kernel(kernel):
        return run_passes(kernel, chip, get_value_passes(allow_scalar_axes=False))
    value_passes = get_value_passes(allow_scalar_axes=not kernel.dots)
    return run_passes(kernel, chip, (*STRUCTURAL_PASSES, *value_passes, *ACCESS_PASSES))


def _generate_plans(kernel: Kernel, chip: Chip, overrides: PlanOverrides, plan: Plan) -> Iterator[Plan]:
    """Yield `plan`, then plans with smaller tiles for when the compiler reports an overflow."""
    yield plan
    for scale in RETRY_SCALES:
        smaller_overrides = dataclasses.replace(overrides, scale=overrides.scale * scale, programs_per_core=0)
        smaller = create_planner(kernel, chip, smaller_overrides)  # it is too late to split the kernel
        if (candidate := smaller.create_plan()).tiles != plan.tiles:
            yield (plan := candidate)


def _get_name_prefix(kernel: Kernel) -> str:
    if kernel.dots or is_sort_kernel(kernel):
        return "matmul" if kernel.dots else "sort"
    axis_ops = analyze(kernel).axis_ops
    return "scan" if any(isinstance(op, Scan) for op in axis_ops) else "reduce" if axis_ops else "pointwise"


def _create_launch(kernel: Kernel, chip: Chip, overrides: PlanOverrides, plan: Plan) -> TritonLaunch:
    verify(kernel)
    reads, writes = ([access.buffer.storage for access in accesses] for accesses in (kernel.loads, kernel.stores))
    iteration_axes = get_batch_axes(kernel) if is_sort_kernel(kernel) else analyze(kernel).iteration_axes
    point_count = sympy.prod(axis.size for axis in iteration_axes if axis.split_index is None)
    lengths = [point_count, *map(get_buffer_length, {*reads, *writes}), *(axis.size for axis in kernel.axes)]
    signature = Signature(reads, writes, select_index_type(lengths))
    plans = _generate_plans(kernel, chip, overrides, plan)
    emitter = SortEmitter if is_sort_kernel(kernel) else Emitter
    sources = (emitter(kernel, candidate, chip, signature).emit_source() for candidate in plans)
    first = next(sources)  # it adds the scalar parameters to the signature
    plan_log.debug("%s: grid=%s, options=%s, %s", _get_name_prefix(kernel), first.grid, first.options, first.metadata)
    return TritonLaunch(
        name_prefix=_get_name_prefix(kernel),
        source=first,
        smaller_sources=sources,
        asserting_operators=[name for x in kernel.values if isinstance(x, Assert) for name in x.operators],
        arguments=signature.arguments,
        reads=reads,
        writes=writes,
    )


class _PlannedKernel(NamedTuple):
    kernel: Kernel
    overrides: PlanOverrides
    planner: Planner
    plan: Plan


def _select_algorithm(kernel: Kernel, chip: Chip, overrides: PlanOverrides) -> _PlannedKernel:
    """Trade passes over a row against arithmetic. Without a cost model, a looped row takes the fewest passes."""

    def plan_kernel(variant: Kernel, variant_overrides: PlanOverrides) -> _PlannedKernel:
        planner = create_planner(variant, chip, variant_overrides)
        return _PlannedKernel(variant, variant_overrides, planner, planner.create_plan())

    expanded = reduction_rewrites.expand_welford(kernel) if chip.is_ascend and not kernel.dots else kernel
    first = plan_kernel(expanded, overrides)
    if not first.plan.loop_axes or (online := reduction_rewrites.fuse_online_softmax(kernel)) is expanded:
        return first
    second = plan_kernel(online, dataclasses.replace(overrides, persistent_reduction=False))
    if not analyze(kernel).cross_row_axes and all(x.planner.select_splits(x.plan) for x in (first, second)):
        return second  # each pass over a split row is a launch that reads from memory
    return min(second, first, key=lambda planned: planned.plan.estimated_seconds or 0)


def add_kernel(sequence: LaunchSequence, kernel: Kernel, chip: Chip, overrides: PlanOverrides = NO_OVERRIDES) -> None:
    """Append the Triton launches that compute `kernel`. Its dots become a template."""
    kernel = _run_all_passes(kernel, chip)
    if not kernel.stores:
        return
    kernel, planned_overrides, planner, plan = _select_algorithm(kernel, chip, overrides)
    if not (splits := planner.select_splits(plan)):
        sequence.launches.append(_create_launch(kernel, chip, planned_overrides, plan))
        return
    split_count = " x ".join(str(split.count) for split in splits.values())
    cause = f"program_count={plan.tile_count} does not occupy core_count={chip.vector_cores}"
    sequence.reasons.append(
        Reason(ReasonCode.SPLIT_REDUCTION, f"split reduction: split_count={split_count}, because {cause}")
    )
    for stage in split_kernel(kernel, plan, splits, sequence):
        if any(axis.split_index for axis in stage.axes):
            stage_plan = create_planner(stage, chip, overrides).create_plan()
            sequence.launches.append(_create_launch(stage, chip, overrides, stage_plan))
        else:
            add_kernel(
                sequence,
                axes.canonicalize_axes(stage),
                chip,
                dataclasses.replace(
                    NO_OVERRIDES, programs_per_core=0, prefetches=overrides.prefetches, speculates=overrides.speculates
                ),
            )


def add_extern_matmuls(
    sequence: LaunchSequence, kernel: Kernel, chip: Chip, add_other: Callable[[Kernel], None]
) -> None:
    """Append library calls for the dots of `kernel`, and pass the work before and after them to `add_other`."""
    for step in separate_matmuls(kernel, sequence, chip):
        if isinstance(step, Kernel):
            add_other(axes.canonicalize_axes(step))
        else:
            sequence.launches.append(step)


def _get_deduplication_key(sequence: LaunchSequence) -> str:
    sources = [x.source if isinstance(x, TritonLaunch) else None for x in sequence.launches]
    return repr([source and (source.code, source.grid, source.options) for source in sources])


class TritonBackend:
    def get_fusion_rejection_reason(self, first: Kernel, second: Kernel, merged: Kernel, chip: Chip) -> Reason | None:
        if is_sort_kernel(merged):  # most of its stores are short intermediate rows, which will be removed
            return SortPlanner(merged, chip, NO_OVERRIDES).get_fusion_rejection_reason()
        if (access_count := len(merged.accesses)) > MAX_ACCESSES:
            return Reason(ReasonCode.KERNEL_TOO_LARGE, f"access_count={access_count} exceeds {MAX_ACCESSES}")
        if find_chain(merged):
            return get_chain_rejection_reason(first, second, merged, chip)
        analysis = analyze(merged)
        row_shape = [axis.size for axis in analysis.axis_order if axis in analysis.reduction_axes]
        if analysis.cross_row_axes and not has_enough_rows(merged, chip):
            message = f"a cross-row reduction has fewer rows of {row_shape} than core_count={chip.vector_cores}"
            return Reason(ReasonCode.CROSS_ROW_REDUCTION, message)
        if analysis.needs_persistent_reduction and not _is_persistent_reduction(get_epilogue(merged), chip):
            message = f"a cross-row reduction needs a row of {row_shape} in one tile, and it does not fit"
            return Reason(ReasonCode.CROSS_ROW_REDUCTION, message)
        if (buffers := find_recomputed_windows(first, second, merged)) and not _is_persistent_reduction(merged, chip):
            message = f"each pass over a row of {row_shape} would read windows of {min(x.name for x in buffers)} again"
            return Reason(ReasonCode.COST_MODEL, message)
        if chip.is_ascend and has_noncontiguous_rows(merged):
            fused_us, *separate_us = (1e6 * _estimate_seconds(kernel, chip) for kernel in (merged, first, second))
            if fused_us > MAX_FUSION_SLOWDOWN * (sum(separate_us) + 1e6 * LAUNCH_SECONDS):
                message = f"estimated {fused_us:.0f} us fused, and {sum(separate_us):.0f} us as two kernels"
                return Reason(ReasonCode.COST_MODEL, message)
        return None

    def _build(
        self, kernel: Kernel, chip: Chip, name: str, overrides: PlanOverrides, fuses_dots: bool
    ) -> LaunchSequence:
        sequence = LaunchSequence(name)
        if fuses_dots:
            add_kernel(sequence, kernel, chip, overrides)
        else:
            add_extern_matmuls(sequence, kernel, chip, lambda other: add_kernel(sequence, other, chip, overrides))
        return sequence

    def build_candidates(self, kernel: Kernel, chip: Chip, name: str) -> list[LaunchSequence]:
        overrides, reasons = _default_overrides.get(), []
        if kernel.dots:
            uses_template, allows_other, reason = select_matmul_implementation(kernel, chip)
            implementations = [uses_template, not uses_template] if allows_other else [uses_template]
            variants = [(overrides, fuses_dots) for fuses_dots in implementations]
            variants += [(other, True) for other in MATMUL_AUTOTUNE_OVERRIDES if True in implementations]
            autotunes, reasons = inductor_config.max_autotune or inductor_config.max_autotune_gemm, [reason]
        else:
            variants = [(other, True) for other in (overrides, *AUTOTUNE_OVERRIDES)]
            autotunes = inductor_config.max_autotune or inductor_config.max_autotune_pointwise
        candidates: dict[str, LaunchSequence] = {}
        for variant in variants if autotunes else variants[:1]:
            sequence = self._build(kernel, chip, name, *variant)
            sequence.reasons[:0] = reasons
            candidates.setdefault(_get_deduplication_key(sequence), sequence)
        return list(candidates.values())


def _estimate_seconds(kernel: Kernel, chip: Chip) -> float:
    kernel = _run_all_passes(kernel, chip)
    return (kernel.stores and _select_algorithm(kernel, chip, NO_OVERRIDES).plan.estimated_seconds) or 0


def _is_persistent_reduction(kernel: Kernel, chip: Chip) -> bool:
    # If no smaller plan exists, the estimate needs a margin.
    overrides = PlanOverrides(scale=0.6 if analyze(kernel).uses_row_results_across_rows else 1)
    return get_heuristics(chip).create_tile_planner(kernel, overrides).fits_persistent_reduction()
