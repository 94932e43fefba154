"""Selects between a matmul template and the library's matmul."""

import math
from typing import NamedTuple

from torch._inductor import config as inductor_config

from ...reasons import Reason, ReasonCode
from ...target.chips import Chip
from ..ir import ops, sizes
from ..ir.analysis import (
    analyze,
    find_chain,
    get_access_bytes,
    get_dot_sides,
    get_prologues,
    has_library_call,
    is_decompression,
)
from ..ir.axes import get_grouped_axes
from ..ir.nodes import Kernel, Load, Scan
from ..launch import ExternLaunch, LaunchSequence, TensorView
from ..passes.extern_matmul import Step, extract_extern_matmuls
from ..passes.reduction_rewrites import fuse_online_softmax
from .chain import MAX_INNER_SIZE, has_small_inner_axis
from .cost_model import LAUNCH_SECONDS, CostModel
from .heuristics import get_heuristics
from .matmul import MatmulPlanner
from .plan import PlanOverrides

MIN_TEMPLATE_SPEEDUP = 1.1


class MatmulDecision(NamedTuple):
    uses_template: bool
    allows_other: bool  # whether autotuning may also try the other implementation
    reason: Reason


def _get_unsupported_reason(kernel: Kernel, chip: Chip) -> Reason | None:
    analysis, sides = analyze(kernel), get_dot_sides(kernel.dots[0])
    if any(get_dot_sides(dot) != sides for dot in kernel.dots):
        message = "the two dots have different M and N axes"
    elif analysis.cross_row_axes or any(isinstance(op, Scan) for op in analysis.axis_ops):
        message = "the epilogue has a scan or a cross-row reduction"
    elif not all(sides) and (analysis.reduction_axes or len({dot.along for dot in kernel.dots}) > 1):
        message = "M=1 or N=1, and the epilogue has a reduction"
    elif len(kernel.group_indices) > 1 or analysis.reduction_axes & get_grouped_axes(kernel):
        message = "the kernel combines the rows of different groups"
    else:
        return get_heuristics(chip).get_template_rejection_reason(kernel)
    return Reason(ReasonCode.TEMPLATE_UNSUPPORTED, message)


def separate_matmuls(kernel: Kernel, sequence: LaunchSequence, chip: Chip) -> list[Step]:
    """Return the steps that compute `kernel` if it is not one template."""
    return extract_extern_matmuls(kernel, sequence, chip, lambda x: not _get_unsupported_reason(x, chip))


def _get_bias_copy_bytes(launch: ExternLaunch) -> int:
    """The library copies a bias of several dimensions into the result, and then reads it again."""
    bias, *operands, output = launch.arguments
    assert isinstance(bias, TensorView) and isinstance(output, TensorView)
    if len(operands) < 2 or len(bias.shape) == 1 or bias == output:
        return 0
    return 3 * sizes.get_hint(output.element_count) * output.buffer.dtype.itemsize


def _estimate_library_seconds(kernel: Kernel, cost_model: CostModel) -> tuple[float, bool]:
    """Return the estimated time with library matmuls, and whether a template would save any launch or copy."""
    steps = separate_matmuls(kernel, LaunchSequence(""), cost_model.chip)
    kernels = [step for step in steps if isinstance(step, Kernel) and not step.dots]
    copy_bytes = [size for step in steps if isinstance(step, ExternLaunch) and (size := _get_bias_copy_bytes(step))]
    bandwidth = cost_model.chip.memory_bandwidth
    seconds = sum(copy_bytes) / bandwidth + LAUNCH_SECONDS * (len(steps) + len(copy_bytes))
    for dot in kernel.dots:
        byte_count = sizes.count_elements(dot.axes) * dot.storage_type.itemsize + sum(
            get_access_bytes(x) if isinstance(x, Load) else sizes.count_elements(x.axes) * x.dtype.itemsize
            for x in dot.inputs
        )
        efficiency = 1 if has_library_call(dot) else cost_model.chip.template_efficiency
        seconds += cost_model.overlap(cost_model.estimate_dot_seconds([dot]) / efficiency, byte_count / bandwidth)
    for other in kernels:
        seconds += max(cost_model.estimate_memory_seconds(other.accesses), cost_model.estimate_vector_seconds(other))
    return seconds, bool(kernels or copy_bytes)


def _create_planner(kernel: Kernel, chip: Chip) -> MatmulPlanner:
    fused = fuse_online_softmax(kernel.transform(ops.expand_scaled_dot))
    return get_heuristics(chip).create_matmul_planner(fused, PlanOverrides())


def get_gemm_backends() -> set[str]:
    return {name.strip().upper() for name in inductor_config.max_autotune_gemm_backends.split(",")}


def _decide(kernel: Kernel, chip: Chip) -> MatmulDecision:
    setting, backends = inductor_config.max_autotune_gemm_backends, get_gemm_backends()
    if find_chain(kernel):
        return MatmulDecision(
            True, False, Reason(ReasonCode.COST_MODEL, "two chained matmuls are faster as one kernel")
        )
    if reason := _get_unsupported_reason(kernel, chip):
        return MatmulDecision(False, False, reason)
    needs_template = not all(map(has_library_call, kernel.dots))
    if not backends >= {"TRITON", "ATEN"}:
        reason = Reason(ReasonCode.GEMM_BACKENDS, f"max_autotune_gemm_backends={setting!r}")
        return MatmulDecision("TRITON" in backends or needs_template, False, reason)
    heuristics = get_heuristics(chip)
    library_seconds, has_epilogue = _estimate_library_seconds(kernel, heuristics.cost_model)
    if needs_template and not analyze(kernel).axis_ops:
        return MatmulDecision(True, False, Reason(ReasonCode.COST_MODEL, "it is an int8 or a grouped matmul"))
    if not has_epilogue:
        return MatmulDecision(False, True, Reason(ReasonCode.NO_EPILOGUE, "it has no epilogue to fuse"))
    if not all(get_dot_sides(kernel.dots[0])):
        if any(map(is_decompression, get_prologues(kernel))):
            return MatmulDecision(True, True, Reason(ReasonCode.VECTOR_PRODUCT, "M=1 or N=1, with a quantized operand"))
        return MatmulDecision(False, True, Reason(ReasonCode.VECTOR_PRODUCT, "M=1 or N=1"))

    planner = _create_planner(kernel, chip)
    # A lower bound on the template's time often decides without the search for tiles.
    min_seconds = max(planner.dot_seconds / chip.template_efficiency, planner.memory_seconds) + LAUNCH_SECONDS
    if (speedup := library_seconds / min_seconds) >= MIN_TEMPLATE_SPEEDUP:
        speedup = library_seconds / planner.estimate_time(planner.select_tiles())[0]
    uses_template = speedup >= MIN_TEMPLATE_SPEEDUP
    relation = "reaches" if uses_template else "is below"
    message = f"estimated speedup {speedup:.2f} of fusion {relation} the threshold {MIN_TEMPLATE_SPEEDUP:.2f}"
    return MatmulDecision(uses_template, True, Reason(ReasonCode.COST_MODEL, message))


def _estimate_best_seconds(kernel: Kernel, chip: Chip) -> float:
    """Return the estimated time of the implementation that is selected for `kernel`, which has dots."""
    heuristics = get_heuristics(chip)
    if find_chain(kernel):
        chain_planner = heuristics.create_chain_planner(kernel.transform(ops.expand_scaled_dot), PlanOverrides())
        return chain_planner.estimate_seconds(tiles) if (tiles := chain_planner.select_tiles()) else math.inf
    if _decide(kernel, chip).uses_template and all(get_dot_sides(kernel.dots[0])):
        planner = _create_planner(kernel, chip)
        return planner.estimate_time(planner.select_tiles())[0]
    return _estimate_library_seconds(kernel, heuristics.cost_model)[0]


def get_chain_rejection_reason(first: Kernel, second: Kernel, merged: Kernel, chip: Chip) -> Reason | None:
    """Return why `first` and `second` should not be fused into `merged`, which has two chained dots, or None."""
    backends, heuristics = get_gemm_backends(), get_heuristics(chip)
    if "TRITON" not in backends:
        return Reason(ReasonCode.GEMM_BACKENDS, "max_autotune_gemm_backends omits TRITON")
    if not has_small_inner_axis(merged) or not all(map(has_library_call, merged.dots)):
        message = f"chained matmuls must be dense, of floats, and have an inner size of at most {MAX_INNER_SIZE}"
        return Reason(ReasonCode.TEMPLATE_UNSUPPORTED, message)
    if reason := heuristics.get_template_rejection_reason(merged):
        return reason
    if not (first.dots and second.dots):  # a prologue or an epilogue
        return None
    chained_seconds = _estimate_best_seconds(merged, chip)
    speedup = (_estimate_best_seconds(first, chip) + _estimate_best_seconds(second, chip)) / chained_seconds
    if speedup >= MIN_TEMPLATE_SPEEDUP or ("ATEN" not in backends and speedup > 0):
        return None
    message = f"estimated speedup {speedup:.2f} of chained matmuls is below the threshold {MIN_TEMPLATE_SPEEDUP:.2f}"
    return Reason(ReasonCode.COST_MODEL, message)


def select_matmul_implementation(kernel: Kernel, chip: Chip) -> MatmulDecision:
    decision = _decide(kernel, chip)
    unfused = "library matmul" if all(map(has_library_call, kernel.dots)) else "matmul template, then a kernel"
    outcome = "matmul template" if decision.uses_template else unfused
    return decision._replace(reason=decision.reason.with_prefix(outcome))
