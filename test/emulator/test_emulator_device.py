"""The emulated device, in eager mode."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.skipif(not hasattr(getattr(torch, "npu", None), "emulator"), reason="tests the emulator")


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
@pytest.mark.parametrize(
    "create_module, shape",
    [
        (lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2)), (2, 2, 8, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (5, 2, 8)),
        (lambda: nn.LSTM(4, 6, num_layers=2, bidirectional=True), (5, 2, 4)),
        (lambda: nn.GRU(4, 6), (5, 2, 4)),
        (lambda: nn.GRU(4, 6, bias=False), (5, 2, 4)),
    ],
)
def test_modules_match_cpu(create_module, shape, device):
    torch.manual_seed(0)
    module, x = create_module(), torch.randn(shape)

    def run_step(module, x):
        y = module(x)
        y = y[0] if isinstance(y, tuple) else y
        return [y, *torch.autograd.grad(y.sin().sum(), list(module.parameters()))]

    actual = run_step(copy.deepcopy(module).to(device), x.to(device))
    assert {str(tensor.device) for tensor in actual} == {device}
    assert_close(actual, run_step(module, x), check_device=False, atol=1e-4, rtol=1e-4)


def test_module_to_preserves_tied_parameters():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    weight = model[1].weight = model[0].weight
    for device in ("npu:0", "npu:1", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert str(weight.device) == device


@pytest.mark.parametrize("other", ["cpu", "npu:1"])
def test_mixing_devices_is_an_error(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="npu:0") + torch.ones(2, device=other)


def test_current_device():
    x = torch.ones(1)
    with torch.npu.device(1):
        assert torch.ones(1, device="npu").device.index == torch.accelerator.current_device_index() == 1
        assert x.npu().device.index == 1
    assert torch.empty(1, device="npu").device.index == x.npu().device.index == 0
    with pytest.raises(RuntimeError, match="has 2 devices"):
        torch.npu.set_device(2)


def test_views_alias_resized_tensor():
    x = torch.arange(4.0, device="npu")
    view = x[1:3]
    x.resize_(100_000)[:4].mul_(2)
    assert view.tolist() == [2, 4]


def test_storages():
    storage = torch.UntypedStorage(8, device="npu:1")
    assert (str(storage.device), storage.nbytes(), storage.new().device) == ("npu:1", 8, storage.device)
    x = torch.empty(0, device="npu:1").set_(storage).fill_(3)
    assert x.tolist() == [3, 3]
    if torch.__version__ < "2.13":
        with pytest.raises(NotImplementedError, match="needs torch 2.13"):
            storage.resize_(16)
    else:
        assert storage.resize_(4096).nbytes() == 4096
        assert x.tolist() == [3, 3]


def test_save_and_deepcopy_preserve_aliasing():
    x = torch.arange(4.0, device="npu:1")
    file = io.BytesIO()
    torch.save([x, x[2:]], file)
    file.seek(0)
    for base, view in (torch.load(file), copy.deepcopy([x, x[2:]])):
        base.add_(1)
        assert (view.device, view.tolist()) == (x.device, [3, 4])
    assert x.tolist() == [0, 1, 2, 3]


def test_rng_state_is_separate_from_cpu():
    torch.manual_seed(1)
    cpu_state = torch.get_rng_state()
    first, second = torch.rand(2, device="npu"), torch.rand(2, device="npu")
    assert torch.equal(torch.get_rng_state(), cpu_state) and not torch.equal(first, second)
    torch.npu.manual_seed(1)
    assert torch.equal(torch.rand(2, device="npu"), first)
    generator = torch.Generator(device="npu").manual_seed(1)
    assert generator.device.type == "npu" and isinstance(torch.default_generator, torch.Generator)
    assert torch.equal(torch.rand(2, device="npu", generator=generator), first)


def test_autocast_matches_cuda():
    x = torch.ones(2, 2, device="npu")
    with torch.autocast("npu", dtype=torch.bfloat16):
        low_precision = torch.einsum("ij,jk", x, x)
        assert [y.dtype for y in (low_precision, low_precision.relu(), low_precision.sum(dtype=torch.bfloat16))] == [
            torch.bfloat16
        ] * 3
        fp32_results = (
            low_precision.softmax(0),
            low_precision.sum(),
            low_precision.pow(2),
            low_precision.norm(),
            torch.dot(low_precision[0], x[0]),
        )
        assert [y.dtype for y in fp32_results] == [torch.float32] * 5
        assert (x.cpu() @ x.cpu()).dtype == torch.float32


def test_error_in_backward_hook_propagates():
    x = torch.ones(2, device="npu", requires_grad=True)
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (x * x).sum().backward()


def test_custom_operator_with_a_cpu_kernel():
    @torch.library.custom_op("emulator_test::triple", mutates_args=(), device_types="cpu")
    def triple(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 3)

    assert_close(triple(torch.ones(2, device="npu")), torch.full((2,), 3.0, device="npu"))


def test_memory_statistics():
    before = torch.npu.memory_allocated(1)
    torch.npu.reset_peak_memory_stats(1)
    x = torch.empty(1000, device="npu:1")
    assert torch.npu.memory_allocated(1) == torch.accelerator.memory_allocated(1) == before + 4000
    del x
    assert (torch.npu.memory_allocated(1), torch.npu.max_memory_allocated(1)) == (before, before + 4000)


def test_streams_events_and_pinned_memory():
    side_stream, start = torch.npu.Stream(), torch.npu.Event(enable_timing=True)
    (batch,) = torch.utils.data.DataLoader([1, 2], batch_size=2, pin_memory=True)
    start.record()
    with torch.npu.stream(side_stream):
        assert torch.npu.current_stream() == side_stream != torch.npu.default_stream()
        x = batch.to("npu", non_blocking=True)
        x.record_stream(side_stream)
    assert torch.npu.current_stream() == torch.npu.default_stream()
    assert start.elapsed_time(side_stream.record_event(torch.npu.Event(enable_timing=True))) > 0
    assert batch.is_pinned() and x.tolist() == [1, 2]


def test_record_excludes_views_and_allocations():
    x = torch.ones(2, 2, device="npu")
    with torch.npu.emulator.record() as record:
        torch.empty_like(x).view(4)[1:].unsqueeze(0)
        torch.mm(x, x).t().contiguous()
    assert record.library_calls == ["aten.mm.default", "aten.copy_.default"]


def test_launch_on_host():
    def scale(x, factor):
        x.numpy()[:] *= factor
        return x.nbytes, x.nbytes

    x = torch.arange(4.0, device="npu")
    with torch.npu.emulator.record() as record:
        torch.npu.emulator.launch_on_host("scale", scale, [x[1::2], 3])
    assert [(launch.name, launch.loaded_bytes) for launch in record.launches] == [("scale", 8)]
    assert not record.library_calls and x.tolist() == [0, 3, 2, 9]


def test_poison(monkeypatch):
    monkeypatch.setattr(torch.npu.emulator, "poison", True)
    assert torch.empty_strided((3,), (2,), dtype=torch.bfloat16, device="npu").isnan().all()
    assert (torch.empty(3, dtype=torch.int32, device="npu") > 2**30).all()
    assert torch.zeros(2, device="npu").tolist() == [0, 0]


def test_dynamo_does_not_trace_the_emulator():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def eager(x):
        return torch.add(x, 1)

    torch._dynamo.eval_frame.skip_code(eager.__code__)
    assert torch.compile(eager, backend=backend)(torch.ones(2, device="npu")).tolist() == [2, 2]
    assert not graphs
