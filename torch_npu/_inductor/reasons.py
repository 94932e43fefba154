"""Why the compiler decided as it did. `explain` shows each reason, and docs/debugging.md lists the codes."""

import enum
from typing import NamedTuple


class ReasonCode(enum.StrEnum):
    """The values are stable, so scripts may match them."""

    # An operator runs eagerly.
    FALLBACK_LIST = "fallback-list"
    UNSUPPORTED_DTYPE = "unsupported-dtype"
    UNSUPPORTED_OPERATOR = "unsupported-operator"
    UNSUPPORTED_ARGUMENTS = "unsupported-arguments"
    ELEMENT_GATHER = "element-gather"
    FASTER_IN_LIBRARY = "faster-in-library"
    INDUCTOR_FALLBACK = "inductor-fallback"
    # Two kernels are not fused.
    INCOMPATIBLE_ACCESS = "incompatible-access"
    INCOMPATIBLE_AXES = "incompatible-axes"
    INPLACE_HAZARD = "inplace-hazard"
    MATMUL_OPERAND = "matmul-operand"
    SCATTER_DEPENDENCY = "scatter-dependency"
    KERNEL_TOO_LARGE = "kernel-too-large"
    CROSS_ROW_REDUCTION = "cross-row-reduction"
    # A matmul is a template or a library call.
    TEMPLATE_UNSUPPORTED = "template-unsupported"
    GEMM_BACKENDS = "gemm-backends"
    NO_EPILOGUE = "no-epilogue"
    VECTOR_PRODUCT = "vector-product"
    COST_MODEL = "cost-model"
    # How a kernel is launched.
    COMBO_KERNEL = "combo-kernel"
    SPLIT_REDUCTION = "split-reduction"
    SPLIT_KEYS = "split-keys"
    MASK_MODE = "mask-mode"
    AUTOTUNE_CANDIDATE = "autotune-candidate"
    # DVM cannot express a kernel.
    DVM_OPERATION = "dvm-operation"
    DVM_DTYPE = "dvm-dtype"
    DVM_LAYOUT = "dvm-layout"
    DVM_SIZE = "dvm-size"
    DVM_EPILOGUE = "dvm-epilogue"
    DVM_FUSION_DISABLED = "dvm-fusion-disabled"


class Reason(NamedTuple):
    code: ReasonCode
    message: str

    def with_prefix(self, outcome: str) -> "Reason":
        return Reason(self.code, f"{outcome}: {self.message}")

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"
