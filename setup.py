"""Installs torch_npu/ under a private name, so that no file of the vendor's package is ever overwritten."""

from pathlib import Path

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

PRIVATE_NAME = "_torch_npu_inductor"


class BuildWithImportHook(build_py):
    """Adds the .pth file that installs the import hook whenever Python starts."""

    def run(self) -> None:
        super().run()
        # An editable wheel discards build_lib, and is packed from install_lib instead.
        root = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        (root / "torch_npu_inductor.pth").write_text(f"import {PRIVATE_NAME}.hook; {PRIVATE_NAME}.hook.install()\n")


subpackages = find_namespace_packages("torch_npu", exclude=["*__pycache__"])
setup(
    packages=[PRIVATE_NAME, *(f"{PRIVATE_NAME}.{name}" for name in subpackages)],
    package_dir={PRIVATE_NAME: "torch_npu"},
    package_data={"": ["*.html", "*.css", "*.js"]},
    cmdclass={"build_py": BuildWithImportHook},
)
