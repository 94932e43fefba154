"""The verifier rejects illegal DVM kernels, and the reference executor follows DVM's semantics."""

import pytest
import torch

from torch_npu._inductor.dvm.executor import execute
from torch_npu._inductor.dvm.runtime import dvm_kernel
from torch_npu._inductor.dvm.verifier import UnsupportedDvmKernel, verify

F16, BF16, F32, I32, I64 = torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64


def load(k, *shape, dtype=F32):
    return k.load(list(shape), dtype)


def emit_matmul(k, a=(128, 64), b=(64, 128), dtype=F16):
    return k.matmul(load(k, *a, dtype=dtype), load(k, *b, dtype=dtype), False, False)


def subtract_max(k):
    x = load(k, 64, 128)
    return k.sub(x, k.max(x, [1], True))


def store_first(k, first, second):
    k.store(first)
    return second


def reduce_two_axes(k):
    x = load(k, 8, 16)
    return store_first(k, k.sum(x, [0], True), k.sum(x, [1], True))


ILLEGAL = {
    "vector": [
        (subtract_max, "later stage"),
        (reduce_two_axes, "different axes"),
        (lambda k: k.add(load(k, 32, 64), load(k, 32, 63)), "do not broadcast"),
        (lambda k: k.add(load(k, 32, 64), load(k, 64)), "differ in rank"),
        (lambda k: k.add(load(k, 8), load(k, 8, dtype=F16)), "dtypes differ: torch.float32 and torch.float16"),
        (lambda k: k.add(load(k, 8, dtype=BF16), load(k, 8, dtype=BF16)), "not support add of torch.bfloat16"),
        (lambda k: k.add(load(k, 8, dtype=I32), 0.5), "scalar is 0.5, expected int"),
        (lambda k: k.exp(load(k, 8, dtype=I32)), "not support exp of torch.int32"),
        (lambda k: k.mul(load(k, 8, dtype=I64), load(k, 8, dtype=I64)), "not support mul of torch.int64"),
        (lambda k: k.select(load(k, 8), load(k, 8), load(k, 8)), "condition dtype is torch.float32, expected bool"),
        (lambda k: k.sum(load(k, 8, 8, dtype=F16), [1], True), "not support sum of torch.float16"),
        (lambda k: k.sum(load(k, 8, 8), [5], True), "distinct axes"),
        (lambda k: k.broadcast(load(k, 8, 8), [8, 1]), "cannot broadcast"),
        (lambda k: k.abs(load(k, *[2] * 12)), "rank is 12"),
        (lambda k: k.abs(load(k, 0, 4)), "positive"),
        (lambda k: k.abs(load(k, -1, 4)), "positive"),
        (lambda k: k.abs(load(k, 4, dtype=torch.float64)), "not support torch.float64"),
        (lambda k: k.abs(k.view_load([32, 64], [1, 32], F32)), "last stride of 1"),
        (lambda k: k.copy(k.view_load([32, 64], [128, 1], torch.bool)), "strided view has torch.bool"),
        (lambda k: k.mul(load(k, 8), k.scalar(F32)), "dynamic kernel"),
        (lambda k: k.abs("x"), "expected a tensor"),
        (lambda k: (load(k, 8), k.abs(load(k, 8)))[1], "reach a store"),
        (lambda k: store_first(k, x := k.abs(load(k, 8)), x), "more than once"),
        # The library tiles the smaller tensor as if it were the larger, and so reads and writes past its end.
        (lambda k: store_first(k, k.abs(load(k, 64, 1)), k.abs(load(k, 64, 32))), "spans"),
        (lambda k: k.sum(load(k, 4096, 50257), [1], True), "not divisible"),
        (lambda k: k.abs(k.view_load([400, 64], [2**28, 1], F32)), "2 GiB"),
        (lambda k: k.mul(load(k, 3, 5, 7, 9, 64), load(k, 1, 5, 1, 9, 1)), "5 axis groups, limit 4"),
        (lambda k: k.abs(emit_matmul(k)), "expected mix"),
    ],
    "mix": [
        (lambda k: emit_matmul(k, b=(32, 128)), "differ in K: 64 and 32"),
        (lambda k: emit_matmul(k, dtype=F32), "float16 or bfloat16"),
        (lambda k: emit_matmul(k, (128, 70000), (70000, 128)), "<= 65280"),
        (lambda k: emit_matmul(k, (2, 2, 2, 8, 64), (2, 2, 2, 64, 8)), "2 to 4"),
        (lambda k: emit_matmul(k, (64,)), "2 to 4"),
        (lambda k: k.abs(load(k, 32, 64)), "has no matmul"),
        (lambda k: k.add(emit_matmul(k), emit_matmul(k)), "second matmul"),
        (
            lambda k: k.matmul(k.abs(load(k, 8, 8, dtype=F16)), load(k, 8, 8, dtype=F16), False, False),
            "expected a load",
        ),
        (lambda k: k.sum(k.cast(emit_matmul(k), F32), [1], True), "has a reduction"),
        (lambda k: k.mul(emit_matmul(k, (4, 8, 64), (4, 64, 8)), load(k, 1, 8, 8, dtype=F16)), "batch axes"),
        (lambda k: k.mul(emit_matmul(k, (1, 64)), load(k, 5, 128, dtype=F16)), "epilogue shape"),
        (lambda k: k.add(emit_matmul(k), k.view_load([128, 128], [256, 1], F16)), "contiguous"),
    ],
}


@pytest.mark.parametrize("kind, body, message", [(kind, *case) for kind, cases in ILLEGAL.items() for case in cases])
def test_illegal_kernel_is_rejected_before_it_is_built(kind, body, message):
    with pytest.raises(UnsupportedDvmKernel, match=message):
        dvm_kernel(torch.device("npu", 0), kind, dynamic=False, is_950=False)(lambda k, _: k.store(body(k)))


def test_950_supports_long_matmul_rows_but_not_int64():
    def build_long_matmul(k, _):
        k.store(k.add(emit_matmul(k, (8, 70000), (70000, 8), BF16), 1.0))

    assert verify(build_long_matmul, "mix", False, is_950=True).find_all("matmul")
    with pytest.raises(UnsupportedDvmKernel, match="not support torch.int64"):
        verify(lambda k, _: k.store(load(k, 8, dtype=I64)), "vector", False, is_950=True)


def test_integer_axis_prints_as_a_list():
    def print_sum(axis):
        return verify(lambda k, _: k.store(k.sum(load(k, 4, 8), axis, True)), "vector", False, False).print_builder("f")

    assert print_sum(1) == print_sum([1]) != print_sum(0)


def test_executor_rounds_the_product_before_the_epilogue():
    listing = verify(lambda k, _: k.store(k.cast(emit_matmul(k, (1, 2), (2, 1), BF16), F32)), "mix", False, False)
    out = torch.zeros(1)
    byte_counts = execute(listing, torch.tensor([256.0, 1.0], dtype=BF16), torch.ones(2, dtype=BF16), out)
    assert (out.item(), byte_counts) == (256, (8, 4))


def test_executor_rejects_non_contiguous_arguments():
    listing = verify(lambda k, _: k.store(k.abs(load(k, 4, 8))), "vector", False, False)
    packed, transposed = torch.ones(4, 8), torch.ones(8, 4).t()
    for arguments in [(transposed, packed), (packed, transposed)]:
        with pytest.raises(UnsupportedDvmKernel, match="contiguous"):
            execute(listing, *arguments)
