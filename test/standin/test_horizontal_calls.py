"""Device calls of foreach operators, optimizers and concatenations of many tensors."""

import pytest
import torch

from torch_npu._inductor.runtime.device_calls import count_device_calls

LAYER_SHAPES = [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,), (768, 3072), (768,), (768,), (768,)]


def create_step(parameter_count, **options):
    shapes = (LAYER_SHAPES * parameter_count)[:parameter_count]
    parameters = [torch.nn.Parameter(torch.empty(shape, device="npu")) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
        torch._dynamo.mark_static_address(parameter.grad)
    optimizer = torch.optim.AdamW(parameters)

    def step():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    torch._dynamo.reset()
    return torch.compile(step, **options)


@pytest.mark.parametrize(("mode", "launch_count"), [("default", 6), ("reduce-overhead", 0)])
def test_clipping_and_adamw(mode, launch_count):
    step = create_step(10, mode=mode)
    for _ in range(3):  # graph capture happens on the second step
        step()
    calls = count_device_calls(step)
    assert (calls.launches, calls.library) == (launch_count, [])


def test_lookups_and_cat(warm_calls):
    def look_up(tables, ids):
        return torch.cat([torch.nn.functional.embedding(ids[:, i], table) for i, table in enumerate(tables)], 1)

    tables = [torch.empty(1000 + 37 * i, 64, device="npu") for i in range(26)]
    calls = warm_calls(look_up, tables, torch.empty(4096, 26, dtype=torch.int64, device="npu"))
    assert (calls.launches, calls.library) == (1, [])


def test_stack_of_columns(warm_calls):
    columns = [torch.empty(4096, device="npu") for _ in range(13)]
    calls = warm_calls(lambda xs: torch.stack([x.log1p() for x in xs], -1), columns)
    assert (calls.launches, calls.library) == (1, [])
