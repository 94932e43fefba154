"""Patches for `while_loop` and `cond`, and for `scan` and `map`, which become loops."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from torch._higher_order_ops import utils as higher_order_utils
from torch._inductor import compile_fx, ir
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from ..fx_passes.control_flow import box_integer_results
from ..fx_passes.nodes import get_example, is_on_target_device
from .registry import register_patch, wrap_attribute


@register_patch()
def patch_loop_mutations() -> None:
    """A loop does not report the captured tensors that it mutates, so code around it reads them in the wrong order.

    It also pairs its mutated carries with its results in the order of mutation, where it needs that of the operands.
    """
    analyze_subgraph = higher_order_utils.check_input_alias_and_mutation

    def analyze_in_operand_order(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        *aliases, mutated_indices = analyze_subgraph(*args, **kwargs)
        return *aliases, sorted(mutated_indices)

    @wrap_attribute(ir.WhileLoop, "create")
    def create_loop(
        original_fn: Callable[..., Any],
        condition: ir.Subgraph,
        body: ir.Subgraph,
        carried: Sequence[Any],
        captured: Sequence[Any],
        *args: Any,
    ) -> Any:
        node = V.graph.current_node
        if not any(map(is_on_target_device, node.all_input_nodes)):
            return original_fn(condition, body, carried, captured, *args)
        examples = get_example([*node.args[2], *node.args[3]])
        modules = (condition.graph_module, body.graph_module)
        indices = {index for module in modules for index in analyze_subgraph(module, examples)[3]}
        mutated = [tensor for index, tensor in enumerate(captured, len(carried)) if index in indices]
        for tensor in mutated:
            tensor.realize()
            V.graph.mark_buffer_mutated(tensor.get_name())
        with mock.patch.object(higher_order_utils, "check_input_alias_and_mutation", analyze_in_operand_order):
            results = original_fn(condition, body, carried, captured, *args)
        loop = next(operation for operation in reversed(V.graph.operations) if isinstance(operation, ir.WhileLoop))
        reported = {name for output in loop.mutation_outputs for name in output.get_mutation_names()}
        for tensor in mutated:
            if tensor.get_name() not in reported:  # later versions of torch report some
                loop.mutation_outputs.append(ir.MutationOutput(ir.NoneLayout(device=tensor.get_device()), tensor, loop))
        return results


@register_patch()
def patch_integer_results() -> None:
    """Inductor cannot lower a `while_loop` that carries a Python integer, or a `cond` that returns one."""

    @wrap_attribute(compile_fx, "_recursive_post_grad_passes")
    def run_passes(original_fn: Callable[..., None], gm: GraphModule, *args: Any, **kwargs: Any) -> None:
        box_integer_results(gm)
        original_fn(gm, *args, **kwargs)
