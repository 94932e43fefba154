"""A seeded generator of small programs that mix views, in-place updates, gathers, reductions, scans and matmuls.

Values are small integers stored as fp32, and every step preserves that. The results are then exact in any
order of summation, and a comparison needs no tolerance.
"""

import random

import torch

LENGTHS = (1, 2, 3, 4, 6, 8, 12, 17, 24, 40)
MAX_ELEMENT_COUNT = 20_000


def choose_axis(rng, x):
    return rng.randrange(x.dim())


def choose_broadcastable(rng, x, values):
    """Return the name of a value that broadcasts to `x`."""

    def is_broadcastable(y):
        return y.dim() <= x.dim() and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1]))

    return rng.choice([name for name, y in values.items() if is_broadcastable(y)])


def apply_view(rng, a, x, values):
    d, e = choose_axis(rng, x), choose_axis(rng, x)
    start = rng.randrange(x.shape[d])
    factor = rng.choice([n for n in range(1, x.shape[d] + 1) if x.shape[d] % n == 0])
    return rng.choice(
        [
            f"{a}.transpose({d}, {e})",
            f"{a}.permute({rng.sample(range(x.dim()), x.dim())})",
            f"{a}[{':, ' * d}{start // 2}::{rng.choice([1, 1, 2, 3])}]",
            f"{a}.select({d}, {start // 2})",
            f"{a}.unsqueeze({d})",
            f"{a}.unflatten({d}, (-1, {factor}))",
            f"{a}.flatten({min(d, e)}, {max(d, e)})",
            f"{a}.diagonal(0, {d}, {e})",
        ]
    )


def apply_pointwise(rng, a, x, values):
    b, d = choose_broadcastable(rng, x, values), choose_axis(rng, x)
    return rng.choice(
        [
            f"{a} + {b}",
            f"{a} * {b}.clamp(-2, 2) - 1",
            f"torch.where({a} > {b}, {a}, -{b})",
            f"torch.maximum({a}, {b})",
            f"({a}.int() % 5).float()",
            f"{a}.clamp(-99, 99).bfloat16().float()",
            f"{a}.flip({d})",
            f"{a}.roll({rng.randint(1, 3)}, {d})",
            f"{a}.contiguous()",
            f"torch.cat([{a}, {a}.abs() + {b}], {d})",
            f"torch.stack([{a}, -{a}], {d})",
            f"torch.nn.functional.pad({a}, [{rng.randint(0, 3)}, {rng.randint(0, 3)}], value=2.0)",
            f"{a}.repeat_interleave(2, {d})",
            f"{a}.unsqueeze({d}).expand({[-1] * d + [3] + [-1] * (x.dim() - d)}) + 1",
        ]
    )


def apply_mutation(rng, a, x, values):
    b = choose_broadcastable(rng, x, values)
    return rng.choice([f"{a}.add_({b} * 1)", f"{a}.copy_({b} + 1)", f"{a}.neg_()", f"{a}.masked_fill_({b} > 0, 3)"])


def apply_gather(rng, a, x, values):
    d = choose_axis(rng, x)
    indices = f"({rng.choice(list(values))}.flatten()[:5].long().abs() % {a}.shape[{d}])"
    return rng.choice(
        [
            f"{a}.index_select({d}, {indices})",
            f"{a}.gather({d}, {a}.long().abs() % {a}.shape[{d}])",
            f"{a}.index_add({d}, {indices}, {a}.index_select({d}, {indices}))",
            f"{a}.index_fill({d}, {indices}, 1)",
        ]
    )


def apply_reduction(rng, a, x, values):
    axes, keepdim = rng.sample(range(x.dim()), rng.randint(1, x.dim())), rng.random() < 0.6
    return rng.choice(
        [
            f"{a}.sum({axes}, {keepdim})",
            f"{a}.amax({axes}, {keepdim})",
            f"{a}.argmin({axes[0]}, {keepdim}).float()",
            f"{a} - {a}.amin({axes}, True)",
            f"({a} > 1).any({axes}, {keepdim}).float()",
        ]
    )


def apply_scan(rng, a, x, values):
    d = choose_axis(rng, x)
    return rng.choice(
        [
            f"{a}.cumsum({d})",
            f"{a}.flip({d}).cumsum({d}).flip({d})",
            f"{a}.cummax({d})[{rng.randrange(2)}].float()",
            f"torch.where({a} > 0, 1.0, -1.0).cumprod({d})",
        ]
    )


def apply_matmul(rng, a, x, values):
    b = rng.choice([name for name, y in values.items() if y.shape[-1:] == x.shape[-1:]])
    return f"{a}.clamp(-4, 4) @ {b}.mT" if rng.random() < 0.5 else f"({a} @ {b}.sign().mT).relu()"


def choose_same_shape(rng, x, values):
    return rng.choice([name for name, y in values.items() if y.shape == x.shape])


def apply_concat(rng, a, x, values):
    b, d = choose_same_shape(rng, x, values), rng.choice([0, choose_axis(rng, x)])
    return rng.choice([f"torch.cat([{a}, {b}], {d})", f"torch.cat([{b}.cumsum(0), {a}], {d})", f"{a}[: len({b}) // 2]"])


def apply_scatter(rng, a, x, values):
    b, c, d = choose_same_shape(rng, x, values), choose_broadcastable(rng, x, values), choose_axis(rng, x)
    indices = f"torch.arange({a}.shape[{d}], device={a}.device).roll(1)"
    subscript = f"[{':, ' * d}::2]"
    return rng.choice(
        [
            f"{a}.index_copy({d}, {indices}, {b}) + {c}",
            f"{a}.index_add({d}, {indices}, {b})",
            f"{a}.index_copy_({d}, {indices}, {b}.clone())",
            f"{a}.index_fill_({d}, {indices}[:1], 7)",
            f"{a}.slice_scatter({b}.flip({d}){subscript}, {d}, step=2)",
            f"{a}.select_scatter({b}.select({d}, -1), {d}, 0)",
            f"{a}{subscript}.copy_({b}.roll(1, {d}){subscript})",
        ]
    )


MIXES = {
    "general": [apply_view] * 3
    + [apply_pointwise] * 4
    + [apply_mutation, apply_reduction] * 2
    + [apply_gather, apply_scan, apply_scan, apply_matmul],
    "overwriting": [apply_concat, apply_scatter] * 4
    + [apply_view, apply_pointwise, apply_mutation, apply_scan, apply_scan],
}


def create_small_integers(shape):
    return torch.randint(-5, 6, shape).float()


def is_small_and_exact(result):
    return 0 < result.numel() <= MAX_ELEMENT_COUNT and result.dim() <= 5 and result.abs().sum() < 2**22


def generate_from_steps(
    seed, steps, create_input=create_small_integers, accept=is_small_and_exact, lengths=LENGTHS, scalars=()
):
    """Return the source of a function `program`, and its tensors. `scalars` holds further (name, value) pairs."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice(lengths) for _ in range(rng.randint(2, 3))]
    shape[rng.randrange(len(shape))] *= rng.choice([1, 1, 1, 8])
    args = [create_input(shape), create_input(shape[::-1]).permute(*range(len(shape))[::-1]), create_input(shape[1:])]
    values = {f"v{i}": arg.clone() for i, arg in enumerate(args)}
    lines, step_count = [], rng.randint(4, 12)
    while len(lines) < step_count:
        name = rng.choice([name for name, x in values.items() if x.dim()][-4:])
        try:
            text = rng.choice(steps)(rng, name, values[name], values)
            result = eval(text, {"torch": torch, **dict(scalars), **values})
        except (RuntimeError, IndexError, ValueError):
            continue  # the shapes do not allow this step
        if result is values[name] or accept(result):
            lines.append(f"v{len(values)} = {text}")
            values[f"v{len(values)}"] = result
    *earlier, last = list(values)[len(args) :]
    results = [*rng.sample(earlier, 2), last, "v0 + v1"]
    body = "".join(f"    {line}\n" for line in (*lines, f"return {', '.join(results)}"))
    return f"def program({', '.join(['v0', 'v1', 'v2', *dict(scalars)])}):\n{body}", args


def generate_program(seed, mix):
    return generate_from_steps(seed, MIXES[mix])
