"""`while_loop`, `cond` and `scan` with mutation and with Python scalars."""

import pytest
import torch
from harness import DEVICE, fresh_compile, run_step
from torch._higher_order_ops import scan, while_loop


def check_control_flow(fn, *argument_lists):
    """Call one compiled `fn` with each argument list and compare with eager. Return the first outputs and inputs."""
    expected = [run_step(fn, args, DEVICE) for args in argument_lists]
    compiled = torch.compile(fn, fullgraph=True)
    with fresh_compile() as calls:
        actual = [run_step(compiled, args, DEVICE) for args in argument_lists]
    torch.testing.assert_close(actual, expected)
    kinds = {call.kind for call in calls}
    assert kinds & {"triton", "dvm"} and "eager" not in kinds
    return actual[0]


def count_in_condition(x, counter):
    def should_continue(index, x):
        counter.add_(1)
        return index < 4

    counter.add_(1)
    return while_loop(should_continue, lambda index, x: (index + 1, x * 2), (x.new_zeros((), dtype=torch.int32), x))


def count_in_body(x, counter):
    def run_body(index, x):
        counter.add_(1)
        return index + 1, x * 2 + counter

    before = counter * 2
    counter.add_(1)
    return (
        while_loop(lambda index, x: index < 4, run_body, (x.new_zeros((), dtype=torch.int32), x)),
        before,
        counter * 3,
    )


def count_in_scan(x, counter):
    def combine(carry, row):
        counter.add_(1)
        return carry + row, carry * counter

    return scan(combine, x[0].clone(), x)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older versions reject mutation inside a loop")
@pytest.mark.parametrize(("fn", "count"), [(count_in_condition, 6), (count_in_body, 5), (count_in_scan, 4)])
def test_loop_mutates_a_captured_tensor(each_emitter, fn, count):
    with torch.no_grad():
        _, (_, counter) = check_control_flow(fn, (torch.randn(4, 6), torch.zeros(1)))
    assert counter.item() == count


def test_loop_carries_a_python_integer(each_emitter):
    def fn(x):
        count, x = while_loop(lambda index, x: index < 3, lambda index, x: (index + 1, x * 2 + index), (0, x))
        return x + count

    (result,), _ = check_control_flow(fn, (torch.ones(4, 6),))
    assert result.unique().tolist() == [15]


def test_branches_return_python_integers():
    def fn(x):
        y, offset = torch.cond(x.sum() > 0, lambda x: (x * 2, 3), lambda x: (x * 3, 4), (x,))
        return y + offset

    check_control_flow(fn, (torch.ones(4, 6),), (-torch.ones(4, 6),))


def test_branches_capture_a_float_that_changes():
    def fn(x, scale):
        return torch.cond(x.sum() > 0, lambda x: x * scale, lambda x: x + scale, (x,))

    check_control_flow(fn, *((torch.ones(4, 6), scale) for scale in (2.5, 3.5, 4.5)))
