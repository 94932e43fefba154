"""The semantics of a cube core's instructions.

Its memories hold matrices as fractals: 16 rows of 32 bytes in L1, L0A and L0B, and 16 x 16 accumulators in L0C.
"""

import numpy as np

from ..errors import SimulationError
from . import dtypes
from .copies import get_block_layout
from .core import BLOCK_BYTES, Core, Operands, extract_bits

ROWS = 16
FRACTAL_BYTES = ROWS * BLOCK_BYTES


def _divide_up(size: int, unit: int) -> int:
    return -(-size // unit)


def _require(x: Operands, **expected: int) -> None:
    for field, value in expected.items():
        if vars(x)[field] != value:
            raise SimulationError(f"the simulator has {x.name} only with {field}={value}, not {vars(x)[field]}")


def _view_fractals(core: Core, space: str, address: int, dtype: np.dtype, rows: int, columns: int) -> np.ndarray:
    """Return the row-major fractals of a matrix, with the axes (row block, row, column block, column)."""
    shape = (_divide_up(rows, ROWS), _divide_up(columns * dtype.itemsize, BLOCK_BYTES), ROWS, BLOCK_BYTES)
    view = core.view_local(space, address, shape, (shape[1] * FRACTAL_BYTES, FRACTAL_BYTES, BLOCK_BYTES))
    return view.view(dtype).transpose(0, 2, 1, 3)


def _view_l0b(core: Core, address: int, dtype: np.dtype, n: int, k: int) -> np.ndarray:
    """Return the transpose of the right operand, as `_view_fractals` would. Its fractals are column-major."""
    shape = (_divide_up(k * dtype.itemsize, BLOCK_BYTES), _divide_up(n, ROWS), ROWS, BLOCK_BYTES)
    view = core.view_local("L0B", address, shape, (shape[1] * FRACTAL_BYTES, FRACTAL_BYTES, BLOCK_BYTES))
    return view.view(dtype).transpose(1, 2, 0, 3)


def _to_matrix(blocks: np.ndarray) -> np.ndarray:
    return blocks.reshape(blocks.shape[0] * blocks.shape[1], -1)


def _assign_padded(blocks: np.ndarray, matrix: np.ndarray) -> None:
    padded = np.zeros((blocks.shape[0] * blocks.shape[1], blocks.shape[2] * blocks.shape[3]), blocks.dtype)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    blocks[...] = padded.reshape(blocks.shape)


def load_as_fractals(core: Core, x: Operands) -> None:
    """Copy row-major matrices from global memory to L1. The last block of each row is padded with zeros."""
    itemsize, row_bytes = x.dtype.itemsize, x.columns * x.dtype.itemsize
    if not (x.matrix_count and x.rows and x.columns):
        return
    source_strides = (x.src_matrix * itemsize, x.src_row * itemsize)
    padded = np.zeros((x.matrix_count, x.rows, _divide_up(row_bytes, BLOCK_BYTES) * BLOCK_BYTES), np.uint8)
    padded[..., :row_bytes] = core.load_global(x.src, (x.matrix_count, x.rows, row_bytes), source_strides)
    blocks = padded.reshape(x.matrix_count, x.rows, -1, BLOCK_BYTES)
    strides = (x.dst_matrix * itemsize, x.dst_row * BLOCK_BYTES, x.dst_block * BLOCK_BYTES)
    core.view_local("L1", x.dst, blocks.shape, strides)[...] = blocks


def load_blocks(core: Core, x: Operands) -> None:
    shape, source_stride, target_stride = get_block_layout(x)
    if all(shape):
        core.view_local("L1", x.dst, shape, target_stride)[...] = core.load_with_overrun(x.src, shape, source_stride)


def store_blocks(core: Core, x: Operands) -> None:
    shape, source_stride, target_stride = get_block_layout(x)
    if all(shape):
        core.store_global(core.view_local("L1", x.src, shape, source_stride), x.dst, target_stride, x.control)


def fill_l1(core: Core, x: Operands) -> None:
    """The value has 16 bits for every element type."""
    if x.repeat and x.blocks:
        shape, stride = (x.repeat, x.blocks * BLOCK_BYTES), (x.blocks + x.dst_gap) * BLOCK_BYTES
        core.view_local("L1", x.dst, shape, (stride,)).view(np.uint16)[...] = x.scalar % 2**16


def load_bias(core: Core, x: Operands) -> None:
    """A burst's length counts 64 bytes. With `widens`, fp16 becomes fp32."""
    _require(x, burst_count=1)
    data = core.view_local("L1", x.src, (2 * BLOCK_BYTES * x.burst_blocks,))
    data = data.view(np.float16).astype(np.float32).view(np.uint8) if x.widens else data
    core.view_local("BT", x.dst, data.shape)[...] = data


def load_fractals(core: Core, x: Operands) -> None:
    """Copy fractals from L1 to L0A or L0B. `transposes` applies to each fractal."""
    _require(x, descends=0)
    if not x.repeat:
        return
    shape = (x.repeat, ROWS, BLOCK_BYTES)
    address, strides = x.src + x.first * FRACTAL_BYTES, (x.src_stride * FRACTAL_BYTES, BLOCK_BYTES)
    source = core.view_local("L1", address, shape, strides).view(np.uint16)
    target = core.view_local(x.name.split(".")[3], x.dst, shape, ((x.dst_gap + 1) * FRACTAL_BYTES, BLOCK_BYTES))
    target.view(np.uint16)[...] = source.transpose(0, 2, 1) if x.transposes else source


def load_transposed_squares(core: Core, x: Operands) -> None:
    """Copy matrices of 32 x 32 bytes from L1 to L0A or L0B, each transposed and split into two fractals."""
    _require(x, descends=0)
    if not x.repeat:
        return
    address, strides = x.src + 2 * x.first * FRACTAL_BYTES, (2 * x.src_stride * FRACTAL_BYTES, BLOCK_BYTES)
    source = core.view_local("L1", address, (x.repeat, 2 * ROWS, BLOCK_BYTES), strides)
    target_strides = (x.dst_gap + 1) * FRACTAL_BYTES, (x.fractal_gap + 1) * FRACTAL_BYTES, BLOCK_BYTES
    target = core.view_local(x.name.split(".")[3], x.dst, (x.repeat, 2, ROWS, BLOCK_BYTES), target_strides)
    target[...] = source.transpose(0, 2, 1).reshape(target.shape)


def load_feature_map(core: Core, x: Operands) -> None:
    """Copy a slice of a matrix from L1 to L0A or L0B. It is a convolution's im2col, with a window of 1 x 1."""
    _require(x, window_width=1, window_height=1)
    feature_map = core.registers["FMATRIX.B" if x.uses_second_map else "FMATRIX"]
    row_count = extract_bits(feature_map, 0, 16) * extract_bits(feature_map, 16, 16)
    rows, row_bytes = min(x.rows, row_count - x.first_row), x.columns * x.dtype.itemsize
    if rows <= 0 or not row_bytes:
        return
    address = x.src + x.first_column * x.dtype.itemsize * row_count + x.first_row * BLOCK_BYTES
    shape = (rows, _divide_up(row_bytes, BLOCK_BYTES), BLOCK_BYTES)
    blocks = core.view_local("L1", address, shape, (BLOCK_BYTES, row_count * BLOCK_BYTES))
    matrix = blocks.view(x.dtype).reshape(rows, -1)[:, : x.columns]
    if "L0B" in x.name:
        _assign_padded(_view_l0b(core, x.dst, x.dtype, x.columns, x.rows), matrix.T)
    elif x.transposes:
        _assign_padded(
            _view_fractals(core, "L0A", x.dst, x.dtype, x.columns, _divide_up(x.rows, ROWS) * ROWS), matrix.T
        )
    else:
        _assign_padded(_view_fractals(core, "L0A", x.dst, x.dtype, x.rows, x.columns), matrix)


def _view_accumulators(core: Core, address: int, dtype: np.dtype, m: int, n: int, row_stride: int) -> np.ndarray:
    """Return L0C with the axes (row, column block, column). `row_stride` is the number of rows of a column block."""
    row_bytes = ROWS * dtype.itemsize
    return core.view_local(
        "L0C", address, (m, _divide_up(n, ROWS), row_bytes), (row_bytes, row_stride * row_bytes)
    ).view(dtype)


def multiply_accumulate(core: Core, x: Operands) -> None:
    if not (x.m and x.k and x.n):
        return
    source = x.types[0]
    dtype = np.dtype(np.int32 if source == "s8" else np.float32)
    if x.m == 1:  # the left operand is then a contiguous vector
        left = core.view_local("L0A", x.left, (1, x.k * x.dtype.itemsize), (0,)).view(x.dtype)
    else:
        padded_k = _divide_up(x.k, ROWS) * ROWS if x.aligns_k else x.k
        left = _to_matrix(_view_fractals(core, "L0A", x.left, x.dtype, x.m, padded_k))[: x.m, : x.k]
    right = _to_matrix(_view_l0b(core, x.right, x.dtype, x.n, x.k))[:, : x.k]
    target = _view_accumulators(core, x.dst, dtype, x.m, x.n, _divide_up(x.m, ROWS) * ROWS)
    product = dtypes.decode(left, source).astype(dtype) @ dtypes.decode(right, source).astype(dtype).T
    if x.adds_bias and not x.clears:
        product += core.view_local("BT", x.bias, (len(right) * dtype.itemsize,)).view(dtype)
    target[...] = product.reshape(target.shape) + (0 if x.clears or x.adds_bias else target)


def store_accumulators(core: Core, x: Operands) -> None:
    """Convert accumulators, and store them to global memory: row-major if `is_row_major`, and otherwise as fractals."""
    _require(x, splits_channels=0)
    if x.quantization not in (0, 1, 16):  # none, to fp16 and to bf16
        raise SimulationError(f"the simulator lacks {x.name} with quantization={x.quantization}")
    if not (x.m and x.n):
        return
    source, target = x.types[0], x.types[-1]
    parameters, itemsize = core.registers["ND.PARA"], dtypes.DTYPES[target].itemsize
    for index in range(extract_bits(parameters, 0, 16) if x.is_row_major else 1):
        address = x.src + index * extract_bits(parameters, 16, 16) * 2 * FRACTAL_BYTES
        blocks = _view_accumulators(core, address, dtypes.DTYPES[source], x.m, x.n, x.src_stride)
        blocks = dtypes.convert(np.maximum(blocks, 0) if x.relu else blocks, target)
        if x.is_row_major:
            address = x.dst + index * extract_bits(parameters, 32, 16) * itemsize
            rows, stride = blocks.reshape(x.m, -1)[:, : x.n], x.dst_stride * itemsize
        else:
            address = x.dst
            rows, stride = blocks.transpose(1, 0, 2).reshape(blocks.shape[1], -1), x.dst_stride * BLOCK_BYTES
        core.store_global(np.ascontiguousarray(rows).view(np.uint8), address, (stride,), x.control)
