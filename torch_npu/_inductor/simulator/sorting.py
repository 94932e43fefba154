"""The semantics and the costs of the sort instructions. They work on records of 8 bytes: a score and an index.

The vendor documents no order for equal scores or NaN. Here equal scores keep their order, and NaN is the largest.
"""

import numpy as np

from ..errors import SimulationError
from .coefficients import Costs
from .core import Core, Operands
from .costs import Cost, charge_vector

RUN_LENGTH = 32  # the records that one repeat of a block sort orders
RECORD_BYTES = 8
LIST_COUNT = 4


def _sort_records(records: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `records`, which is [repeat, record, byte], with each repeat in descending order of its scores."""
    reversed_records = records[:, ::-1]
    scores = np.ascontiguousarray(reversed_records).view(dtype)[..., 0]
    return np.take_along_axis(reversed_records, scores.argsort(1, kind="stable")[:, ::-1, None], 1)


def _write_records(core: Core, address: int, records: np.ndarray) -> None:
    core.view_local("UB", address, (records.size,))[:] = records.ravel()


def sort_runs(core: Core, x: Operands) -> None:
    """Combine the scores at `src0` with the indices at `src1`, and sort each 32 records."""
    if not x.repeat:
        return
    records = np.zeros((x.repeat, RUN_LENGTH, RECORD_BYTES), np.uint8)
    for address, offset, itemsize in ((x.src0, 0, x.dtype.itemsize), (x.src1, 4, 4)):
        field = core.view_local("UB", address, (x.repeat * RUN_LENGTH * itemsize,))
        records[..., offset : offset + itemsize] = field.reshape(x.repeat, RUN_LENGTH, itemsize)
    _write_records(core, x.dst, _sort_records(records, x.dtype))


def _get_lists(x: Operands) -> list[tuple[int, int]]:
    """Return the address and the length of each valid list."""
    indices = [i for i in range(LIST_COUNT) if x.valid_lists >> i & 1]
    return [(getattr(x, f"list{i}") * RECORD_BYTES, getattr(x, f"length{i}")) for i in indices]


def merge_lists(core: Core, x: Operands) -> None:
    """Merge up to four sorted lists. Each repeat advances the operands by the total length of the lists."""
    if x.stops_when_exhausted:
        raise SimulationError(f"the simulator lacks the exhaustion mode of {x.name}")
    lists = _get_lists(x)
    if x.repeat and (repeat_bytes := RECORD_BYTES * sum(length for _, length in lists)):
        sources = [core.view_local("UB", start, (x.repeat, n * RECORD_BYTES), (repeat_bytes,)) for start, n in lists]
        records = np.concatenate(sources, 1).reshape(x.repeat, -1, RECORD_BYTES)
        _write_records(core, x.dst, _sort_records(records, x.dtype))


def charge_merge(x: Operands, costs: Costs) -> Cost:
    return charge_vector(x.repeat * sum(length for _, length in _get_lists(x)) * costs["merge_record"], costs)
