"""The errors that this backend raises. Each names its cause and a remedy."""

from collections.abc import Iterable, Sequence


class NpuInductorError(RuntimeError):
    """The base class of this backend's errors."""


class InvalidSetting(NpuInductorError, ValueError):
    def __init__(self, setting: str, value: object, valid_values: Iterable[str]) -> None:
        super().__init__(f"unknown {setting} {value!r}; the valid values are {', '.join(valid_values)}")


class VendorOnlyFeature(NpuInductorError):
    def __init__(self, feature: str) -> None:
        super().__init__(
            f"torch-npu-inductor does not have {feature}. "
            "Set TORCH_NPU_INDUCTOR=vendor to use torch_npu's own backend, which does."
        )


class UnsupportedInstall(NpuInductorError):
    """A required package is missing, or has an unsupported version."""


class SimulationError(NpuInductorError):
    """A kernel did something that is an error on a chip, or that the simulator does not implement."""


class KernelRejected(NpuInductorError):
    def __init__(self, kernel: str, operators: Sequence[str], chip: str, reason: str) -> None:
        super().__init__(
            f"the compiler for {chip} rejected kernel {kernel}, generated from {', '.join(operators)}: {reason}\n"
            f"To run these operators eagerly, set NPU_INDUCTOR_FALLBACK_LIST={','.join(operators)}"
        )
