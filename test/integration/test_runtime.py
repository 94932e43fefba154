"""The offline compiler check, the wrapper and the launcher."""

import dataclasses
import itertools
import sys
import textwrap

import pytest
import sympy
import torch
import triton
import triton.language as tl
from torch._higher_order_ops import associative_scan
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch.testing import assert_close

from torch_npu._inductor import config, target
from torch_npu._inductor.codegen.launch import LaunchSequence, Scalar, TritonLaunch
from torch_npu._inductor.codegen.pipeline import TritonBackend
from torch_npu._inductor.codegen.wrapper.kernel_table import print_string
from torch_npu._inductor.errors import UnsupportedInstall, VendorOnlyFeature
from torch_npu._inductor.patches import vendor
from torch_npu._inductor.runtime import cache, compiler, offline_compiler, parallel, toolchain
from torch_npu._inductor.runtime.device_calls import count_device_calls
from torch_npu._inductor.runtime.source import TritonSource
from torch_npu._inductor.target import chips

pytestmark = pytest.mark.skipif(not target.is_emulated(), reason="counts calls on the emulator")
CHIP_910B, CHIP_950 = chips.get_ascend_chip("Ascend910B3"), chips.get_ascend_chip("Ascend950PR_9579")
OVERFLOWING_BLOCK = 1 << 17


def create_doubling_source(block, value="tl.load(x + i, i < n) * 2"):
    code = f"""import triton
import triton.language as tl

@triton.jit
def KERNEL_NAME(x, out, n):
    i = tl.program_id(0) * {block} + tl.arange(0, {block})
    tl.store(out + i, {value}, i < n)
"""
    return TritonSource(code, {"x": "*fp32", "out": "*fp32", "n": "i32"}, f"(n + {block - 1}) // {block}")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    with fresh_cache(), config.patch(emulator_compiles=True):
        yield


@pytest.fixture
def compiled_sources(monkeypatch):
    sources, compile_offline = [], offline_compiler._compile
    monkeypatch.setattr(
        offline_compiler, "_compile", lambda source, chip: sources.append(source) or compile_offline(source, chip)
    )
    return sources


@pytest.fixture
def run_with_candidates(monkeypatch):
    """Compile `x * 2`. `build(create_launch)` returns the launches of each candidate, replacing the generated ones."""

    def run(build, size=1000):
        def build_candidates(_backend, kernel, _chip, name):
            buffers = kernel.loads[0].buffer, kernel.stores[0].buffer

            def create_launch(sources, length=size):
                sources, arguments = iter(sources), [*buffers, Scalar(sympy.Integer(length))]
                return TritonLaunch(
                    name_prefix="double",
                    source=next(sources),
                    smaller_sources=sources,
                    arguments=arguments,
                    reads=buffers[:1],
                    writes=buffers[1:],
                )

            return [LaunchSequence(name, launches) for launches in build(create_launch)]

        monkeypatch.setattr(TritonBackend, "build_candidates", build_candidates)
        x = torch.arange(float(size))
        result, (code,) = run_and_get_code(torch.compile(lambda x: x * 2), x.to("npu"))
        assert_close(result.cpu(), x * 2)
        return code

    return run


def test_compile_results():
    gather_source = create_doubling_source(4096, "tl.load(x + i % 1000, i < n)")
    fits, overflows, scalar, invalid = offline_compiler.compile_all_offline(
        [
            create_doubling_source(4096),
            create_doubling_source(OVERFLOWING_BLOCK),
            gather_source,
            create_doubling_source(64, "undefined"),
        ],
        CHIP_910B,
    )
    assert fits.ok and not fits.slow_paths and 4096 * 4 <= fits.ub_bytes <= CHIP_910B.ub_bytes
    assert not overflows.ok and overflows.overflow
    assert scalar.ok and scalar.scalar_loops
    assert not invalid.ok and not invalid.overflow and "undefined" in invalid.error
    assert [path.kind for path in offline_compiler.compile_offline(gather_source, CHIP_950).slow_paths] == ["simt"]


def create_source_from_body(body):
    header = "import triton\nimport triton.language as tl\n\n@triton.jit\ndef KERNEL_NAME(x, index, out):\n"
    signature = {"x": "*fp32", "index": "*i32", "out": "*fp32"}
    return TritonSource(header + textwrap.indent(textwrap.dedent(body), "    "), signature, "1")


def test_scalar_loops_are_distinguished_from_row_loops():
    row_sums = """
        for row in range(8):
            total = tl.zeros([2048], tl.float32)
            for block in range(16):
                total += tl.load(x + row * 32768 + block * 2048 + tl.arange(0, 2048))
            tl.store(out + row, tl.sum(total))
    """
    row_gather = """
        rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 256)[None, :]
        tl.store(out + rows * 256 + columns, tl.load(x + tl.load(index + rows) * 256 + columns))
    """
    element_gather_per_row = """
        for row in range(8):
            lanes = row * 256 + tl.arange(0, 256)
            tl.store(out + lanes, tl.load(x + tl.load(index + lanes)))
    """
    sums, rows, elements = offline_compiler.compile_all_offline(
        [*map(create_source_from_body, (row_sums, row_gather, element_gather_per_row))], CHIP_910B
    )
    assert sums.ok and not sums.scalar_loops
    assert {path.kind for path in rows.slow_paths} == {"dma_loop"}
    assert elements.scalar_loops


def test_compile_results_are_cached_and_recomputed_after_truncation(compiled_sources):
    source = create_doubling_source(4096, "tl.load(x + i % 1000, i < n)")
    result = offline_compiler.compile_offline(source, CHIP_910B)
    assert offline_compiler.compile_offline(source, CHIP_910B) == result and len(compiled_sources) == 1
    for file in cache.get_cache_path("compile_results", "").parent.glob("*/*"):
        file.write_bytes(file.read_bytes()[:40])
    assert (
        offline_compiler.compile_offline(source, CHIP_910B).ub_bytes == result.ub_bytes and len(compiled_sources) == 2
    )


def test_smaller_tiles_are_tried_only_after_an_overflow(run_with_candidates, compiled_sources):
    code = run_with_candidates(
        lambda launch: [
            [launch(map(create_doubling_source, itertools.chain([OVERFLOWING_BLOCK], itertools.repeat(256))))]
        ]
    )
    assert compiled_sources == [create_doubling_source(OVERFLOWING_BLOCK), create_doubling_source(256)]
    assert "tl.arange(0, 256)" in code and str(OVERFLOWING_BLOCK) not in code


@pytest.mark.parametrize(
    "sources",
    [
        [create_doubling_source(OVERFLOWING_BLOCK)],
        [create_doubling_source(64, "undefined"), create_doubling_source(64)],
    ],
)
def test_rejected_kernel_error_suggests_the_fallback_list(run_with_candidates, sources):
    with pytest.raises(Exception, match=r"(?s)rejected kernel double_\w+.*NPU_INDUCTOR_FALLBACK_LIST=aten.mul"):
        run_with_candidates(lambda launch: [[launch(sources)]])


def test_identical_kernels_compile_once_and_an_empty_grid_launches_nothing(run_with_candidates, compiled_sources):
    with torch.npu.emulator.record() as record:
        code = run_with_candidates(lambda launch: [[launch([create_doubling_source(256)], n) for n in (1000, 0, 1000)]])
    assert len(compiled_sources) == code.count("@triton.jit") == 1
    assert len(record.launches) == 2


def test_autotuner_uses_the_first_candidate_that_does_not_overflow(run_with_candidates):
    with torch.npu.emulator.record() as record:
        run_with_candidates(
            lambda launch: [[launch([create_doubling_source(block)])] for block in (OVERFLOWING_BLOCK, 128, 64)]
        )
    assert [launch.programs for launch in record.launches] == [8]


@pytest.mark.parametrize("text", ["'''); boom('''", "a''''b'", "''", "\\", "\\'''\n", "\r\0\x0c\u2028 é 昇腾"])
def test_kernel_source_is_escaped(text):
    assert eval(print_string(text)) == text


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(parallel, "PROGRESS_DELAY_SECONDS", -1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    assert parallel.parallel_map(abs, [-1, -2, -3]) == [1, 2, 3]
    assert ("Compiling kernels: 2 of 3" in capsys.readouterr().err) == is_terminal


def test_compiles_for_hopper():
    from triton.backends.compiler import GPUTarget

    source = dataclasses.replace(
        create_doubling_source(1024), multiples_of_16=("x", "out", "n"), options={"num_warps": 4}
    )
    ptx = compiler.compile_for_target(GPUTarget("cuda", 90, 32), "double", source).asm["ptx"]
    assert "ld.global.v4" in ptx  # the alignment reached the compiler


def test_parsing_holds_the_lock(monkeypatch):
    from triton.backends.compiler import GPUTarget

    lock_states, parse = [], triton.JITFunction.parse
    monkeypatch.setattr(
        triton.JITFunction, "parse", lambda self: lock_states.append(compiler._parse_lock.locked()) or parse(self)
    )
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    compiler.compile_for_target(GPUTarget("cuda", 90, 32), "parsed", create_doubling_source(64))
    assert lock_states and all(lock_states)


def test_kernel_with_atomics_prints_nothing(capfd, compiled_sources):
    from triton.backends.ascend import compiler as ascend_compiler

    assert (
        offline_compiler.compile_offline(create_doubling_source(64, "tl.atomic_add(x + i, 1.0, i < n)"), CHIP_910B).ok
        and compiled_sources
    )
    assert capfd.readouterr().out == ""
    ascend_compiler._warn_auto_blockify_disabled("user_kernel", ["atomic operations"])
    assert "user_kernel" in capfd.readouterr().out


@pytest.mark.parametrize("name", ["compiler._run_vendor_npubin", "utils.get_cann_version"])
def test_missing_private_name_of_triton_ascend_is_reported(monkeypatch, name):
    monkeypatch.delattr(f"triton.backends.ascend.{name}")
    with pytest.raises(UnsupportedInstall, match=rf"triton-ascend 3\.6.*ascend\.{name} is missing.*pip install"):
        offline_compiler.compile_offline(create_doubling_source(64), CHIP_910B)


def test_missing_module_of_triton_ascend_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.backends.ascend.dtype_guard", None)
    with pytest.raises(UnsupportedInstall, match=r"ascend\.dtype_guard is missing"):
        toolchain.import_ascend_module("dtype_guard")


def test_subgraphs_share_the_modules_kernels():
    def function(x, flag):
        y = torch.cond(flag, lambda x: x.sin(), lambda x: x.cos(), (x,))
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin()), (torch.tensor(0), y))[1]

    x, compiled = torch.randn(40), torch.compile(function, fullgraph=True)
    for flag in (True, False):
        with torch.npu.emulator.record() as record:
            result = compiled(x.to("npu"), torch.tensor(flag))
        assert_close(result.cpu(), (x.sin() if flag else x.cos()).sin().sin().sin())
        assert len(record.launches) == 4


def test_two_devices_in_one_graph():
    x = torch.randn(40)
    first, second = torch.compile(lambda a, b: (a.sin(), b.sin()))(x.to("npu:0"), x.to("npu:1"))
    assert (first.device.index, second.device.index, torch.npu.current_device()) == (0, 1, 0)
    assert_close([first.cpu(), second.cpu()], [x.sin(), x.sin()])


def test_cpu_scalar_as_first_operand():
    def function(scalar, x):
        return scalar * x, scalar - x.sin(), torch.where(scalar > 0, x, scalar)

    scalar, x = torch.tensor(2.0), torch.randn(40)
    results = torch.compile(function)(scalar, x.to("npu"))
    assert {result.device.type for result in results} == {"npu"}
    assert_close([result.cpu() for result in results], function(scalar, x))


def test_pointwise_associative_scan():
    x = torch.randn(3, 40)
    compiled = torch.compile(lambda x: associative_scan(torch.add, x, 1), fullgraph=True)
    assert_close(compiled(x.to("npu")).cpu(), x.cumsum(1))
    if torch.__version__ < "2.14":  # later versions do not check the device
        with pytest.raises(ValueError, match="CUDA or XPU"):
            associative_scan(torch.add, x, 1)


def test_other_devices_keep_their_guards():
    from torch._inductor.codegen.common import get_device_op_overrides

    assert "torch.cuda" in get_device_op_overrides("cuda").device_guard(0)


def test_profiler_shows_kernel_names():
    compiled, x = torch.compile(lambda x: x.sin()), torch.randn(40).to("npu")
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with torch.npu.emulator.record() as record:
            compiled(x)
    (launch,) = record.launches
    assert "sin" in launch.name and launch.name in {event.name for event in profile.events()}


@torch.library.custom_op("runtime_test::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor, rows: int) -> torch.Tensor:
    """Like the vendor's operators, it returns other strides and another dtype than its meta function predicts."""
    return x[:rows].t().contiguous().t().half()


misdescribed.register_fake(lambda x, rows: torch.empty_like(x))


def test_library_result_in_another_layout():
    x, compiled = torch.arange(24.0).view(4, 6), torch.compile(lambda x, n: misdescribed(x, n) + 1, dynamic=False)
    assert_close(compiled(x.to("npu"), 4).cpu(), x + 1)
    with pytest.raises(RuntimeError, match=r"misdescribed.* returned shape \(2, 6\)"):
        compiled(x.to("npu"), 2)


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["n"])
@triton.jit
def increment(x, out, n, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + lanes, tl.load(x + lanes, lanes < n) + 1, lanes < n)


def test_users_triton_kernel():
    def function(x):
        out = torch.empty_like(x)
        increment[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.sin(), out, x.numel())
        return out * 2

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for x in (torch.randn(100), torch.randn(37)):
        assert_close(compiled(x.to("npu")).cpu(), (x.sin() + 1) * 2)


@pytest.mark.parametrize("left", [(4,), (3, 4), (2, 3, 4), (5, 1, 3, 4)])
@pytest.mark.parametrize("right", [(4,), (4, 6), (1, 4, 6), (2, 4, 6)])
@pytest.mark.parametrize("order", [1, -1], ids=["rows", "columns"])
def test_vendors_matmul_backward(left, right, order):
    a, b = (torch.randn(shape[::order]).permute(list(range(len(shape)))[::order]) for shape in (left, right))
    a, b = a.requires_grad_(), b.requires_grad_()
    grad = torch.randn_like(a @ b)
    grads = vendor.decompose_matmul_backward(grad.to("npu"), a.detach().to("npu"), b.detach().to("npu"), [True, True])
    assert_close([gradient.cpu() for gradient in grads], torch.autograd.grad(a @ b, (a, b), grad))


def test_chip_families():
    assert target.get_family_chip("Ascend910B4-1") == dataclasses.replace(CHIP_910B, name="Ascend910B4-1")
    assert target.get_family_chip("Ascend950DT_9581").ub_bytes == CHIP_950.ub_bytes
    with pytest.raises(VendorOnlyFeature, match="Ascend310P3.*Ascend910B"):
        target.get_family_chip("Ascend310P3")


@pytest.mark.parametrize(
    "variable, option, expected",
    [("", None, "default"), ("dvm", None, "dvm"), ("dvm", "default", "default"), ("default", "dvm", "dvm")],
)
def test_backward_uses_the_backend_of_its_forward(monkeypatch, variable, option, expected):
    backends = []
    monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", variable)
    options = {"post_grad_custom_post_pass": lambda graph: backends.append(target.get_backend())}
    x = torch.randn(40).to("npu").requires_grad_()
    y = torch.compile(torch.sin, options=options | ({"npu_backend": option} if option else {}))(x)
    monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", "dvm" if expected == "default" else "default")
    y.backward(torch.ones_like(y))
    assert backends == [expected, expected]
    assert_close(x.grad.cpu(), x.detach().cpu().cos())


@pytest.mark.parametrize(
    "options, message",
    [
        ({"npu_backend": "dmv"}, "'dmv'; the valid values are default, dvm"),
        ({"npu_backend": "mlir"}, "mlir.*TORCH_NPU_INDUCTOR=vendor"),
        ({"cpp_wrapper": True}, "cpp_wrapper.*TORCH_NPU_INDUCTOR=vendor"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, options=options)(torch.randn(4).to("npu"))


def test_graph_cache_is_keyed_by_chip_and_switches():
    counters, x = torch._dynamo.utils.counters, torch.randn(40).to("npu")

    def count_hits_and_launches():
        torch._dynamo.reset()
        counters.clear()
        calls = count_device_calls(lambda: torch.compile(torch.sin)(x))
        return counters["inductor"]["fxgraph_cache_hit"], calls.launches

    with torch._inductor.config.patch(fx_graph_cache=True, force_disable_caches=False):
        assert [count_hits_and_launches(), count_hits_and_launches()] == [(0, 1), (1, 1)]
        with target.override_target_chip(chips.H100):
            assert count_hits_and_launches() == (0, 1)
        with config.patch(fallback_list="aten.sin"):
            assert count_hits_and_launches() == (0, 0)


def test_convolutions_keep_their_layout():
    image, filters = torch.randn(1, 80, 4, 4), torch.randn(80, 80, 3, 3)
    function = torch.compile(lambda x, w: torch.conv2d(x.sin(), w))
    result, (code,) = run_and_get_code(function, image.to("npu"), filters.to("npu"))
    assert_close(result.cpu(), torch.conv2d(image.sin(), filters), atol=1e-4, rtol=1e-4)
    assert code.count("@triton.jit") == 1  # no kernel transposes the filters or the result
