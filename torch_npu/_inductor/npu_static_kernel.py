"""torch_npu imports this module when static kernels are switched on."""

from .errors import VendorOnlyFeature


class StaticKernelCompiler:
    def __init__(self) -> None:
        raise VendorOnlyFeature("static kernels")


def uninstall_static_kernel() -> None:
    """Called at exit. None was installed."""
