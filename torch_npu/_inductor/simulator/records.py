"""The estimate of a device call, as plain data. Times are in microseconds."""

from dataclasses import dataclass, field

from ..target.chips import AscendChip
from .coefficients import NOMINAL, SCENARIOS, Costs

FRACTAL_FLOPS = 2 * 16**3  # of one product of two half-precision fractals


@dataclass(frozen=True)
class InstructionCost:
    name: str
    pipe: str
    count: int
    busy_us: float


@dataclass(frozen=True)
class LineCost:
    line: int  # in the file of the Triton kernel; 0 if the compiler gives none
    busy_us: float  # on all pipes together


@dataclass(frozen=True)
class TimelineEvent:
    core: str
    pipe: str
    name: str
    line: int
    start_us: float
    duration_us: float


@dataclass(frozen=True)
class SlowPattern:
    """Executed instructions that handle one element at a time, or that serialize the cores."""

    kind: str  # "scalar_loop", "element_copy" or "lock"
    line: int
    count: int  # accesses or bursts on the slowest block; 1 for a lock


@dataclass(frozen=True)
class Estimate:
    """The profile is that of the slowest traced block. A call that was not simulated has none, and costs its floor."""

    name: str
    is_simulated: bool
    estimated_us: float
    optimistic_us: float
    pessimistic_us: float
    floor_us: float
    memory_us: float = 0  # for all traffic at the shared bandwidths of memory and L2
    pipeline_us: float = 0  # for the slowest core's instructions
    utilization: dict[str, dict[str, float]] = field(default_factory=dict)  # by core and pipe, of `pipeline_us`
    instructions: list[InstructionCost] = field(default_factory=list)  # in descending order of time
    lines: list[LineCost] = field(default_factory=list)  # in descending order of time
    timeline: list[TimelineEvent] = field(default_factory=list)  # only the start of a long one
    slow_patterns: list[SlowPattern] = field(default_factory=list)


def get_flop_weight(itemsize: int) -> float:
    """Return the cube time of an operation on operands of `itemsize` bytes, relative to a half type's."""
    return 0.5 if itemsize == 1 else 1


def compute_floor_us(chip: AscendChip, byte_count: float, flop_count: float, costs: Costs = NOMINAL) -> float:
    """Return the time to move `byte_count` through memory, or for `flop_count` in a half type if that is longer."""
    cube_flops = chip.cube_cores * FRACTAL_FLOPS / costs["fractal_product"] * costs["frequency_hz"]
    return 1e6 * max(byte_count / costs["memory_bytes_per_second"], flop_count / cube_flops)


def estimate_at_floor(name: str, chip: AscendChip, byte_count: float, flop_count: float = 0) -> Estimate:
    nominal, optimistic, pessimistic = (
        compute_floor_us(chip, byte_count, flop_count, costs) + costs["launch_us"] for costs in SCENARIOS
    )
    return Estimate(name, False, nominal, optimistic, pessimistic, compute_floor_us(chip, byte_count, flop_count))
