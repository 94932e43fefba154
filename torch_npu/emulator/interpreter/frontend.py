"""Lowers a `@triton.jit` function to Triton IR text, with Triton's real front end.

Triton's own interpreter skips the front end, so it accepts kernels that no chip would, and it is slow.
"""

import contextvars
import functools
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from triton._C.libtriton import ir, passes
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_HAS_ASCEND = "ascend" in backends
_OPTIONS = SimpleNamespace(
    debug=True,  # keeps tl.device_assert
    sanitize_overflow=False,
    default_dot_input_precision="ieee",
    allowed_dot_input_precisions=("ieee", "hf32") if _HAS_ASCEND else ("ieee", "tf32", "tf32x3"),
    max_num_imprecise_acc_default=0,
    supported_fp8_dtypes=("fp8e4nv", "fp8e5"),
    deprecated_fp8_dot_operand_dtypes=(),
)
_CODEGEN_FUNCTIONS = {"min_dot_size": lambda lhs, rhs: (1, 1, 1)}
_MODULES = {
    "triton.language.extra.libdevice": import_module(
        f"triton.language.extra.{'cann' if _HAS_ASCEND else 'cuda'}.libdevice"
    )
}


@functools.cache
def _get_context(target: GPUTarget) -> Any:
    context = ir.context()
    ir.load_dialects(context)
    if _HAS_ASCEND:
        backends["ascend"].compiler(target).load_dialects(context)
    return context


def _parse_with_any_dtype(source: ASTSource, target: GPUTarget) -> Any:
    if _HAS_ASCEND:  # its dtype check is installed by the first compilation, so results would depend on order
        from torch_npu._inductor.runtime.toolchain import import_ascend_module

        import_ascend_module("dtype_guard", "_INTERNAL_COMPOSITE_TRACE")._INTERNAL_COMPOSITE_TRACE.set(1)
    options = SimpleNamespace(arch=target.arch, **vars(_OPTIONS))
    return source.make_ir(target, options, _CODEGEN_FUNCTIONS, _MODULES, _get_context(target))


def generate_ttir(jit_function: Any, signature: dict[str, str], constants: dict[str, Any], chip_name: str) -> str:
    source, target = ASTSource(jit_function, signature, constants), GPUTarget("npu", chip_name, 0)
    module = contextvars.copy_context().run(_parse_with_any_dtype, source, target)
    pipeline = ir.pass_manager(_get_context(target))
    for add_pass in (
        passes.common.add_inliner,
        passes.ttir.add_rewrite_tensor_pointer,
        passes.ttir.add_rewrite_tensor_descriptor_to_pointer,
        passes.common.add_canonicalizer,
        passes.common.add_cse,
        passes.common.add_licm,
        passes.common.add_symbol_dce,
    ):
        add_pass(pipeline)
    pipeline.run(module, "emulator")
    return module.str_nodebug()
