"""From independent kernels to the launches of combo kernels. Kernels of equal structure are planned once."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import sympy
from torch.utils._sympy.functions import Max

from ..reasons import Reason, ReasonCode
from ..target.chips import AscendChip, Chip
from .ir.analysis import analyze
from .ir.members import get_member_values
from .ir.nodes import Buffer, Kernel
from .launch import LaunchSequence, TritonLaunch
from .passes.generalize import KernelStructure, generalize
from .pipeline import TritonBackend, get_plan_overrides, override_plans
from .triton.combo import ComboEmitter, Subkernel

# CUDA guarantees 4,096 bytes of arguments, and the 950's runtime pools blocks of that size. Launchers add their own.
MAX_ARGUMENT_COUNT = (4096 - 128) // 8
SPLITS_PER_CORE = 8  # on Ascend, so that the last wave of splits is a small part of the time
# The Ascend compiler takes seconds to reject a kernel with this many members, so its plan leaves a margin in UB.
MIN_LARGE_COMBO, LARGE_COMBO_UB_SCALE = 32, 0.7


def _get_chip_share(chip: Chip, share: float, is_reduction: bool) -> Chip:
    """Return the part of `chip` that a member with `share` of the traffic should occupy."""
    core_count = math.ceil(chip.vector_cores * share * (SPLITS_PER_CORE if is_reduction and chip.is_ascend else 1))
    bandwidth = chip.memory_bandwidth * core_count / chip.vector_cores
    return dataclasses.replace(chip, vector_cores=core_count, memory_bandwidth=bandwidth)


def _select_prefetching(kernel: Kernel, chip: Chip, is_only_subkernel: bool) -> bool | None:
    """Return None to let the planner decide."""
    if not is_only_subkernel:  # it needs a compile option, which all subkernels share
        return False
    if not (isinstance(chip, AscendChip) and chip.benefits_from_prefetching):
        return None
    # Selected pointers may alias, so the Ascend compiler does not overlap a tile's loads with the previous stores.
    is_elementwise = not analyze(kernel).axis_ops and all(access.address.is_strided for access in kernel.accesses)
    return True if is_elementwise else None


class _MemberClass:
    """Kernels of one structure, and the candidates for the kernel that stands for them."""

    def __init__(self, members: Sequence[KernelStructure], chip: Chip, total_bytes: int, name: str) -> None:
        members = sorted(members, key=lambda member: (-member.byte_count, str([a.size for a in member.kernel.axes])))
        self.byte_counts = [max(member.byte_count, 1) for member in members]
        kernel = generalize(members, name)
        chip_share = _get_chip_share(chip, self.byte_counts[0] / total_bytes, bool(analyze(kernel).axis_ops))
        prefetches = _select_prefetching(kernel, chip, is_only_subkernel=sum(self.byte_counts) == total_bytes)
        overrides = get_plan_overrides()
        scale = overrides.scale * (LARGE_COMBO_UB_SCALE if chip.is_ascend and len(members) >= MIN_LARGE_COMBO else 1)
        with override_plans(dataclasses.replace(overrides, scale=scale, prefetches=prefetches, speculates=False)):
            self.candidates = TritonBackend().build_candidates(kernel, chip_share, name)
        for sequence in self.candidates:  # each combo kernel copies these iterators
            sequence.launches = [_make_sources_copyable(launch) for launch in sequence.launches]

    def create_subkernels(
        self, candidate: int, members: range, scratch_lengths: dict[Buffer, list[sympy.Expr]]
    ) -> list[Subkernel]:
        """Return one subkernel for each stage of `members`, and append their scratch lengths to `scratch_lengths`."""
        sequence, offsets = self.candidates[min(candidate, len(self.candidates) - 1)], {}
        for buffer, length in sequence.scratch_lengths.items():
            lengths = get_member_values(sympy.sympify(length)) or [sympy.sympify(length)] * len(self.byte_counts)
            *offsets[buffer], end = itertools.accumulate((lengths[i] for i in members), initial=sympy.S.Zero)
            scratch_lengths.setdefault(buffer, []).append(end)
        traffic_factor = sum(self.byte_counts[i] for i in members) / self.byte_counts[0]
        return [Subkernel(launch, members, traffic_factor, offsets) for launch in sequence.launches]  # type: ignore[arg-type]


def _make_sources_copyable(launch: object) -> TritonLaunch:
    assert isinstance(launch, TritonLaunch)
    return dataclasses.replace(launch, smaller_sources=itertools.tee(launch.smaller_sources, 1)[0])


def _build_sequence(classes: Sequence[_MemberClass], candidate: int, chip: Chip, name: str) -> LaunchSequence:
    """Divide the members into as few batches as the argument limit allows. Batches often have the same source."""
    batch_count, member_counts = 1, [len(x.byte_counts) for x in classes]
    while True:
        scratch_lengths: dict[Buffer, list[sympy.Expr]] = {}
        emitters = []
        for batch in range(batch_count):
            batch_members = [range(batch, count, batch_count) for count in member_counts]
            stages = (x.create_subkernels(candidate, m, scratch_lengths) for x, m in zip(classes, batch_members) if m)
            emitters += [ComboEmitter(list(filter(None, stage)), chip) for stage in itertools.zip_longest(*stages)]
        argument_count = max((len(emitter.signature.arguments) for emitter in emitters), default=0)
        if argument_count <= MAX_ARGUMENT_COUNT or batch_count >= max(member_counts):
            break
        batch_count = max(batch_count + 1, batch_count * argument_count // MAX_ARGUMENT_COUNT)
    message = f"combo kernel: member_count={sum(member_counts)}, subkernel_count={len(classes)}"
    if batch_count > 1:
        message += f", batch_count={batch_count} for at most {MAX_ARGUMENT_COUNT} arguments each"
    reasons = [reason for x in classes for reason in x.candidates[min(candidate, len(x.candidates) - 1)].reasons]
    return LaunchSequence(
        name,
        [emitter.create_launch() for emitter in emitters],
        {buffer: Max(*lengths) for buffer, lengths in scratch_lengths.items()},
        [Reason(ReasonCode.COMBO_KERNEL, message), *reasons],
    )


def build_combo_candidates(members: Sequence[KernelStructure], chip: Chip, name: str) -> list[LaunchSequence]:
    """Return ways to compute `members`, none of which depends on another, with the expected best first."""
    by_key: dict[object, list[KernelStructure]] = {}
    for member in members:
        by_key.setdefault(member.key, []).append(member)
    total_bytes = sum(max(member.byte_count, 1) for member in members)
    classes = [_MemberClass(x, chip, total_bytes, f"{name}_{i}") for i, x in enumerate(by_key.values())]
    return [_build_sequence(classes, i, chip, name) for i in range(max(len(x.candidates) for x in classes))]
