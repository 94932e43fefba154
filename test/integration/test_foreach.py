"""The values of every foreach operator, and the order of an in-place operator's members."""

import pytest
import torch
from harness import DEVICE, check, fresh_compile

from torch_npu._inductor import config

UNARY_NAMES = (
    *("abs", "acos", "asin", "atan", "ceil", "cos", "cosh", "erf", "erfc", "exp", "expm1", "floor", "frac", "lgamma"),
    *("log", "log10", "log1p", "log2", "neg", "reciprocal", "round", "rsqrt", "sigmoid", "sign", "sin", "sinh"),
    *("sqrt", "tan", "tanh", "trunc"),
)
BINARY_NAMES = ("add", "sub", "mul", "div", "pow", "clamp_min", "clamp_max", "maximum", "minimum")
SPECIAL_VALUES = [0.0, -0.0, 0.5, -2.5, 1.0, float("inf"), -float("inf"), float("nan")]
SCALARS = [2, -0.75]


def create_list(dtypes):
    tensors = [torch.cat([torch.randn(16), torch.tensor(SPECIAL_VALUES)])[torch.randperm(24)] for _ in dtypes]
    return [x.to(y) if y.is_floating_point else torch.randint(1, 5, x.shape, dtype=y) for x, y in zip(tensors, dtypes)]


def list_calls(family, others, thirds, scalar_tensor):
    """Return the name, the arguments after the first, and the keyword arguments of each overload in `family`."""
    if family == "unary":
        return [(name, (), {}) for name in UNARY_NAMES]
    if family == "binary":
        calls = [(name, (operand,), {}) for name in BINARY_NAMES for operand in (others, 1.5, SCALARS)]
        calls += [(name, (scalar_tensor,), {}) for name in ("mul", "div")]
        return [*calls, ("add", (scalar_tensor,), {"alpha": 3}), ("sub", (others,), {"alpha": 3})]
    calls = [(name, (others, thirds, value), {}) for name in ("addcmul", "addcdiv") for value in (-0.5, SCALARS)]
    return calls + [("lerp", (others, weight), {}) for weight in (0.25, 0.75, [0.25, 0.75], thirds)]


@pytest.mark.parametrize("family", ["unary", "binary", "ternary"])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.float16, torch.int32)], ids=str)
def test_operator_values(family, dtypes):
    def apply_operators(tensors, *operands):
        calls = list_calls(family, *operands)
        calls = [call for call in calls if call[0] != "frac" or torch.int32 not in dtypes]
        return [getattr(torch, f"_foreach_{name}")(tensors, *args, **kwargs) for name, args, kwargs in calls]

    if family == "ternary" and torch.int32 in dtypes:  # `lerp` and `addcdiv` reject integers
        dtypes = (torch.float16, torch.float16)
    fallbacks = ["lgamma", "erfc", *["pow.Tensor_Tensor"] * (torch.int32 in dtypes)]
    with config.patch(emulator_compiles=False):
        check(apply_operators, *(create_list(dtypes) for _ in range(3)), torch.tensor(1.5), eager=fallbacks)


def update_dependent_members(a, b, c, d, scale):
    torch._foreach_add_([a, b, c], [d, a, b], alpha=0.5)
    torch._foreach_mul_([a, b, a], [2.0, 3.0, -0.5])
    torch._foreach_div_([c, scale, d], scale)
    torch._foreach_addcmul_([c[:30], d[:30]], [a[:30], b[:30]], [b[5:35], c[10:]], [0.5, 0.25])
    torch._foreach_sin_([a[::2], a[10:]])
    torch._foreach_copy_([b[:20], d[20:]], [c[:20], b[10:30]])
    torch._foreach_zero_([c[:3], c[2:5]])


def interpolate_dependent_members(a, b, c, d, weight):
    torch._foreach_lerp_([a, b], [c, a], 0.75)
    torch._foreach_lerp_([c, d, c], [a, c, b], weight)
    torch._foreach_lerp_([a, b], [c, d], [weight.expand(40), a.t()])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("update", [update_dependent_members, interpolate_dependent_members])
def test_dependent_members(update, dynamic):
    check(update, *(torch.randn(40) for _ in range(4)), torch.tensor(0.375), dynamic=dynamic, tolerance_factor=4)


def test_overlapping_inputs():
    def update(a, b, c):
        torch._foreach_add_([a, b, c], [c, c, a])

    expected = torch.randn(90)
    actual = expected.to(DEVICE, copy=True)
    update(expected[:30], expected[20:50], expected[60:])
    with fresh_compile() as calls:
        torch.compile(update, fullgraph=True)(actual[:30], actual[20:50], actual[60:])
    assert {call.kind for call in calls} == {"triton"}
    torch.testing.assert_close(actual.cpu(), expected)


def test_gradients_of_dependent_members():
    def update(x, y):
        a, b = x * 2, y * 3
        torch._foreach_add_([a, b, a], [y, a, b], alpha=0.5)
        return a, b

    check(update, *(torch.randn(40, requires_grad=True) for _ in range(2)))


def test_inplace_scalar_arguments():
    def update(starts, ends, minuends):
        torch._foreach_lerp_(starts, ends, 0.75)
        torch._foreach_sub_(minuends, ends, alpha=3)

    check(update, *(create_list([torch.float32] * 2) for _ in range(3)))
