"""The `torch_npu` package, when the vendor's is absent or the device is emulated."""

from importlib import metadata

from _torch_npu_inductor.hook import is_emulation_requested


def _autoload() -> None:
    """`import torch` calls this entry point if the vendor's wheel is installed."""


def __getattr__(name: str) -> object:
    if name == "__version__":
        return metadata.version("torch").partition("+")[0]  # the vendor numbers its releases after torch's
    if not is_emulation_requested():
        raise AttributeError(
            f"torch_npu.{name} needs the vendor's torch-npu package; install it, or set TORCH_NPU_EMULATE=1 to emulate"
        )
    message = f"torch_npu.{name} needs an Ascend device; docs/emulator.md lists what the emulator has"
    if not name.startswith("npu_"):
        raise AttributeError(message)

    # Libraries import the vendor's operators whether or not they will call them.
    def raise_not_implemented(*args: object, **kwargs: object) -> None:
        raise NotImplementedError(message)

    return raise_not_implemented


if is_emulation_requested():
    from _torch_npu_inductor.emulator.install import install

    globals().update(install())
