"""The scheduler's interface to the DVM emitter. A kernel that DVM does not support falls back to Triton."""

import dataclasses
from functools import cache, partial

from .. import config
from ..codegen import pipeline
from ..codegen.ir.analysis import find_chain, get_access_bytes, has_library_call
from ..codegen.ir.nodes import Kernel
from ..codegen.launch import DvmLaunch, LaunchSequence
from ..codegen.passes.extern_matmul import get_epilogue
from ..reasons import Reason, ReasonCode
from ..target.chips import Chip
from . import runtime
from .emitter import EmittedKernel, emit_vector_kernel, get_unsupported_reason
from .template import can_fuse_dvm_epilogue, emit_mix_kernel
from .verifier import UnsupportedDvmKernel, require

_MATMUL_MESSAGE = "DVM has no int8 or grouped matmul"
_KIND_DESCRIPTIONS = {
    "vector": "a vector kernel, which DVM tiles at run time",
    "spec": "a speculative kernel: one launch if the rows fit in UB, otherwise one per stage",
    "mix": "a mix kernel: the cube cores multiply, and the vector cores run the epilogue on each tile",
}


def _create_launch(emitted: EmittedKernel, chip: Chip) -> DvmLaunch:
    kernel, listing = emitted.kernel, emitted.listing
    return DvmLaunch(
        import_statement=f"from {runtime.__name__} import dvm_kernel",
        body=listing.print_body(),
        options={"kind": listing.kind, "dynamic": listing.dynamic, "is_950": runtime.is_950(chip)},
        metadata={
            "reason": _KIND_DESCRIPTIONS[listing.kind],
            "bytes": sum(map(get_access_bytes, kernel.accesses)),
            "uses_cube": bool(kernel.dots),
        },
        arguments=emitted.arguments,
        reads=[load.buffer for load in kernel.loads],
        writes=[store.buffer for store in kernel.stores],
    )


def _add_kernel(sequence: LaunchSequence, chip: Chip, kernel: Kernel) -> None:
    try:
        sequence.launches.append(_create_launch(emit_vector_kernel(kernel, chip), chip))
    except UnsupportedDvmKernel as error:
        sequence.reasons.append(error.reason.with_prefix("Triton fallback"))
        pipeline.add_kernel(sequence, kernel, chip)


class DvmBackend:
    def __init__(self) -> None:
        self._triton = pipeline.TritonBackend()
        self._get_unsupported_reason = cache(get_unsupported_reason)

    def get_fusion_rejection_reason(self, first: Kernel, second: Kernel, merged: Kernel, chip: Chip) -> Reason | None:
        if not chip.is_ascend or not all(map(has_library_call, merged.dots)):
            return self._triton.get_fusion_rejection_reason(first, second, merged, chip)
        if find_chain(merged):
            return Reason(ReasonCode.MATMUL_OPERAND, "DVM does not fuse a matmul with the matmul that reads its result")
        get_reason, kernels = self._get_unsupported_reason, (first, second)
        if config.dvm_matmul_fusion and any(x.dots and not get_reason(emit_mix_kernel, x, chip) for x in kernels):
            return can_fuse_dvm_epilogue(first, second, merged, chip).reason
        reason = get_reason(emit_vector_kernel, get_epilogue(merged), chip)
        if reason and any(get_reason(emit_vector_kernel, get_epilogue(x), chip) for x in kernels):
            return self._triton.get_fusion_rejection_reason(first, second, merged, chip)  # Triton is needed anyway
        return reason

    def build_candidates(self, kernel: Kernel, chip: Chip, name: str) -> list[LaunchSequence]:
        if not chip.is_ascend:
            return self._triton.build_candidates(kernel, chip, name)
        try:
            require(all(map(has_library_call, kernel.dots)), ReasonCode.UNSUPPORTED_OPERATOR, _MATMUL_MESSAGE)
            if kernel.dots:
                return [self._build_matmul(kernel, chip, LaunchSequence(name))]
            return [LaunchSequence(name, [_create_launch(emit_vector_kernel(kernel, chip), chip)])]
        except UnsupportedDvmKernel as error:
            reason = error.reason.with_prefix("Triton fallback")
            candidates = self._triton.build_candidates(kernel, chip, name)
            return [dataclasses.replace(x, reasons=[reason, *x.reasons]) for x in candidates]

    def _build_matmul(self, kernel: Kernel, chip: Chip, sequence: LaunchSequence) -> LaunchSequence:
        reason = Reason(ReasonCode.DVM_FUSION_DISABLED, "matmul fusion is off (INDUCTOR_DVM_ENABLE_MATMUL_FUSION)")
        if config.dvm_matmul_fusion:
            try:
                return LaunchSequence(sequence.name, [_create_launch(emit_mix_kernel(kernel, chip), chip)])
            except UnsupportedDvmKernel as error:
                reason = error.reason
        sequence.reasons.append(reason.with_prefix("library matmul"))
        pipeline.add_extern_matmuls(sequence, kernel, chip, partial(_add_kernel, sequence, chip))
        return sequence
