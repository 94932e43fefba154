"""Private formats, the vendor's operators, and supported and unsupported vendor features."""

import time

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._inductor.utils import run_and_get_code

import torch_npu
from torch_npu._inductor.runtime import autotune, launcher

ND, NZ = torch_npu.Format.ND, torch_npu.Format.FRACTAL_NZ
BASE_FORMATS = {ND, torch_npu.Format.NCHW}


def create_half(*shape, **options):
    return torch.empty(shape, dtype=torch.float16, device="npu", **options)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def launches(monkeypatch):
    """Record the stream and the tensor formats of each launch of the kernels that the test loads."""
    records, original_create_launcher = [], launcher.create_launcher

    def create_recording_launcher(kernel):
        def launch(*args):
            formats = {torch_npu.get_npu_format(arg) for arg in args if torch.is_tensor(arg)}
            records.append((torch.npu.current_stream(), formats))
            original_launch(*args)

        original_launch = original_create_launcher(kernel)
        return launch

    torch._inductor.codecache.PyCodeCache.cache_clear()
    monkeypatch.setattr(launcher, "create_launcher", create_recording_launcher)
    return records


@pytest.fixture
def private_formats(launches):
    """Let the library use private formats, and assert that kernels ran and received only base formats."""
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False
    assert launches
    assert all(formats <= BASE_FORMATS for _, formats in launches), launches


def create_nz(*shape):
    tensor = torch_npu.npu_format_cast(create_half(*shape), NZ)
    assert torch_npu.get_npu_format(tensor) == NZ
    return tensor


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[16:]], ids=["whole", "transposed", "slice"])
def test_private_input(private_formats, view):
    compiled = torch.compile(lambda x: x.sin() + 1)
    compiled(view(create_half(64, 64)))
    compiled(view(create_nz(64, 64)))  # Dynamo does not guard on the format, so this runs the same code


def test_private_input_that_is_updated_is_written_back(private_formats, warm_calls):
    weight = create_nz(64, 64)
    read, updated = warm_calls(lambda x: x * 2, weight), warm_calls(lambda x: x.mul_(2), weight)
    assert len(updated.library) > len(read.library) > 0
    assert torch_npu.get_npu_format(weight) == NZ


def test_private_constant(private_formats):
    class Frozen(torch.nn.Module):
        def forward(self, x):
            return x + self.weight

    model = Frozen()
    model.weight = torch.nn.Parameter(create_nz(64, 64), requires_grad=False)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        _, (code,) = run_and_get_code(torch.compile(model), create_half(64, 64))
    assert "global _frozen_param" in code


def test_private_library_result(private_formats):
    image, filters = create_half(2, 16, 8, 8), create_half(16, 16, 3, 3)
    assert torch_npu.get_npu_format(F.conv2d(image, filters, padding=1)) not in BASE_FORMATS

    # The first result goes only to the library, and has the size of the kernel's output.
    torch.compile(lambda x, w: F.conv2d(F.conv2d(x, w, padding=1), w, padding=1).sin())(image, filters)


def test_weight_that_only_the_library_reads_keeps_its_format(private_formats, warm_calls):
    with torch_npu._inductor.config.patch(fallback_list="aten.mm"):
        calls = warm_calls(lambda x, w: (x @ w).sin(), create_half(64, 64), create_nz(64, 64))
    assert (calls.launches, len(calls.library)) == (1, 1)


@pytest.mark.parametrize("cast", [torch_npu.npu_dtype_cast, torch.ops.npu._npu_dtype_cast])
def test_vendor_cast_fuses(warm_calls, cast):
    calls = warm_calls(lambda x: cast(x.sin(), torch.float32) + 1, create_half(64, 64))
    assert (calls.launches, calls.library) == (1, [])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.t().long().sort().values + 1,
        lambda x: x.t().index_put([torch.arange(64, device="npu")], x, accumulate=True) + 1,
        lambda x: torch_npu.npu_rms_norm(x.t(), x[0])[0] + 1,
        lambda x: torch_npu.npu_swiglu(x.t()) + 1,
    ],
    ids=["sort", "index_put", "rms_norm", "swiglu"],
)
def test_library_results_in_other_layouts(function, launches):
    x = create_half(64, 64)
    assert torch.compile(function, fullgraph=True)(x).shape == function(x).shape
    assert launches


def test_library_dropout_with_its_packed_mask(launches):
    x = create_half(64, 64, requires_grad=True)
    compiled = torch.compile(lambda x: F.dropout(x).sin(), options={"fallback_random": True})
    _, (forward, _) = run_and_get_code(lambda: compiled(x).sum().backward())
    assert "formats.native_dropout" in forward
    assert x.grad.shape == x.shape and launches


def test_attention_and_matmul_train(launches):
    q = create_half(2, 4, 64, 64, requires_grad=True)
    compiled = torch.compile(lambda q: (F.scaled_dot_product_attention(q, q, q, is_causal=True) @ q).sin())
    _, (forward, backward) = run_and_get_code(lambda: compiled(q).sum().backward())
    assert "npu_fusion_attention" in forward and "npu_fusion_attention_grad" in backward
    assert "aten.matmul_backward.default(" not in backward
    assert q.grad.shape == q.shape and launches


def test_weight_gradient_has_the_weights_strides():
    x, weight = create_half(2, 8, 64), create_half(32, 64, requires_grad=True)
    output = torch.compile(F.linear)(x, weight)
    assert torch.autograd.grad(output, weight, torch.empty_like(output))[0].stride() == weight.stride()


def test_opaque_result_is_saved_for_backward():
    image = create_half(2, 16, 8, 8, requires_grad=True)
    assert F.max_pool2d(image, 2, return_indices=True)[1].shape != (2, 16, 4, 4)  # a packed mask, not indices
    with torch_npu._inductor.config.patch(fallback_list="allfallback"):
        torch.compile(F.max_pool2d)(image, 2).sum().backward()
    assert image.grad.shape == image.shape


def test_launch_uses_the_current_stream(launches):
    compiled, x, stream = torch.compile(lambda x: x.cos() + 2), create_half(64), torch.npu.Stream()
    compiled(x)
    with torch.npu.stream(stream):
        compiled(x)
    assert [launch_stream for launch_stream, _ in launches] == [torch.npu.default_stream(), stream]


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Inductor 2.11 runs a graph on one stream")
def test_graph_that_switches_streams(launches):
    stream = torch.npu.Stream()

    def function(x):
        with torch.npu.stream(stream):
            y = x.sin()
        torch.npu.current_stream().wait_stream(stream)
        return y + x.cos()

    torch.compile(function, fullgraph=True)(create_half(64))
    assert {launch_stream for launch_stream, _ in launches} == {stream, torch.npu.default_stream()}


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_captured_step_launches_nothing_itself(warm_calls, launches, mode):
    calls = warm_calls(lambda x, w: F.gelu(x @ w).softmax(-1), create_half(256, 256), create_half(256, 256), mode=mode)
    assert launches and calls.launches == 0


def test_autotuner_times_once_and_caches_the_best_index(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        autotune, "measure_device_times_ms", lambda functions, _: [(f(), t)[1] for f, t in zip(functions, times)]
    )
    times, call_order, x = [1.0, 0.5, 0.5], [], torch.ones(8).npu()
    candidates = [lambda x, i=i: call_order.append(i) for i in range(3)]
    autotuner = autotune.Autotuner("key", x.device, candidates, mutated_positions=[0])
    autotuner.run(x)
    autotuner.run(x)
    autotune.Autotuner("key", x.device, candidates, mutated_positions=[0]).run(x)
    assert call_order == [0, 1, 2, 1, 1, 1]


def test_parallel_compilation_runs_one_mlir_pipeline_at_a_time(monkeypatch, capfd):
    from triton.backends.ascend import compiler

    intervals, original_fn = [], compiler._get_auto_blockify_blacklist_reasons

    def record_interval(text):  # called once per kernel, from the stage that lowers to linalg
        start = time.monotonic()
        time.sleep(0.5)
        intervals.append((start, time.monotonic()))
        return original_fn(text)

    def function(x, y, index):
        return x.sin() * 1.25, torch.zeros_like(y).index_add(0, index, y * 1.25)

    monkeypatch.setattr(compiler, "_get_auto_blockify_blacklist_reasons", record_interval)
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    inputs = create_half(77), torch.empty(48, 256, device="npu"), torch.empty(48, dtype=torch.int64, device="npu")
    with torch._inductor.config.patch(compile_threads=4, force_disable_caches=True):
        _, (code,) = run_and_get_code(torch.compile(function), *inputs)
    assert len(intervals) > 1 and all(end <= start for (_, end), (start, _) in zip(intervals, intervals[1:]))
    assert "atomic_add" in code and capfd.readouterr().out == ""


@pytest.mark.parametrize("variable, option", [("", "dvm"), ("dvm", None), ("dvm", "default"), ("", None)])
def test_backend_selection_passes_through_the_vendors_wrapper(variable, option):
    x = create_half(64, 64, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_NPU_BACKEND", variable or "default")
        compiled = torch.compile(lambda x: x.exp() * x, options={"npu_backend": option} if option else None)
        _, modules = run_and_get_code(lambda: compiled(x).sum().backward())
    assert ["@dvm_kernel" in code for code in modules] == [(option or variable) == "dvm"] * 2


def test_benchmarker():
    from torch._inductor.runtime.benchmarking import benchmarker

    assert benchmarker.benchmark(torch.sin, (create_half(8),)) == 1.0  # the stand-in's events always report 1 ms


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"])
@triton.jit
def increment(x, out, n, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + lanes, tl.load(x + lanes, lanes < n) + 1, lanes < n)


def test_users_triton_kernel(warm_calls):
    def function(x):
        out = torch.empty_like(x)
        increment[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.sin(), out, x.numel())
        return out

    assert warm_calls(function, create_half(1000), dynamic=True).launches == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options, feature",
    [
        ({"cpp_wrapper": True}, "cpp_wrapper"),
        ({"npu_backend": "mlir"}, "mlir"),
        ({"npu_backend": "ascendc"}, "ascendc"),
        ({"npu_backend": "triton_experimental"}, "triton_experimental"),
    ],
)
def test_missing_feature_error_suggests_the_vendor_backend(options, feature):
    with pytest.raises(Exception, match=f"{feature}.*TORCH_NPU_INDUCTOR=vendor"):
        torch.compile(lambda x: x + 1, options=options)(create_half(8))


def test_aot_inductor_error_suggests_the_vendor_backend(tmp_path):
    exported = torch.export.export(torch.nn.ReLU(), (create_half(8),))
    with pytest.raises(Exception, match="AOTInductor.*TORCH_NPU_INDUCTOR=vendor"):
        torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "model.pt2"))


def test_static_kernel_error_suggests_the_vendor_backend(warm_calls, monkeypatch):
    monkeypatch.setattr(torch_npu.npu.aclnn, "_use_static_aclnn_kernel", True)
    with pytest.raises(RuntimeError, match="static kernels.*TORCH_NPU_INDUCTOR=vendor"):
        warm_calls(lambda x: x + 1, create_half(8), mode="reduce-overhead")
