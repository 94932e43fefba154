"""Inductor's passes and patterns keep eager's values, and share memory only where eager does."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, fresh_compile, run_step
from torch._dynamo.utils import counters

from torch_npu._inductor.fx_passes import attention


def copy_before_mutation(a, b):
    a[0:] = b[0:]
    b.mul_(3)


def swap(a, b):
    old_a = a.clone()
    a.copy_(b)
    b.copy_(old_a)


def swap_products(a, b):
    product = a * 2
    a.copy_(b * 3)
    b.copy_(product)


def shift_rows(a, b):
    a[1:] = a[:-1].clone()


def add_flipped_by_foreach(a, b):
    torch._foreach_add_([a], [a.flip(0)])


def add_to_each_other_by_foreach(a, b):
    torch._foreach_add_([a, b], [b * 1, a.clone()])


@pytest.mark.parametrize(
    "fn", [copy_before_mutation, swap, swap_products, shift_rows, add_flipped_by_foreach, add_to_each_other_by_foreach]
)
def test_mutation_reads_the_original_values(each_emitter, fn):
    check(fn, torch.randn(300, 256), torch.randn(300, 256))


@pytest.mark.parametrize("transform", [torch.clone, torch.sin], ids=["clone", "sin"])
def test_gradient_uses_an_input_as_it_was_before_its_mutation(transform):
    def fn(x, state):
        result = x * transform(state)
        state.add_(1)
        return result

    check(fn, torch.randn(4, 6, requires_grad=True), torch.randn(4, 12)[:, ::2])


@torch.library.custom_op("test_inductor_passes::add_rows_", mutates_args=["destination"])
def add_rows_(destination: torch.Tensor, source: torch.Tensor) -> None:
    for destination_row, source_row in zip(destination, source, strict=True):
        destination_row += source_row


def test_custom_operator_mutates_a_copy_of_its_other_operand():
    def fn(x):
        doubled = x * 2
        copy = doubled.clone()
        torch.ops.test_inductor_passes.add_rows_(copy, doubled.T)
        return copy

    compiled, x = torch.compile(fn, fullgraph=True), torch.randn(6, 6, device=DEVICE)
    with fresh_compile():
        torch.testing.assert_close(compiled(x), 2 * (x + x.T))


def return_written_back_value(x, y):
    updated = torch.slice_scatter(x, y[:1], 0, 0, 1)
    x.copy_(updated)
    return updated


NEW_TENSORS = {
    "identities": lambda x, y: (x / 1.0, x * 1, x - 0, y * torch.ones_like(y), (x * 1).view(-1)),
    "copies_of_a_result": lambda x, y: ((total := x + y).clone(), total.clone(), total * 1),
    "copy_of_a_view_of_a_copy": lambda x, y: x.clone().view(-1).clone(),
    "cat_of_a_split": lambda x, y: torch.cat(x.split([2, 4], 1), 1),
    "written_back": return_written_back_value,
    "branch": lambda x, y: torch.cond(y.sum() < 100, lambda x: x * 1, lambda x: x - 0, (x,)),
}


@pytest.mark.parametrize("name", NEW_TENSORS)
def test_result_has_its_own_storage(name):
    args = torch.randn(4, 6), torch.randn(4, 6)
    outputs, inputs = run_step(check(NEW_TENSORS[name], *args).compiled, args, DEVICE)
    addresses = [tensor.untyped_storage().data_ptr() for tensor in outputs + inputs]
    assert len(set(addresses)) == len(addresses)


def test_unobservable_identity_generates_no_kernel():
    run = check(
        lambda x, w: (x * 1 / 1.0) @ w, torch.randn(8, 16), torch.randn(16, 8), eager=["mm"], expect_kernel=False
    )
    assert len(run.calls) == 1


def test_zeros_keep_their_sign_and_nan(each_emitter):
    def fn(x):
        return 1 / (x + 0), 1 / (x + torch.zeros_like(x)), 1 / (x - torch.full_like(x, -0.0)), 1 / (x * 0), x**-0.5

    check(fn, torch.tensor([-0.0, 0.0, 2.0, -2.0, math.nan, math.inf, -math.inf]))


def test_alpha_of_an_addition_to_a_matmul(each_emitter):
    def fn(a, b):
        return torch.add(a @ b, a, alpha=2), torch.add(b, b @ a, alpha=3)

    check(fn, torch.randn(16, 16), torch.randn(16, 16), eager=["mm"])


def test_alpha_of_a_sum_of_matmuls():
    def fn(a, b):
        return torch.add(a @ b, b @ a, alpha=2)

    check(fn, torch.randn(16, 16), torch.randn(16, 16), eager=["mm"], options={"max_autotune": True})


PATTERNS = {
    "cumsum_of_a_scalar": lambda x: x.new_full((), 2.5).cumsum(0) + x,
    "cumsum_of_a_size": lambda x: x.new_full((3, 5), len(x)).cumsum(1),
    "scatter_of_a_float_into_integers": lambda x: x.new_full((4, 6), 2**24 + 1, dtype=torch.int32).scatter(
        1, (x[:, :1] > 0).long(), 0.5
    ),
    "tanh_of_a_promoting_cat": lambda x: torch.cat([x.half(), x.long()]).tanh(),
    "shuffle": lambda x: x[torch.randperm(4, device=x.device)].amax(0),
    "index_put_into_an_expanded_tensor": lambda x: (
        (x[:1] * 2).expand(4, -1).index_put((torch.arange(2, device=x.device),), x[2:]).contiguous()
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern_edge_case(name):
    check(PATTERNS[name], torch.randn(4, 6), dynamic=name == "cumsum_of_a_size", eager=["randperm"])


def test_gradient_of_a_summed_scatter():
    def fn(x, row):
        return torch.diagonal_scatter(x, row).sum() + torch.slice_scatter(x, row[None], 0, 0, 1).sum(0)

    check(fn, torch.randn(8, 8, requires_grad=True), torch.randn(8, requires_grad=True))


def test_negative_padding_of_a_matmul_operand(each_emitter):
    check(lambda x, w: F.pad(x.sin(), (0, -3, 0, 0)) @ w, torch.randn(16, 19), torch.randn(16, 8), eager=["mm"])


def test_combo_kernels_option(each_emitter):
    def fn(x, y):
        return x.exp(), y.abs().sum(0), x.t() + 1

    check(fn, torch.randn(4, 6), torch.randn(5, 7), options={"combo_kernels": True})


def test_cpu_graphs_keep_inductors_passes():
    def fn(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    operands = [torch.randn(2, 3, 10, 16) for _ in range(3)]
    counters.clear()
    with fresh_compile(), mock.patch.object(attention, "build_replacement", side_effect=AssertionError):
        torch.testing.assert_close(torch.compile(fn)(*operands), fn(*operands))
    assert counters["inductor"]["fuse_attention"] == 1
