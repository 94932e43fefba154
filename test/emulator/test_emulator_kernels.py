"""Hand-written Triton kernels on the emulator."""

import importlib.util
import math

import pytest
import torch
import triton
import triton.language as tl
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

pytestmark = pytest.mark.skipif(not hasattr(getattr(torch, "npu", None), "emulator"), reason="tests the emulator")
NAN, INF = math.nan, math.inf


@triton.jit
def map_kernel(x, y, out, n, FUNCTION: tl.constexpr):
    lanes = tl.program_id(0) * 16 + tl.arange(0, 16)
    mask = lanes < n
    tl.store(out + lanes, FUNCTION(tl.load(x + lanes, mask), tl.load(y + lanes, mask)), mask)


@pytest.fixture
def evaluate(tmp_path):
    """Return a function that evaluates a Triton expression in `x` and `y`."""
    files = (tmp_path / f"expression{number}.py" for number in range(1000))

    def run(expression, x, y=None, dtype=None):
        path = next(files)
        path.write_text(
            "import triton, triton.language as tl\nfrom triton.language.extra import libdevice\n"
            f"@triton.jit\ndef function(x, y):\n    return {expression}\n"
        )
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        out = torch.empty_like(x, dtype=dtype, device="npu")
        y = x if y is None else y
        map_kernel[(triton.cdiv(len(x), 16),)](x.npu(), y.npu(), out, len(x), module.function)
        return out.cpu()

    return run


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_float_arithmetic_rounds_after_each_operation(evaluate, dtype):
    x, y = torch.randn(2, 100, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert torch.equal(evaluate("tl.where(x < y, x * y + x, x - y)", x, y), torch.where(x < y, x * y + x, x - y))
    assert torch.equal(evaluate("x", x.float() / 3, dtype=dtype), (x.float() / 3).to(dtype))


@pytest.mark.parametrize(
    "expression, expected",
    [
        ("x // y", [3, -3, -3, 3]),
        ("x % y", [1, -1, 1, -1]),
        ("x >> 1", [3, -4, 3, -4]),
        ("x.to(tl.uint32) >> 28", [0, 15, 0, 15]),
        ("x << 29", [-(2**29), 2**29, -(2**29), 2**29]),
        ("x.to(tl.uint32) > y.to(tl.uint32)", [1, 1, 0, 0]),
        ("tl.umulhi(x.to(tl.uint32), y.to(tl.uint32))", [0, 1, 6, -9]),
        ("(x * 40).to(tl.int8)", [24, -24, 24, -24]),
        ("(x > 0) + (y > 0)", [0, 1, 1, 0]),
        ("libdevice.popc(x) + libdevice.clz(x)", [32, 30, 32, 30]),
    ],
)
def test_integer_semantics_match_device(evaluate, expression, expected):
    x, y = torch.tensor([[7, -7, 7, -7], [2, 2, -2, -2]], dtype=torch.int32)
    assert evaluate(expression, x, y).tolist() == expected


@pytest.mark.parametrize(
    "expression, expected",
    [
        ("x.to(tl.int32)", [-2, 2, 2**31, 0]),
        ("tl.maximum(x, 0.0)", [0, 2.5, INF, 0]),
        ("tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)", [0, 2.5, INF, NAN]),
        ("tl.clamp(x, -1.0, 1.0, propagate_nan=tl.PropagateNan.ALL)", [-1, 1, 1, NAN]),
        ("x % 2.0", [-0.5, 0.5, NAN, NAN]),
        ("x != x", [0, 0, 0, 1]),
        ("not (x < 0)", [0, 1, 1, 1]),
        ("libdevice.round(x)", [-3, 3, INF, NAN]),
        ("libdevice.rint(x)", [-2, 2, INF, NAN]),
        ("libdevice.float2int_rd(x)", [-3, 2, 2**31, 0]),
        ("libdevice.add_ru(x, y * 1e-10)", [-2.5, 2.5 + 2**-22, INF, NAN]),
        ("(x * 1.005).to(tl.bfloat16, fp_downcast_rounding='rtz')", [-2.5, 2.5, INF, NAN]),
    ],
)
def test_special_floats(evaluate, expression, expected):
    actual = evaluate(expression, torch.tensor([-2.5, 2.5, INF, NAN]))
    assert_close(actual, torch.tensor(expected, dtype=torch.float32), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("chip", ["Ascend910B3", "Ascend950PR_9589"])
def test_math_library(evaluate, chip, monkeypatch):
    monkeypatch.setattr(torch.npu.emulator, "chip_name", chip)
    x = torch.linspace(0.05, 0.95, 10)
    for name in "tanh erf erfc erfinv expm1 log1p log10 tan asin acos atan sinh cosh asinh atanh lgamma trunc".split():
        assert_close(evaluate(f"libdevice.{name}(x)", x), getattr(torch, name)(x), msg=name)
    for name in "pow atan2 hypot fmod copysign nextafter".split():
        assert_close(evaluate(f"libdevice.{name}(x, y)", x, x - 2), getattr(torch, name)(x, x - 2), msg=name)


def test_every_ascend_libdevice_symbol_is_implemented():
    import inspect
    import re

    from _torch_npu_inductor.emulator.interpreter.libdevice import get_function

    source = inspect.getsource(pytest.importorskip("triton.language.extra.cann.libdevice"))
    symbols = set(re.findall(r'"(__hmf_\w+)"', source))
    assert len(symbols) > 100 and all(callable(get_function(symbol, "f32")) for symbol in symbols)


@triton.jit
def compose(scale_1, shift_1, scale_2, shift_2):
    return scale_1 * scale_2, shift_1 * scale_2 + shift_2


@triton.jit
def recurrence_kernel(a, b, states, last, N: tl.constexpr, REVERSE: tl.constexpr):
    tile = tl.arange(0, 2)[:, None] * N + tl.arange(0, N)[None, :]
    pairs = tl.load(a + tile), tl.load(b + tile)
    tl.store(states + tile, tl.associative_scan(pairs, 1, compose, reverse=REVERSE)[1])
    tl.store(last + tl.arange(0, 2), tl.reduce(pairs, 1, compose)[1])


@pytest.mark.parametrize("length", [1, 8, 11])
def test_scans_and_reductions_preserve_operand_order(length):
    if length == 11:
        pytest.importorskip("triton.backends.ascend", reason="stock Triton's blocks are powers of two")

    def reference(a, b):
        states = [torch.zeros(2, device="npu")]
        for step in range(length):
            states.append(states[-1] * a[:, step] + b[:, step])
        return torch.stack(states[1:], 1)

    a, b, states = torch.rand(3, 2, length, device="npu")
    last = torch.empty(2, device="npu")
    recurrence_kernel[(1,)](a, b, states, last, length, False)
    assert_close((states, last), (reference(a, b), reference(a, b)[:, -1]))
    recurrence_kernel[(1,)](a, b, states, last, length, True)
    assert_close(states, reference(a.flip(1), b.flip(1)).flip(1))


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["k"])
@triton.jit
def matmul_kernel(a, b, out, k, BLOCK: tl.constexpr):
    rows, steps = tl.arange(0, 16), tl.arange(0, BLOCK)
    tile = rows[:, None] * k + steps[None, :]
    left, right = a + tile, b + tile
    total = tl.zeros([16, 16], tl.float32)
    for start in tl.range(0, k, BLOCK, num_stages=2):
        mask = (start + steps < k)[None, :]
        total = tl.dot(tl.load(left, mask, 0), tl.trans(tl.load(right, mask, 0)), total, input_precision="ieee")
        left += BLOCK
        right += BLOCK
    tl.store(tl.make_block_ptr(out, (16, 16), (16, 1), (0, 0), (16, 16), (1, 0)), total)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_matmul_result_and_traffic(dtype):
    a, b = torch.randn(2, 16, 40, device="npu", dtype=dtype)
    out = torch.empty(16, 16, device="npu")
    with torch.npu.emulator.record() as record:
        matmul_kernel[(1,)](a, b, out, 40)
    assert_close(out, a.float() @ b.float().t())
    (launch,) = record.launches
    assert (launch.name, launch.programs, record.library_calls) == ("matmul_kernel", 1, [])
    assert (launch.loaded_bytes, launch.stored_bytes) == (a.nbytes + b.nbytes, out.nbytes)


@triton.jit
def rearrange_kernel(x, out):
    lanes = tl.arange(0, 16)
    even, odd = tl.split(tl.reshape(tl.load(x + lanes), [2, 4, 2]))
    swapped = tl.reshape(tl.permute(tl.join(odd, even), [1, 0, 2]), [16])
    ones = tl.sum(tl.full([4, 16], 1, tl.int32), 0)
    tl.store(out + lanes, tl.gather(swapped, 15 - lanes, 0) + ones + tl.argmax(swapped, 0))


def test_shape_operations():
    x = torch.randperm(16, dtype=torch.int32, device="npu")
    out = torch.empty_like(x)
    rearrange_kernel[(1,)](x, out)
    swapped = x.view(2, 4, 2).flip(2).permute(1, 0, 2).flatten()
    assert out.tolist() == (swapped.flip(0) + 4 + swapped.argmax()).tolist()


@triton.jit
def collatz_step(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def collatz_kernel(out):
    start = tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)
    if start == 0:
        return
    n, steps = start, 0
    while n != 1:
        n = collatz_step(n)
        steps += 1
    tl.store(out + start, steps)


def test_control_flow():
    out = torch.full((8,), -1, device="npu")
    collatz_kernel[(4, 2)](out)
    assert out.tolist() == [-1, 0, 1, 7, 2, 5, 8, 16]


@triton.jit
def count_kernel(bins, counts, old_values):
    lanes = tl.arange(0, 8)
    tl.store(old_values + lanes, tl.atomic_add(counts + tl.load(bins + lanes), 1, lanes < 7), lanes < 7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64])
def test_atomics_with_repeated_addresses(dtype):
    counts, old_values = torch.zeros(3, dtype=dtype, device="npu"), torch.zeros(7, device="npu")
    count_kernel[(2,)](torch.tensor([2, 0, 2, 2, 1, 0, 2, 99], device="npu"), counts, old_values)
    assert (counts.tolist(), old_values.tolist()) == ([4, 2, 8], [4, 2, 5, 6, 1, 3, 7])


@triton.jit
def copy_element_kernel(x, out, source, target):
    tl.device_assert(source != 7, 'not "7" {%0} \\ é')
    tl.store(out + target, tl.load(x + source))


@pytest.mark.parametrize(
    "source, target, message",
    [
        (4, 0, r"load outside x: element 4 of a storage of 4 \(kernel copy_element_kernel, program \(0,\)\)"),
        (-1, 0, "load outside x: element -1"),
        (0, 2**40, "store outside out"),
        (7, 0, r'assertion failed: not "7" {%0} \\ é'),
    ],
)
def test_out_of_bounds_access_and_failed_assertion_raise(source, target, message):
    with pytest.raises(RuntimeError, match=message):
        copy_element_kernel[(1,)](torch.ones(4, device="npu"), torch.ones(4, device="npu"), source, target)


def test_cpu_tensor_is_rejected():
    with pytest.raises(ValueError, match="argument x of kernel copy_element_kernel is on cpu"):
        copy_element_kernel[(1,)](torch.ones(4), torch.ones(4, device="npu"), 0, 0)


@triton.jit
def square_kernel(out, n):
    tl.store(out, n * n)


@pytest.mark.parametrize("scalar_type, expected", [("i32", 0), ("i64", 2**32), ("fp32", 2**32)])
def test_signature_sets_scalar_types(scalar_type, expected):
    out = torch.ones(1, dtype=torch.int64, device="npu")
    torch.npu.emulator.launch(square_kernel, (1,), [out, 2**16], "square", signature={"n": scalar_type})
    assert out.item() == expected


@triton.jit
def program_order_kernel(counter, order_buffer):
    tl.store(order_buffer + tl.program_id(0), tl.atomic_add(counter, 1))


@pytest.mark.parametrize("shuffle", [False, True])
def test_shuffle(shuffle, monkeypatch):
    monkeypatch.setattr(torch.npu.emulator, "shuffle", shuffle)
    order_buffer = torch.zeros(21, dtype=torch.int32, device="npu")
    program_order_kernel[(20,)](order_buffer[20:], order_buffer)
    order = order_buffer[:20].tolist()
    assert sorted(order) == list(range(20)) and (order != sorted(order)) == shuffle


def test_dynamo_traces_user_kernel_and_its_mutations():
    graphs = []

    def copy_element(x):
        out = torch.zeros_like(x)
        copy_element_kernel[(1,)](x, out, 2, 3)
        return out

    def record_graph(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    compiled = torch.compile(copy_element, backend=aot_autograd(fw_compiler=record_graph), fullgraph=True)
    assert compiled(torch.arange(4.0, device="npu")).tolist() == [0, 0, 0, 2]
    assert [node.kwargs["tensors_to_clone"] for node in graphs[0].graph.nodes if "grid" in node.kwargs] == [["out"]]
