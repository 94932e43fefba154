"""Faults that are visible only in the Ascend compiler's output, and errors of the simulator."""

import pytest
import torch
import triton
import triton.language as tl

from torch_npu._inductor.errors import SimulationError
from torch_npu._inductor.simulator import instructions, program
from torch_npu._inductor.simulator.core import Core, CoreIndex
from torch_npu._inductor.simulator.memory import GlobalMemory
from torch_npu._inductor.target import chips


@triton.jit
def multiply_rows(a, b, output, ROW_STRIDE: tl.constexpr):
    lanes = tl.arange(0, 64)
    offsets = lanes[:, None] * 64 + lanes[None, :]
    rows = tl.load(a + (63 * 64 if ROW_STRIDE < 0 else 0) + lanes[:, None] * ROW_STRIDE + lanes[None, :])
    tl.store(output + offsets, tl.maximum(tl.dot(rows, tl.load(b + offsets)), 0))


def test_flipped_matmul_operand_reads_outside_its_tensor():
    a, b = (torch.randn(64, 64, device="npu").bfloat16() for _ in range(2))
    output = torch.empty(64, 64, device="npu")
    multiply_rows[(1,)](a, b, output, 64)
    torch.testing.assert_close(output, (a.float() @ b.float()).relu())
    with pytest.raises(SimulationError, match="multiply_rows: load outside a.*ND2NZ"):
        multiply_rows[(1,)](a, b, output, -64)


@triton.jit
def gather_rows(table, indices, output, CLAMPS: tl.constexpr):
    rows, columns = tl.arange(0, 8), tl.arange(0, 16)
    row_indices = tl.load(indices + rows)
    is_valid = row_indices < 4
    if CLAMPS:
        row_indices = tl.where(is_valid, row_indices, 0)
    values = tl.load(table + row_indices[:, None] * 16 + columns[None, :], is_valid[:, None], other=0)
    tl.store(output + rows[:, None] * 16 + columns[None, :], values)


def test_mask_that_is_not_a_range_does_not_guard_a_gather():
    table, output = torch.randn(4, 16, device="npu"), torch.empty(8, 16, device="npu")
    indices = torch.arange(8, dtype=torch.int32, device="npu")
    gather_rows[(1,)](table, indices, output, True)
    assert torch.equal(output, torch.cat([table, torch.zeros_like(table)]))
    with pytest.raises(SimulationError, match="load outside table"):
        gather_rows[(1,)](table, indices, output, False)


@triton.jit
def compute_rounding_error(x, output):
    value = tl.load(x)
    tl.store(output, value - value.to(tl.bfloat16).to(tl.float32))


def test_compiler_deletes_the_rounding_of_a_scalar():
    def subtract_rounded(x):
        return x - x.bfloat16().float()

    x, output = torch.tensor(1.003, device="npu"), torch.ones((), device="npu")
    compute_rounding_error[(1,)](x, output)
    assert output == 0 != subtract_rounded(x)
    assert torch.compile(subtract_rounded)(x) == subtract_rounded(x)


@triton.jit
def write_program_index(output, IS_ATOMIC: tl.constexpr):
    values = tl.full([8], 1, tl.float32) * (tl.program_id(0) + 1)
    if IS_ATOMIC:
        tl.atomic_add(output + tl.arange(0, 8), values)
    else:
        tl.store(output + tl.arange(0, 8), values)


def test_two_cores_may_write_the_same_bytes_only_with_an_atomic():
    output = torch.zeros(8, device="npu")
    write_program_index[(3,)](output, True)
    assert output.tolist() == [6] * 8
    with pytest.raises(SimulationError, match="two cores write the same bytes of output"):
        write_program_index[(3,)](output, False)


def test_two_cores_may_write_equal_rows():
    x, indices = torch.randn(4, 4096, device="npu"), torch.ones(80, dtype=torch.int64, device="npu")
    assert torch.equal(torch.compile(lambda x, i: x.index_fill(0, i, 2))(x, indices), x.index_fill(0, indices, 2))


def test_index_check_names_the_operator():
    table, indices = torch.randn(10, 32, device="npu"), torch.tensor([1, 10], device="npu")
    with pytest.raises(SimulationError, match="device assertion failed.*embedding"):
        torch.compile(lambda table, indices: torch.nn.functional.embedding(indices, table) + 1)(table, indices)


def test_access_outside_ub():
    chip = chips.get_ascend_chip(chips.DEFAULT_CHIP)
    opcode, one_repeat = instructions.get_opcode("MOVEV.f32"), 1 << 56 | 8 << 32 | 1
    core = Core(chip, GlobalMemory(), CoreIndex(0, 1))
    opcode.instruction.execute(core, opcode.decode([chip.ub_bytes - 256, 0, one_repeat], 0, 2**64 - 1))
    assert not core.local["UB"].data[-256:].any() and core.local["UB"].data[:-256].all()
    with pytest.raises(SimulationError, match="outside UB"):
        opcode.instruction.execute(core, opcode.decode([chip.ub_bytes - 224, 0, one_repeat], 0, 2**64 - 1))


@triton.jit
def gather_elements(x, indices, output):
    lanes = tl.arange(0, 8)
    tl.store(output + lanes, tl.gather(tl.load(x + lanes), tl.load(indices + lanes), 0))


def test_scalar_access_outside_ub():
    x = torch.ones(8, device="npu")
    with pytest.raises(SimulationError, match=r"outside UB.*SCALAR\.LOAD\.UB"):
        gather_elements[(1,)](x.long(), torch.full((8,), 1 << 20, dtype=torch.int32, device="npu"), x.long())


def test_not_equal_is_false_for_nan():
    opcode, chip = instructions.get_opcode("VCMPVS.NE.f32"), chips.get_ascend_chip(chips.DEFAULT_CHIP)
    core = Core(chip, GlobalMemory(), CoreIndex(0, 1))
    ub = core.local["UB"].data
    ub.view("f4")[:8] = [0, 1, float("nan"), -1, 0, 0, 0, 0]
    opcode.instruction.execute(core, opcode.decode([256, 0, 0, 1 << 56 | 1 << 16], 0, 0))
    assert ub[256] == 0b1010


def test_load_may_end_in_the_allocators_padding():
    memory = GlobalMemory()
    core = Core(chips.get_ascend_chip(chips.DEFAULT_CHIP), memory, CoreIndex(0, 1))
    address = memory.add_tensor("x", tensor := torch.arange(36, dtype=torch.uint8))

    def load(type_name, offset, byte_count):
        opcode = instructions.get_opcode(f"MOV.OUT.TO.UB.ALIGN.{type_name}.V220")
        opcode.instruction.execute(core, opcode.decode([0, address + offset, byte_count << 16 | 1 << 4, 0], 0, 0))

    load("b8", 33, 4)
    assert core.local["UB"].data[:4].tolist() == [*tensor[33:].tolist(), 0xFF]
    for arguments in [("b8", 36, 4), ("b8", 32, 36), ("b32", 36, 4)]:
        with pytest.raises(SimulationError, match="load outside x"):
            load(*arguments)


def test_unknown_instruction_is_named():
    with pytest.raises(SimulationError, match="lacks the instruction VBILINEAR.f16"):
        instructions.get_opcode("VBILINEAR.f16")


def test_950_has_no_estimate():
    with pytest.raises(SimulationError, match="no simulation or estimate for Ascend950PR_9579"):
        program.check_chip("Ascend950PR_9579")
