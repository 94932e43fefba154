"""The cost model's coefficients for a 910B or an A3. They change only for a published measurement."""

from typing import NamedTuple

# Sources. docs/simulator_accuracy.md has their addresses.
KPP = "mskpp, resource910b.cpp"
MOD = "msopmodeling 26.3.0, arc_config"
PTO = "pto-isa, costmodel"
ADD = "asc-devkit, add_high_performance"
COPY = "asc-devkit, data_copy"
BANK = "asc-devkit, bank_conflict_ub"
GUESSED = "guessed"


class Coefficient(NamedTuple):
    nominal: float
    source: str
    bounds: tuple[float, float] | None = None  # optimistic and pessimistic


# Times are in cycles unless the name has another unit.
COEFFICIENTS = {
    "frequency_hz": Coefficient(1.8e9, f"{MOD} (910B3)"),
    "launch_us": Coefficient(1.0, MOD),
    "block_launch_us": Coefficient(0.04, MOD),
    # Memory.
    "memory_bytes_per_second": Coefficient(1.45e12, f"{COPY}; {ADD}", (1.52e12, 1.40e12)),
    "l2_bytes_per_second": Coefficient(4.8e12, MOD),
    "load_bytes_per_cycle": Coefficient(56, KPP, (56, 40)),
    "store_bytes_per_cycle": Coefficient(64, KPP),
    "cube_copy_bytes_per_cycle": Coefficient(110, KPP),
    "l0a_bytes_per_cycle": Coefficient(256, KPP),
    "l0b_bytes_per_cycle": Coefficient(128, KPP),
    "load_latency": Coefficient(400, f"derived from {ADD}", (200, 800)),
    "l2_load_latency": Coefficient(200, f"derived from {KPP}", (200, 400)),
    "store_latency": Coefficient(140, f"derived from {KPP}"),
    "min_burst": Coefficient(8, f"derived from {COPY}", (2, 12)),
    "min_copy": Coefficient(20, f"derived from {COPY}"),
    # The vector unit, per repeat of 256 bytes.
    "vector_latency": Coefficient(24, f"{PTO}; {MOD}; {BANK}", (16, 35)),
    "min_vector_instruction": Coefficient(3, GUESSED),
    "simple_repeat": Coefficient(1, f"{KPP}; {MOD}"),
    "bank_conflict_repeat": Coefficient(1, BANK),  # added when both sources are in one bank group
    "transcendental_repeat": Coefficient(2, f"{KPP}; {MOD}"),
    "select_repeat": Coefficient(2, f"{KPP}; {MOD}"),
    "divide_repeat": Coefficient(4, f"{PTO}; {MOD}"),
    "multiply_add_repeat": Coefficient(6, KPP),
    "axpy_repeat": Coefficient(2, KPP),
    "reduce_repeat": Coefficient(7, f"{MOD}; {PTO}"),
    "group_reduce_repeat": Coefficient(1, GUESSED, (1, 4)),
    "gather_repeat": Coefficient(12, KPP),
    "compress_repeat": Coefficient(14, KPP),
    "transpose_repeat": Coefficient(4, GUESSED, (2, 8)),
    "sort_repeat": Coefficient(16, GUESSED, (8, 32)),  # per 32 records
    "merge_record": Coefficient(78 / 128, PTO),  # per record; measured on four lists of 32 records each
    # The cube, per product of two fractals.
    "fractal_product": Coefficient(1, MOD),
    "fp32_fractal_product": Coefficient(2, MOD),
    "cube_latency": Coefficient(20, GUESSED),
    # The scalar unit, and synchronization.
    "scalar_operation": Coefficient(1, GUESSED, (0.4, 1.5)),  # per LLVM instruction
    "scalar_ub_access": Coefficient(9, f"derived from {ADD}", (4, 17)),
    "scalar_global_access": Coefficient(30, GUESSED),
    "flag": Coefficient(10, GUESSED, (3, 20)),
    "cross_core_flag": Coefficient(200, GUESSED, (50, 500)),
    "queue_depth": Coefficient(32, GUESSED),  # instructions
}

type Costs = dict[str, float]

NOMINAL: Costs = {name: coefficient.nominal for name, coefficient in COEFFICIENTS.items()}
OPTIMISTIC, PESSIMISTIC = (
    NOMINAL | {name: coefficient.bounds[side] for name, coefficient in COEFFICIENTS.items() if coefficient.bounds}
    for side in (0, 1)
)
SCENARIOS = (NOMINAL, OPTIMISTIC, PESSIMISTIC)
