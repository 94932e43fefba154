"""The instruction table: the operands, semantics, pipe and cost of each Ascend instruction on a 910B or an A3."""

import enum
import functools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import SimulationError
from . import copies, costs, cube, sorting, vector
from .core import BLOCK_BYTES, REPEAT_BYTES, Core, Operands
from .costs import Cost, CostFunction, Transfer
from .vector import Semantics


class Pipe(enum.IntEnum):
    """The values are those that flag and barrier instructions use."""

    SCALAR = 0
    VECTOR = 1
    CUBE = 2
    MTE1 = 3  # from L1 to L0A and L0B
    MTE2 = 4  # from global memory
    MTE3 = 5  # to global memory
    ALL = 6
    FIXPIPE = 10  # from L0C


class Synchronization(enum.Enum):
    SET_FLAG, WAIT_FLAG, BARRIER, SET_CROSS_CORE, WAIT_CROSS_CORE, TRAP = range(6)


type Field = tuple[int, int, int]  # argument index, lowest bit and width
type Layout = dict[str, Field]


@dataclass(frozen=True)
class Instruction:
    layout: Layout  # a field `x_high` holds the bits of `x` from 8 on
    execute: Semantics = lambda core, x: None
    pipe: Pipe = Pipe.SCALAR
    cost: CostFunction = lambda x, costs: Cost(0)
    transfer: Callable[[Operands], Transfer] | None = None
    synchronization: Synchronization | None = None


def _name_arguments(*names: str) -> Layout:
    return {name: (index, 0, 64) for index, name in enumerate(names)}


def _pack(argument: int, **fields: tuple[int, int]) -> Layout:
    return {name: (argument, *bits) for name, bits in fields.items()}


def _get_unary_layout(*arguments: str) -> Layout:
    strides = {"dst_block": (0, 16), "src0_block": (16, 16), "dst_repeat": (32, 8), "src0_repeat": (40, 12)}
    return _name_arguments(*arguments) | _pack(len(arguments), **strides, dst_repeat_high=(52, 4), repeat=(56, 8))


_UNARY, _WITH_SCALAR = _get_unary_layout("dst", "src0"), _get_unary_layout("dst", "src0", "scalar")
_BINARY = (
    _name_arguments("dst", "src0", "src1")
    | _pack(3, dst_block=(0, 8), src0_block=(8, 8), src1_block=(16, 8), mode=(48, 2), repeat=(56, 8))
    | _pack(3, dst_repeat=(24, 8), src0_repeat=(32, 8), src1_repeat=(40, 8))
)
_REDUCTION = _name_arguments("dst", "src0") | _pack(
    2, dst_repeat=(0, 16), src0_block=(16, 16), src0_repeat=(32, 16), repeat=(56, 8)
)
_WHOLE_REDUCTION = _REDUCTION | _pack(3, mode=(0, 2))
_COMPRESS = _name_arguments("dst", "src0", "src1") | _pack(
    3, repeat=(0, 8), src0_block=(8, 8), pattern=(16, 8), src0_repeat=(24, 16), src1_repeat=(40, 8), repeat_high=(56, 8)
)
_GATHER = _name_arguments("dst", "offsets") | _pack(
    2, base=(0, 32), dst_repeat=(32, 8), dst_repeat_high=(52, 4), repeat=(56, 8)
)
_TRANSPOSE = (
    _name_arguments("dst", "src0")
    | _pack(2, dst_repeat=(0, 16), src0_repeat=(16, 16), repeat=(56, 8))
    | {"dst_half": (3, 0, 1), "src0_half": (4, 0, 1)}
)
_SORT = _name_arguments("dst", "src0", "src1") | _pack(3, repeat=(56, 8))
_MERGE = (
    _name_arguments("dst")
    | _pack(1, **{f"list{i}": (16 * i, 16) for i in range(sorting.LIST_COUNT)})
    | _pack(2, **{f"length{i}": (16 * i, 16) for i in range(sorting.LIST_COUNT)})
    | _pack(3, repeat=(0, 8), valid_lists=(8, 4), stops_when_exhausted=(12, 1))
)
_COPY = _name_arguments("dst", "src")
_BURSTS = (
    _COPY
    | _pack(2, burst_count=(4, 12), burst_bytes=(16, 21), left_padding=(48, 6), right_padding=(54, 6))
    | _pack(3, src_gap=(0, 32), dst_gap=(32, 32))
)
_BLOCKS = _COPY | _pack(2, burst_count=(4, 12), burst_blocks=(16, 16), src_gap=(32, 16), dst_gap=(48, 16))
_MATRICES = (
    _COPY
    | _pack(2, matrix_count=(4, 12), rows=(16, 16), columns=(32, 16), src_matrix=(48, 16))
    | _pack(3, src_row=(0, 16), dst_block=(16, 16), dst_row=(32, 16), dst_matrix=(48, 16))
)
_FRACTALS = (
    _COPY
    | _pack(2, first=(0, 16), repeat=(16, 8), src_stride=(24, 16), dst_gap=(44, 16))
    | {"transposes": (3, 0, 1), "descends": (4, 0, 1)}
)
_SQUARES = (
    _COPY
    | _pack(2, first=(0, 16), repeat=(16, 8), src_stride=(24, 16), dst_gap=(44, 16), descends=(63, 1))
    | _pack(3, fractal_gap=(0, 16))
)
_FEATURE_MAP = (
    _COPY
    | _pack(2, columns=(0, 16), rows=(16, 16), first_column=(32, 16), first_row=(48, 16))
    | _pack(3, window_width=(12, 8), window_height=(20, 8), transposes=(46, 1), uses_second_map=(47, 1))
)
_FILL_L1 = {"dst": (0, 0, 64), "scalar": (2, 0, 64)} | _pack(1, repeat=(0, 15), blocks=(16, 15), dst_gap=(32, 15))
_PRODUCT = (
    _name_arguments("dst", "left", "right")
    | _pack(0, dst=(0, 32), bias=(32, 32))
    | _pack(
        3, m=(0, 12), k=(12, 12), n=(24, 12), unit_flag=(55, 2), aligns_k=(61, 1), adds_bias=(62, 1), clears=(63, 1)
    )
)
_ACCUMULATORS = (
    _COPY
    | _pack(2, n=(4, 12), m=(16, 16), dst_stride=(32, 32))
    | _pack(3, src_stride=(0, 16), unit_flag=(32, 2), quantization=(34, 5), relu=(39, 3))
    | _pack(3, splits_channels=(42, 1), is_row_major=(43, 1))
)
_FLAG, _SCALAR_ACCESS = _name_arguments("source_pipe", "target_pipe", "flag"), _name_arguments("address", "size")


def _define_vector(layout: Layout, execute: Semantics, cost: str | CostFunction = "simple_repeat") -> Instruction:
    return Instruction(layout, execute, Pipe.VECTOR, costs.charge_repeats(cost) if isinstance(cost, str) else cost)


def _define_scalar_access(execute: Semantics, coefficient: str, layout: Layout = _SCALAR_ACCESS) -> Instruction:
    return Instruction(layout, execute, cost=lambda x, costs: Cost(costs[coefficient]))


def _define_query(get_value: Callable[[Core], int]) -> Instruction:
    return Instruction({}, lambda core, x: get_value(core))


def _set_register(core: Core, x: Operands) -> None:
    core.registers[x.name.removeprefix("SET.")] = x.value


def _count_block_bytes(x: Operands) -> int:
    return x.burst_count * x.burst_blocks * BLOCK_BYTES


_ARITHMETIC = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "MAX": np.maximum, "MIN": np.minimum}
_SHIFTS = {"VSHL": operator.lshift, "VSHR": operator.rshift}
_TRANSCENDENTAL = {"VEXP": np.exp, "VLN": np.log, "VSQRT": np.sqrt, "VREC": np.reciprocal}
_GROUP_REDUCTIONS = {"VCGADD": (np.add, 0), "VCGMAX": (np.maximum, -np.inf), "VCGMIN": (np.minimum, np.inf)}
_charge_each_repeat = functools.partial(costs.charge_repeats, count=operator.attrgetter("repeat"))

# By the start of the intrinsic's name. The rest of the name has its element types and its variant.
INSTRUCTIONS: dict[str, Instruction] = {
    # The vector unit.
    **{
        f"V{name}": _define_vector(_BINARY, vector.apply_binary(function), costs.charge_two_sources)
        for name, function in (_ARITHMETIC | {"AND": np.bitwise_and, "OR": np.bitwise_or}).items()
    },
    **{
        name: _define_vector(_WITH_SCALAR, vector.apply_with_scalar(function))
        for name, function in ({f"V{name}S": function for name, function in _ARITHMETIC.items()} | _SHIFTS).items()
    },
    **{
        name: _define_vector(_UNARY, vector.apply_unary(function), "transcendental_repeat")
        for name, function in (_TRANSCENDENTAL | {"VRSQRT": lambda x: 1 / np.sqrt(x)}).items()
    },
    "VDIV": _define_vector(_BINARY, vector.apply_binary(np.divide), "divide_repeat"),
    "VMLA": _define_vector(_BINARY, vector.accumulate(lambda dst, a, b: dst + a * b), "multiply_add_repeat"),
    "VMADD": _define_vector(_BINARY, vector.accumulate(lambda dst, a, b: dst * a + b), "multiply_add_repeat"),
    "VAXPY": _define_vector(_WITH_SCALAR, vector.accumulate(lambda dst, a, b: dst + a * b), "axpy_repeat"),
    "VABS": _define_vector(_UNARY, vector.apply_unary(np.abs)),
    "VNOT": _define_vector(_UNARY, vector.apply_unary(np.invert)),
    "VRELU": _define_vector(_UNARY, vector.apply_unary(lambda x: np.maximum(x, 0))),
    "VCONV": _define_vector(_UNARY, vector.convert),
    "MOVEV": _define_vector(_get_unary_layout("dst", "scalar"), vector.fill),
    "VCOPY": _define_vector(_UNARY, vector.copy, costs.charge_repeats("simple_repeat", vector.count_long_repeats)),
    "VBRCB": _define_vector(_UNARY, vector.broadcast_blocks, _charge_each_repeat("simple_repeat")),
    "VCMPV": _define_vector(_BINARY, vector.compare, costs.charge_two_sources),
    "VCMPVS": _define_vector(_WITH_SCALAR, vector.compare),
    "VSEL": _define_vector(_BINARY, vector.select, "select_repeat"),
    "VCADD": _define_vector(_WHOLE_REDUCTION, vector.reduce_groups(np.add, 0, REPEAT_BYTES), "reduce_repeat"),
    "VCMAX": _define_vector(_WHOLE_REDUCTION, vector.find_extremes(np.argmax, -np.inf), "reduce_repeat"),
    "VCMIN": _define_vector(_WHOLE_REDUCTION, vector.find_extremes(np.argmin, np.inf), "reduce_repeat"),
    **{
        name: _define_vector(_REDUCTION, vector.reduce_groups(*monoid, BLOCK_BYTES), "group_reduce_repeat")
        for name, monoid in _GROUP_REDUCTIONS.items()
    },
    "VCPADD": _define_vector(_REDUCTION, vector.reduce_groups(np.add, 0, None), "group_reduce_repeat"),
    "VREDUCEv2": _define_vector(
        _COMPRESS, vector.compress, costs.charge_repeats("compress_repeat", vector.count_long_repeats)
    ),
    "VGATHER": _define_vector(_GATHER, vector.gather, "gather_repeat"),
    "VBS32": _define_vector(_SORT, sorting.sort_runs, _charge_each_repeat("sort_repeat")),
    "VMRGSORT": _define_vector(_MERGE, sorting.merge_lists, sorting.charge_merge),
    "S.VNCHWCONV": _define_vector(_TRANSPOSE, vector.transpose, _charge_each_repeat("transpose_repeat")),
    "MOV.UB.TO.UB": _define_vector(
        _BLOCKS, copies.copy_within_ub, costs.charge_repeats("simple_repeat", costs.count_copy_repeats)
    ),
    "MOVEVA": Instruction(_name_arguments("register", "index", "first", "second"), vector.set_address_registers),
    "SET.CMPMASK": Instruction(_name_arguments("src"), vector.set_compare_mask),
    # Copies of a vector core.
    "MOV.OUT.TO.UB.ALIGN": Instruction(
        _BURSTS, copies.load_bursts, Pipe.MTE2, costs.charge_load, lambda x: costs.get_burst_transfer(x, x.src)
    ),
    "MOV.UB.TO.OUT.ALIGN": Instruction(
        _BURSTS, copies.store_bursts, Pipe.MTE3, costs.charge_store, lambda x: costs.get_burst_transfer(x, x.dst)
    ),
    # A cube core.
    "MOV.OUT.TO.L1.MULTI.ND2NZ": Instruction(
        _MATRICES,
        cube.load_as_fractals,
        Pipe.MTE2,
        costs.charge_cube_copy(lambda x: x.matrix_count * x.rows * x.columns * x.dtype.itemsize, "load_latency"),
        costs.get_matrix_transfer,
    ),
    "MOV.OUT.TO.L1": Instruction(
        _BLOCKS,
        cube.load_blocks,
        Pipe.MTE2,
        costs.charge_cube_copy(_count_block_bytes, "load_latency"),
        lambda x: Transfer(x.src, x.burst_count, x.burst_blocks * BLOCK_BYTES),
    ),
    "MOV.L1.TO.OUT": Instruction(
        _BLOCKS,
        cube.store_blocks,
        Pipe.MTE3,
        costs.charge_cube_copy(_count_block_bytes, "store_latency"),
        lambda x: Transfer(x.dst, x.burst_count, x.burst_blocks * BLOCK_BYTES),
    ),
    "CREATE.CBUF.MATRIX": Instruction(
        _FILL_L1,
        cube.fill_l1,
        Pipe.MTE2,
        costs.charge_cube_copy(lambda x: x.repeat * x.blocks * BLOCK_BYTES, "cube_latency"),
    ),
    "MOV.L1.TO.BT": Instruction(
        _BLOCKS | _pack(2, widens=(3, 1)),
        cube.load_bias,
        Pipe.MTE1,
        costs.charge_operand_load(lambda x: 2 * _count_block_bytes(x)),
    ),
    **dict.fromkeys(
        ("LOAD.L1.TO.L0A.2D.V220", "LOAD.L1.TO.L0B.2D.V220"),
        Instruction(
            _FRACTALS, cube.load_fractals, Pipe.MTE1, costs.charge_operand_load(lambda x: x.repeat * cube.FRACTAL_BYTES)
        ),
    ),
    **dict.fromkeys(
        ("LOAD.L1.TO.L0A.2D.TRANSPOSE.s8", "LOAD.L1.TO.L0B.2D.TRANSPOSE.s8"),
        Instruction(
            _SQUARES,
            cube.load_transposed_squares,
            Pipe.MTE1,
            costs.charge_operand_load(lambda x: 2 * x.repeat * cube.FRACTAL_BYTES),
        ),
    ),
    **dict.fromkeys(
        ("LOAD.L1.TO.L0A.3DV2", "LOAD.L1.TO.L0B.3DV2"),
        Instruction(
            _FEATURE_MAP,
            cube.load_feature_map,
            Pipe.MTE1,
            costs.charge_operand_load(lambda x: x.rows * x.columns * x.dtype.itemsize),
        ),
    ),
    "MAD": Instruction(_PRODUCT, cube.multiply_accumulate, Pipe.CUBE, costs.charge_product),
    "FIX.L0C.TO.OUT": Instruction(
        _ACCUMULATORS,
        cube.store_accumulators,
        Pipe.FIXPIPE,
        costs.charge_cube_copy(lambda x: x.m * x.n * x.dtype.itemsize, "store_latency"),
        costs.get_accumulator_transfer,
    ),
    # The scalar unit. `host.py` turns its loads and stores into the first four.
    "SCALAR.LOAD.UB": _define_scalar_access(copies.access_ub_scalar, "scalar_ub_access"),
    "SCALAR.STORE.UB": _define_scalar_access(copies.access_ub_scalar, "scalar_ub_access"),
    "SCALAR.LOAD.GM": _define_scalar_access(copies.load_global_scalar, "scalar_global_access"),
    "SCALAR.STORE.GM": _define_scalar_access(copies.store_global_scalar, "scalar_global_access"),
    "LD.DEV": _define_scalar_access(
        copies.load_global_word, "scalar_global_access", _name_arguments("address", "offset")
    ),
    "ST.DEV": _define_scalar_access(
        copies.store_global_word, "scalar_global_access", _name_arguments("value", "address", "offset")
    ),
    "DCCI": Instruction({}),  # flushes the scalar unit's cache, which is not modeled
    "GET.BLOCK.IDX": _define_query(lambda core: core.index.block),
    "GET.BLOCK.NUM": _define_query(lambda core: core.index.block_count),
    "GET.SUBBLOCKID": _define_query(lambda core: core.index.subblock),
    "GET.SUBBLOCKDIM": _define_query(lambda core: core.index.subblock_count),
    **{
        f"GET.{name}": Instruction({}, lambda core, x: core.registers[x.name.removeprefix("GET.")])
        for name in ("ACC.VAL", "MAX.MIN.CNT", "RSVD.CNT")
    },
    **{
        f"SET.{name}": Instruction(_name_arguments("value"), _set_register)
        for name in ("MOV.PAD.VAL", "FMATRIX", "ND.PARA", "PADDING", "FFTS.BASE.ADDR")
    },
    # Synchronization.
    "SET.FLAG": Instruction(_FLAG, synchronization=Synchronization.SET_FLAG),
    "WAIT.FLAG": Instruction(_FLAG, synchronization=Synchronization.WAIT_FLAG),
    "BARRIER": Instruction(_name_arguments("source_pipe"), synchronization=Synchronization.BARRIER),
    "SET.CROSS.CORE": Instruction(
        _name_arguments("source_pipe") | _pack(1, mode=(4, 2), flag=(8, 4)),
        synchronization=Synchronization.SET_CROSS_CORE,
    ),
    "WAIT.FLAG.DEV": Instruction(_name_arguments("flag"), synchronization=Synchronization.WAIT_CROSS_CORE),
    "TRAP": Instruction({}, synchronization=Synchronization.TRAP),
}

_TYPE_ALIASES = {"f2h": "f322f16", "f32s": "f32", "s32s": "s32", "u32s": "u32"}
_TYPES = re.compile(r"(bf16|[fsub](?:8|16|32|64))(?:2(bf16|[fsu](?:8|16|32|64))[rafczo]?)?")


class Opcode:
    """An intrinsic, such as VADD.f32, with its entry in the table."""

    def __init__(self, name: str) -> None:
        parts = name.split(".")
        prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
        if (family := next((prefix for prefix in prefixes if prefix in INSTRUCTIONS), None)) is None:
            raise SimulationError(f"the simulator lacks the instruction {name}")
        self.name, self.family, self.instruction = name, family, INSTRUCTIONS[family]
        matches = (_TYPES.fullmatch(_TYPE_ALIASES.get(part, part)) for part in parts)
        self.types = next((tuple(filter(None, match.groups())) for match in matches if match), ())
        layout = self.instruction.layout
        self.argument_count = max((argument + 1 for argument, _, _ in layout.values()), default=0)
        self._fields = [(field, argument, low, (1 << width) - 1) for field, (argument, low, width) in layout.items()]
        self._split_fields = [field.removesuffix("_high") for field in layout if field.endswith("_high")]

    def decode(self, arguments: Sequence[int], control: int, mask: int) -> Operands:
        operands = Operands()
        fields = operands.__dict__ = {field: arguments[index] >> low & bits for field, index, low, bits in self._fields}
        for field in self._split_fields:
            fields[field] |= fields[f"{field}_high"] << 8
        fields.update(name=self.name, types=self.types, control=control, mask=mask)
        return operands


get_opcode = functools.cache(Opcode)
