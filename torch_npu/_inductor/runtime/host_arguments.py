"""Replays a captured graph with new values for the host arguments of its attention operators.

The vendor's graph trees can update such arguments before a replay, from an update plan. But they also record a new
graph for each value of an integer input, so a decode loop would record on every step. So an integer that only host
arguments use is hidden from them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

type Function = Callable[[list[Any]], Any]
type Updates = list[tuple[str, dict[str, Any]]]  # for each call in order, the operator's name and its host arguments

_PLAN_ATTRIBUTE = "_torch_npu_aclgraph_update_plan"


@dataclass(frozen=True)
class HostArguments:
    """A generated module sets it as the attribute `host_arguments` of a partition's function."""

    compute_updates: Callable[[list[Any]], Updates]  # from the partition's inputs
    hidden_indices: Sequence[int]  # the inputs that are used only by host arguments

    def capture(self, partition: Function, capture_function: Callable[[Function], Function]) -> Function:
        """Return `capture_function(partition)`, which also updates the host arguments on each call."""
        hidden_values: dict[int, int] = {}
        plan: list[dict[str, Any]] = []  # each recorded graph keeps a reference to it

        def run_partition(inputs: list[Any]) -> Any:
            for index, value in hidden_values.items():
                inputs[index] = value
            return partition(inputs)

        setattr(run_partition, _PLAN_ATTRIBUTE, plan)
        run_captured = capture_function(run_partition)

        def run(inputs: list[Any]) -> Any:
            plan[:] = [
                {"op": name, "updates": {key: {"kind": "constant", "value": value} for key, value in arguments.items()}}
                for name, arguments in self.compute_updates(inputs)
            ]
            for index in self.hidden_indices:
                hidden_values[index], inputs[index] = inputs[index], 0
            return run_captured(inputs)

        return run
