"""Switches are read from the environment when a graph is compiled."""

from unittest import mock

import pytest
import torch
from torch._inductor.utils import fresh_cache, run_and_get_code

from torch_npu._inductor import config, dvm, target

pytestmark = pytest.mark.skipif(not target.is_emulated(), reason="counts launches on the emulator")
FUSION_VARIABLE = "INDUCTOR_DVM_ENABLE_MATMUL_FUSION"


@pytest.fixture(autouse=True)
def reset_compiler():
    torch._dynamo.reset()
    with fresh_cache():
        yield


def count_launches(function, *args):
    with torch.npu.emulator.record() as record:
        function(*args)
    return len(record.launches)


@pytest.mark.parametrize(
    "name, variable, text, expected",
    [
        ("fallback_list", "NPU_INDUCTOR_FALLBACK_LIST", "aten.sin", "aten.sin"),
        ("check_accuracy", "INDUCTOR_ASCEND_CHECK_ACCURACY", "1", True),
        ("dvm_matmul_fusion", FUSION_VARIABLE, "1", True),
        ("compile_cuda", "TORCH_NPU_INDUCTOR_CUDA", "1", True),
        ("emulator_compiles", "TORCH_NPU_EMULATE_COMPILE", "0", False),
    ],
)
def test_variable_is_read_after_import(name, variable, text, expected):
    with mock.patch.dict("os.environ", {variable: ""}):
        assert getattr(config, name) != expected
    with mock.patch.dict("os.environ", {variable: text}):
        assert getattr(config, name) == config.save_config_portable()[name] == expected


@pytest.mark.parametrize(
    "create_override",
    [
        lambda: config.patch(dvm_matmul_fusion=False),
        lambda: mock.patch.object(config, "dvm_matmul_fusion", False),
        lambda: mock.patch.object(dvm.config, "enable_matmul_fusion", False),
    ],
    ids=["config.patch", "mock.patch", "alias"],
)
def test_patch_overrides_the_variable_temporarily(create_override):
    with mock.patch.dict("os.environ", {FUSION_VARIABLE: "1"}):
        with create_override():
            assert config.dvm_matmul_fusion is False
        assert config.dvm_matmul_fusion is True
    assert config.dvm_matmul_fusion is False


def test_assignment_overrides_the_variable_until_none_is_assigned():
    config.dvm_matmul_fusion = False
    with mock.patch.dict("os.environ", {FUSION_VARIABLE: "1"}):
        overridden = config.dvm_matmul_fusion
        config.dvm_matmul_fusion = None
        assert (overridden, config.dvm_matmul_fusion) == (False, True)


def test_invalid_value_raises_at_compilation():
    with mock.patch.dict("os.environ", {FUSION_VARIABLE: "yes"}):
        with pytest.raises(Exception, match=f"{FUSION_VARIABLE}='yes' is not valid"):
            torch.compile(torch.sin)(torch.ones(4, device="npu"))


def test_recompiling_a_function_follows_the_variable():
    def matmul_sigmoid(x):
        return (x @ x).sigmoid()

    def is_fused():
        _, (code,) = run_and_get_code(torch.compile(matmul_sigmoid, options={"npu_backend": "dvm"}), x)
        return "k.matmul" in code

    x = torch.randn(64, 64).half().to("npu")
    assert not is_fused()
    with mock.patch.dict("os.environ", {FUSION_VARIABLE: "1"}):
        assert is_fused()  # the graph cache is warm, so the switch is in its key


def test_each_compiled_function_keeps_the_switches_of_its_first_call():
    def compute_sine(x):
        return x.sin()

    x, first, counters = torch.ones(40, device="npu"), torch.compile(compute_sine), torch._dynamo.utils.counters
    counters.clear()
    assert count_launches(first, x) == 1
    with mock.patch.dict("os.environ", NPU_INDUCTOR_FALLBACK_LIST="aten.sin"):
        assert count_launches(torch.compile(compute_sine), x) == 0
        assert count_launches(first, x) == 1
    assert count_launches(torch.compile(compute_sine), x) == 1
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.parametrize("at_forward, at_backward, expected", [("", "allfallback", 1), ("allfallback", "", 0)])
def test_backward_uses_the_variable_that_its_forward_read(at_forward, at_backward, expected):
    x = torch.randn(40).to("npu").requires_grad_()
    with mock.patch.dict("os.environ", NPU_INDUCTOR_FALLBACK_LIST=at_forward):
        y = torch.compile(torch.sin)(x)
    with mock.patch.dict("os.environ", NPU_INDUCTOR_FALLBACK_LIST=at_backward):
        assert count_launches(y.backward, torch.ones_like(y)) == expected
    torch.testing.assert_close(x.grad.cpu(), x.detach().cpu().cos())
