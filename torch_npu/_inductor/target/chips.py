"""The specifications of each chip, and the capabilities of its compiler."""

from dataclasses import dataclass, replace

KB, MB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Chip:
    name: str
    cube_cores: int  # they multiply matrices
    vector_cores: int  # they compute everything else; on a GPU, both counts are its multiprocessors
    l2_bytes: int
    burst_bytes: int  # the number of contiguous bytes from which a copy reaches full bandwidth

    # Nominal rates per second. They rank plans, and are never reported as times.
    memory_bandwidth: float
    l2_bandwidth: float
    cube_flops: float  # in a half type
    template_efficiency: float  # a generated matmul's rate, relative to the library's
    full_rate_tile_elements: int  # the result tile from which a matmul reaches that rate
    matmul_alignment_bytes: int  # the multiple that the contiguous dimensions of a matmul need for that rate
    unaligned_matmul_slowdown: float  # the factor on its time otherwise

    # What the compiler turns into vector code.
    supports_element_gather: bool = True
    supports_int64_vectors: bool = True
    supports_int64_tile_gather: bool = True  # `tl.gather`
    supports_int64_scalar_reduction: bool = True  # of a 1-D tile
    supports_float64: bool = True
    supports_last_axis_scan: bool = True
    supports_custom_scan: bool = True
    supports_product_reduction: bool = True  # and xor
    supports_interleaving: bool = True  # by `tl.join`; otherwise that takes thousands of cycles per repeat
    supports_byte_truncation: bool = True  # a cast that wraps to 8 bits; otherwise that takes four times as long
    supports_slices: bool = False  # of a tile, by an extension of Triton
    honors_all_masks: bool = True  # if not, only ranges keep an access inside its tensor
    exponential: str = "exp2"  # the one that is a single instruction
    unsupported_functions: tuple[str, ...] = ()  # without an accurate vector form

    @property
    def is_ascend(self) -> bool:
        return isinstance(self, AscendChip)


@dataclass(frozen=True, kw_only=True)
class AscendChip(Chip):
    generation: str  # "910B", which includes A3, or "950"
    ub_bytes: int  # per vector core
    l1_bytes: int  # per cube core, for operands
    l0c_bytes: int  # per cube core, for accumulators
    strided_element_bytes: int  # UB per element of a tile whose innermost stride in memory is not 1
    dot_requires_workspace: bool  # a dot's result reaches the vector cores through global memory
    supports_group_sums: bool  # an instruction adds each 8 adjacent elements
    benefits_from_prefetching: bool  # the scalar unit, which issues loads, often waits for the vector unit


@dataclass(frozen=True, kw_only=True)
class GpuChip(Chip):
    vector_flops: float  # in fp32
    register_bytes: int  # per multiprocessor
    shared_memory_bytes: int
    accumulator_bytes: int  # the registers that a matmul's accumulators may take
    supports_tma: bool


_910B = AscendChip(
    name="Ascend910B",
    generation="910B",
    cube_cores=20,
    vector_cores=40,
    ub_bytes=192 * KB,
    l1_bytes=512 * KB,
    l0c_bytes=128 * KB,
    l2_bytes=192 * MB,
    burst_bytes=512,
    strided_element_bytes=32,
    dot_requires_workspace=True,
    supports_group_sums=True,
    benefits_from_prefetching=True,
    memory_bandwidth=1.45e12,
    l2_bandwidth=4.8e12,
    cube_flops=295e12,
    template_efficiency=0.85,
    full_rate_tile_elements=128 * 256,
    matmul_alignment_bytes=512,
    unaligned_matmul_slowdown=1.15,
    supports_element_gather=False,
    supports_int64_vectors=False,
    supports_float64=False,
    supports_last_axis_scan=False,
    supports_custom_scan=False,
    supports_product_reduction=False,
    supports_interleaving=False,
    supports_byte_truncation=False,
    supports_slices=True,
    honors_all_masks=False,
    exponential="exp",
    unsupported_functions=("erfc", "erfinv", "lgamma", "nextafter"),
)
_950 = replace(
    _910B,
    generation="950",
    ub_bytes=248 * KB,
    l0c_bytes=256 * KB,
    l2_bytes=128 * MB,
    strided_element_bytes=0,
    dot_requires_workspace=False,
    supports_group_sums=False,
    supports_interleaving=True,
    supports_byte_truncation=True,
    supports_slices=False,
    benefits_from_prefetching=False,
    memory_bandwidth=1.6e12,
    cube_flops=448e12,
    unaligned_matmul_slowdown=1.0,
    supports_element_gather=True,
    supports_int64_vectors=True,
    supports_int64_tile_gather=False,
    supports_int64_scalar_reduction=False,
    supports_last_axis_scan=True,
)
H100 = GpuChip(
    name="H100",
    cube_cores=132,
    vector_cores=132,
    register_bytes=256 * KB,
    shared_memory_bytes=227 * KB,
    accumulator_bytes=128 * KB,
    supports_tma=True,
    l2_bytes=50 * MB,
    burst_bytes=128,
    memory_bandwidth=3.0e12,
    l2_bandwidth=7.0e12,
    cube_flops=789e12,
    vector_flops=30e12,
    template_efficiency=0.85,
    full_rate_tile_elements=128 * 256,
    matmul_alignment_bytes=16,
    unaligned_matmul_slowdown=4.0,
)

_CUBE_CORES = {
    _910B: {
        "Ascend910B1": 24,
        "Ascend910B2": 24,
        "Ascend910B3": 20,
        "Ascend910B4": 20,
        "Ascend910_9362": 20,
        "Ascend910_9382": 24,
        "Ascend910_9392": 24,
    },
    _950: {"Ascend950PR_9579": 28, "Ascend950PR_9589": 32, "Ascend950PR_9599": 36},
}
ASCEND_CHIPS = {
    name: replace(family, name=name, cube_cores=core_count, vector_cores=2 * core_count)
    for family, members in _CUBE_CORES.items()
    for name, core_count in members.items()
}
DEFAULT_CHIP = "Ascend910B3"


def get_ascend_chip(name: str) -> AscendChip:
    if name not in ASCEND_CHIPS:
        raise ValueError(f"unknown chip {name!r}; the valid chips are {', '.join(ASCEND_CHIPS)}")
    return ASCEND_CHIPS[name]
