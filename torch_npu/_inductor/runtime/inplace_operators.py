"""Wrappers of the vendor's in-place operators, with schemas that let Inductor keep them in place.

PyTorch traces an in-place vendor operator as its functional variant, which copies the whole tensor, followed by a
copy back. A few operators do not declare their mutation at all, so it would be reordered or removed. A wrapper declares
every mutation and returns only new tensors, which is the form that Inductor runs in place.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from ..vendor_ops import bind_arguments

_library = torch.library.Library("npu_inductor", "FRAGMENT")
_VENDOR_NAMESPACES = ("npu::", "atb::")
# For each operator whose schema omits a mutation: the mutated parameters, by the index of the result that aliases each.
UNDECLARED_MUTATIONS = {
    "npu::npu_apply_rotary_pos_emb": {0: "query", 1: "key"},
    "npu::npu_kv_rmsnorm_rope_cache": {0: "k_cache", 1: "ckv_cache"},
    "npu::npu_mla_prolog": {2: "kv_cache", 3: "kr_cache"},
    "npu::npu_mla_prolog_v2": {2: "kv_cache", 3: "kr_cache"},
    "npu::npu_rope_quant_kvcache": {3: "k_cache", 4: "v_cache"},
    "npu::npu_dequant_rope_quant_kvcache": {3: "k_cache", 4: "v_cache"},
    "npu::npu_batch_gather_matmul": {0: "input"},
}


def _pack_results(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _unpack_results(results: Any, result_count: int) -> Sequence[Any]:
    return results if result_count > 1 else [results] * result_count


@dataclass(frozen=True)
class InplaceOperator:
    operator: OpOverload
    aliased_parameters: Mapping[int, str]  # by the index of the result

    @property
    def _wrapper_name(self) -> str:
        prefix = "" if self.operator.namespace == "npu" else f"{self.operator.namespace}_"
        return prefix + self.operator.__name__.removesuffix(".default").replace(".", "_")

    @functools.cached_property
    def _new_result_indices(self) -> list[int]:
        return [index for index in range(len(self.operator._schema.returns)) if index not in self.aliased_parameters]

    def _call_operator(self, *args: Any, **kwargs: Any) -> Any:
        results = _unpack_results(self.operator(*args, **kwargs), len(self.operator._schema.returns))
        return _pack_results([results[index] for index in self._new_result_indices])

    def define_wrapper(self) -> None:
        schema = self.operator._schema
        parameters = str(schema).partition("(")[2].rpartition(") -> ")[0]
        for index, name in self.aliased_parameters.items():
            parameters = re.sub(rf"\bTensor {name}\b", f"Tensor(r{index}!) {name}", parameters)
        result_types = ", ".join(str(schema.returns[index].type) for index in self._new_result_indices)
        _library.define(f"{self._wrapper_name}({parameters}) -> ({result_types})")
        _library.impl(self._wrapper_name, self._call_operator, "CompositeExplicitAutograd")
        allocate_results = self._call_operator if self._new_result_indices else lambda *args, **kwargs: None
        torch.library.register_fake(f"npu_inductor::{self._wrapper_name}", allocate_results, lib=_library)

    def call_wrapper(self, *args: Any, **kwargs: Any) -> Any:
        """Return what the vendor's operator returns."""
        wrapper_results = getattr(torch.ops.npu_inductor, self._wrapper_name).default(*args, **kwargs)
        results = dict(zip(self._new_result_indices, _unpack_results(wrapper_results, len(self._new_result_indices))))
        arguments = bind_arguments(self.operator, args, kwargs)
        results |= {index: arguments[name] for index, name in self.aliased_parameters.items()}
        return _pack_results([results[index] for index in sorted(results)])


def _inspect_operator(qualified_name: str) -> InplaceOperator | None:
    """Return None for an operator that needs no wrapper: it mutates nothing, or Inductor already runs it in place."""
    namespace, _, name = qualified_name.partition("::")
    name, _, overload_name = name.partition(".")
    schema = torch._C._get_schema(f"{namespace}::{name}", overload_name)
    if overload_name == "out" or not (schema.is_mutable or qualified_name in UNDECLARED_MUTATIONS):
        return None
    aliased_parameters = {
        index: parameter.name
        for index, result in enumerate(schema.returns)
        for parameter in schema.arguments
        if result.alias_info
        and parameter.alias_info
        and result.alias_info.before_set == parameter.alias_info.before_set
    }
    if not schema.is_mutable:
        names = {
            "input" if parameter.name == "self" else parameter.name: parameter.name for parameter in schema.arguments
        }
        aliased_parameters = {index: names[name] for index, name in UNDECLARED_MUTATIONS[qualified_name].items()}
    if not aliased_parameters and not torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, "Functionalize"):
        return None
    operator = getattr(getattr(getattr(torch.ops, namespace), name), overload_name or "default")
    return InplaceOperator(operator, aliased_parameters)


@functools.cache
def define_wrappers() -> dict[OpOverload, InplaceOperator]:
    """Define all wrappers at once, because a graph from the cache may call any of them."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(_VENDOR_NAMESPACES)]
    operators = list(filter(None, map(_inspect_operator, names)))
    for operator in operators:
        operator.define_wrapper()
    return {operator.operator: operator for operator in operators}
