"""Edge-case steps for random programs: half types, non-finite values, empty tensors, Python scalars, foreach.

Every floating-point step is one correctly rounded operation, so its result does not depend on the implementation.
"""

import math

import torch
from programs import (
    MAX_ELEMENT_COUNT,
    apply_mutation,
    apply_pointwise,
    apply_reduction,
    apply_scan,
    apply_view,
    choose_axis,
    choose_broadcastable,
    choose_same_shape,
)

SPECIAL_VALUES = (math.inf, -math.inf, math.nan, -0.0, 0.0, 60000.0, -60000.0, 1e-6, 0.1)


def create_special_values(shape, dtype):
    specials = torch.tensor(SPECIAL_VALUES)[torch.randint(len(SPECIAL_VALUES), shape)]
    return torch.where(torch.rand(shape) < 0.08, specials, torch.randn(shape) * 20).to(dtype)


def is_small(result):
    return 0 < result.numel() <= MAX_ELEMENT_COUNT and result.dim() <= 5


def apply_arithmetic(rng, a, x, values):
    b = choose_broadcastable(rng, x, values)
    return rng.choice([f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"{a} * {rng.choice([1.1, -0.3, 1.7])}", f"{a} + 0.5"])


def apply_overflow(rng, a, x, values):
    return rng.choice(
        [f"{a} * 1000", f"{a} / {choose_broadcastable(rng, x, values)}.abs()", f"{a} * 0", f"{a} - {a}", f"{a} / 4096"]
    )


def apply_discontinuous_op(rng, a, x, values):
    b, d = choose_broadcastable(rng, x, values), choose_axis(rng, x)
    return rng.choice(
        [
            f"torch.where({a} {rng.choice(['>', '<=', '==', '!='])} {b}, {a}, -{b})",
            f"{a}.nan_to_num()",
            f"({a}.{rng.choice(['isinf', 'isnan', 'isfinite'])}() * 3).to({a}.dtype) + {b}",
            f"{a}.nan_to_num().clamp(-1000, 1000).long().to({a}.dtype)",
            f"{a}.{rng.choice(['floor', 'ceil', 'round', 'trunc', 'sign'])}()",
            f"{a}.masked_fill({b} > 0.1, 0.1)",
            f"({a} == torch.full_like({a}, 0.1)).to({a}.dtype)",
            f"{a}.{rng.choice(['argmax', 'argmin'])}({d}, True).to({a}.dtype)",
            f"({a}.float() * 1.5).to({a}.dtype)",
            f"torch.cat([{a}, {a} * 1.3], {d})",
        ]
    )


def apply_maximum(rng, a, x, values):
    b, d = choose_broadcastable(rng, x, values), choose_axis(rng, x)
    return rng.choice(
        [
            f"{a}.amax({d}, True)",
            f"{a} - {a}.amin({d}, True) * 0.5",
            f"{a} * {a}.abs().amax({d}, True)",
            f"{a} + {a}.max()",
            f"{a}.max({d}, True).values",
            f"torch.linalg.vector_norm({a}, torch.inf, {d}, True)",
            f"torch.maximum({a}, {b})",
            f"{a}.clamp(-0.75, 1.5)",
            f"{a}.relu()",
        ]
    )


def apply_to_empty(rng, a, x, values):
    d = choose_axis(rng, x)
    return rng.choice(
        [
            f"{a}[{':, ' * d}:0]",
            f"{a}.sum({d}, True) + 1",
            f"({a} > 0).{rng.choice(['any', 'all'])}({d}).float()",
            f"{a}.sign().prod({d})",
            f"{a}.cumsum({d})",
            f"torch.cat([{a}, {a}[{':, ' * d}:0], {a} + 1], {d})",
            f"torch.nn.functional.pad({a}, [1, 2], value=2.0)",
            f"{a}.mT @ {a}.sign()",
            f"{a} * 2 + {choose_broadcastable(rng, x, values)}",
            f"{a}.transpose(0, {d}).flip(0)",
        ]
    )


def reduce_selection(rng, a, x, values):
    """Return a step with an intermediate data-dependent size, which is 0 for the largest threshold."""
    threshold = rng.choice([-1, 3, 10**7])
    selected = rng.choice([f"{a}[{a} > {threshold}]", f"{a}[{a}.flatten(1).sum(1) > {threshold}]"])
    reduction = rng.choice(
        [
            "y.sum()",
            "(y > 0).all().float()",
            "(y < 0).any().float()",
            "y.sign().prod()",
            "y.flatten().cumsum(0).sign().sum()",
            "(y * 0 + 1).mean().nan_to_num(7)",
            "y.sum(0).sum() + y.shape[0]",
            f"torch.cat([y.flatten() * 2, {a}.flatten() + 1]).amax()",
            "torch.cat([y.flatten() + 1, y.flatten().abs()]).sum()",
            "y.flatten().softmax(0).sum().round()",
        ]
    )
    return f"{a} + (lambda y: {reduction})({selected})"


def apply_scalar(rng, a, x, values):
    """`scale` is a Python float and `count` a Python int."""
    b = choose_broadcastable(rng, x, values)
    return rng.choice(
        [
            f"{a} * scale",
            f"{a} + count",
            f"{a}.clamp(max=scale)",
            f"{a}.clamp(-scale, scale) * {b}.sign()",
            f"torch.add({a}, {b}, alpha=scale)",
            f"torch.where({a} > scale, {a}, scale * 2)",
            f"{a}.masked_fill({b} > 0, scale)",
            f"torch.full_like({a}, scale + count) - {a}",
            f"torch.nn.functional.leaky_relu({a}, scale)",
            f"torch.nn.functional.hardtanh({a}, -scale, scale)",
            f"torch.nn.functional.pad({a}, [1, 0], value=scale)",
            f"{a} + 1 if scale > 1 else {a} - 1",
            f"{a} * int(scale * 2)",
            f"{a}.roll(count, 0)",
            f"{a}.int().remainder(count).float() + {a}",
        ]
    )


def apply_foreach(rng, a, x, values):
    """A float64 tensor in a list makes the operator run eagerly on Ascend."""
    b = choose_same_shape(rng, x, values)
    second = rng.choice([f"{b} + 1", f"{b}.double()", f"{b}.flatten()[::2] * 2"])
    call = rng.choice(
        ["add{}(xs, 2)", "mul{}(xs, [2, -1])", "neg{}(xs)", "clamp_max{}(xs, 3)", "sub{}(xs, ys, alpha=2)"]
    )
    call = rng.choice([call, "addcmul{}(xs, ys, ys)", "maximum{}(xs, ys)"])
    result = rng.choice([f"torch._foreach_{call.format('')}", f"(torch._foreach_{call.format('_')}, xs)[1]"])
    with_signs = f"(lambda xs: (lambda ys: {result})([x.sign() for x in xs]))"
    return f"{with_signs}([{a}, {second}])[{rng.randrange(2)}].float()"


HALF_STEPS = [apply_arithmetic, apply_discontinuous_op] * 3 + [apply_overflow, apply_maximum, apply_view, apply_view]
MAXIMUM_STEPS = [apply_arithmetic, apply_maximum] * 3 + [apply_view]
EMPTY_STEPS = [apply_to_empty] * 3 + [reduce_selection]
SCALAR_STEPS = [apply_scalar] * 4 + [apply_view, apply_reduction]
FOREACH_STEPS = [apply_foreach] * 4 + [apply_view, apply_pointwise, apply_mutation, apply_reduction, apply_scan]
