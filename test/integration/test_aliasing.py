"""Results share memory exactly where eager's do."""

import pytest
import torch
from harness import DEVICE, check, fresh_compile
from torch.fx.experimental.proxy_tensor import make_fx

from torch_npu._inductor.fx_passes import inplace


def select_row_of_input_mutated_from_transpose(x, y):
    x.add_(y.permute(2, 1, 0) + y.permute(2, 1, 0).flip(0))
    return x[x.shape[0] - 2], y + 1


def slice_mutated_last_concat_input(x, y):
    x.mul_(2)
    return torch.cat([x.abs() + x, x]), x[: x.shape[0] - 2]


def restride_concat_input(x, y):
    concat_input = x + 1
    return torch.cat([concat_input.abs() * concat_input, concat_input], 1), concat_input[1:].as_strided(
        (3, 3), (7, 1)
    ) * 2


def mutate_view_of_transposed_concat(x, y):
    twice, once = torch.cat([row := y.permute(2, 1, 0)[:1], row]), torch.cat([y.permute(2, 1, 0)])
    twice.flatten()[::2] += 1
    once.flatten()[::2] += 1
    return twice, once


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_of_transposed_input_whose_mutation_is_traced_contiguous(dynamic):
    def fn(x, y):
        x.index_copy_(0, torch.arange(len(x), device=x.device).roll(1), y * 2)
        return x[: len(x) - 2], x.t()[len(x) - 1], x.split(len(x) - 1)[1]

    check(fn, torch.randn(6, 5).t(), torch.randn(5, 6), dynamic=dynamic, eager=["index"])


def test_view_of_mutated_transposed_input_in_training():
    def fn(x, y):
        return x.index_copy_(0, torch.arange(len(x), device=x.device).roll(1), y * 2)[: len(x) - 2]

    def run_training_step(fn, x, y):
        x, y = (tensor.to(DEVICE, copy=True).requires_grad_() for tensor in (x, y))
        result = fn((x * 1).t(), y)
        return result, torch.autograd.grad(result.square().sum(), y)

    args = torch.randn(6, 5), torch.randn(5, 6)
    with fresh_compile() as calls:
        torch.testing.assert_close(
            run_training_step(torch.compile(fn, dynamic=True, fullgraph=True), *args), run_training_step(fn, *args)
        )
    assert any(call.kind == "triton" for call in calls)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        mutate_view_of_transposed_concat,
        select_row_of_input_mutated_from_transpose,
        slice_mutated_last_concat_input,
        restride_concat_input,
    ],
)
def test_views_use_eager_layout(fn, dynamic):
    check(fn, torch.randn(5, 4, 6), torch.randn(6, 4, 5), dynamic=dynamic)


@pytest.mark.parametrize("offset", [None, 30])
def test_as_strided_on_input_with_storage_offset(offset):
    check(lambda x: x[1:].as_strided((3, 3), (7, 1), offset) * 2, torch.randn(9, 10)[2:])


@pytest.mark.parametrize("shape", [(5, 4), (1, 1)])
def test_view_of_concat_input_does_not_alias_the_result(shape):
    def fn(x):
        concat_input = x + 1
        return torch.cat([concat_input, concat_input.abs() * concat_input], 1), concat_input[-1]

    x = torch.randn(shape)
    concatenated, row = check(fn, x).compiled(x.to(DEVICE))
    concatenated.zero_()
    assert torch.equal(row.cpu(), x[-1] + 1)


def _get_next_row_indices(x):
    return (x[:, 0].long() + 1) % len(x)


# Each row of `x` starts with its own index, so these write every row with values from another row.
SCATTERS_READING_DESTINATION = {
    "index": lambda x, rows: x.index_copy(0, _get_next_row_indices(x), rows[:, None].expand_as(x).to(x.dtype) + 7),
    "values": lambda x, rows: x.index_put((rows,), x * 2),
    "the destination itself": lambda x, rows: x.index_put((rows,), x),
    "a view": lambda x, rows: x.index_put((rows[:-9],), x[9:]),
    "index_add": lambda x, rows: x.index_add(0, rows, x + 1),
    "scatter": lambda x, rows: x.scatter(0, rows[:, None].expand_as(x), x * 2),
    "scatter_add": lambda x, rows: x.scatter_add(0, _get_next_row_indices(x)[:, None].expand_as(x), x),
    "concat input": lambda x, rows: torch.cat([concat_input := x.cumsum(1), x]).index_put((rows,), concat_input * 2),
    "concat input used later": lambda x, rows: (
        torch.cat([concat_input := x.cumsum(1), x]).index_fill(0, rows, 3)[:600] + concat_input
    ),
    "twice": lambda x, rows: (y := x.index_put((rows,), x * 2)).index_put((rows,), y + 1),
}


@pytest.mark.parametrize("source", ["result", "updated input"])
@pytest.mark.parametrize("name", SCATTERS_READING_DESTINATION)
def test_scatter_reads_destination_before_writing(each_emitter, name, source):
    scatter = SCATTERS_READING_DESTINATION[name]

    def fn(x, rows):
        if source == "result":
            return scatter(x.cumsum(1), rows)
        return x.copy_(scatter(x, rows)[: len(x)]) * 2

    x = torch.randint(-3, 4, (600, 256)).float()
    x[:, 0] = torch.arange(600)
    check(fn, x, torch.arange(600).roll(250))


@torch.library.custom_op("test_aliasing::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


UPDATES = {"scatter": lambda x: x.index_fill_(0, torch.arange(3, device=x.device) * 2, 3), "custom operator": double_}


@pytest.mark.parametrize("updated", ["input", "result"])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("update", UPDATES)
def test_concat_input_and_result_are_mutated_independently(update, depth, updated):
    def fn(x):
        concatenated = concat_input = x.cumsum(1)
        for level in range(depth):
            concatenated = torch.cat([concatenated, (x + level).cumsum(0)])
        UPDATES[update](concat_input if updated == "input" else concatenated)
        return concatenated[:8] * 3 + concat_input

    check(fn, torch.randn(8, 40), eager=["double_"])


def test_concat_chain_is_traversed_in_linear_time():
    def fn(x):
        for _ in range(40):  # two paths lead from each cat to the next
            x = torch.cat([x[3:], x[:3]])
        return x * 2

    graph = make_fx(fn)(torch.randn(7, 8)).graph
    first, *_, last = graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
    assert not inplace._is_updated_after(first, first)
    with graph.inserting_after(last):
        graph.call_function(torch.ops.aten.index_put.default, (last, [], last))
    assert inplace._is_updated_after(first, first)
