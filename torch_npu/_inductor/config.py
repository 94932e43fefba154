"""The backend's configuration. Each entry is part of the cache key.

An environment variable is read when a graph is compiled. An assignment or `config.patch` overrides it, and assigning
None removes the override.
"""

import sys
from typing import TYPE_CHECKING

from .switches import declare_switch, install_switches

if TYPE_CHECKING:
    from torch.utils._config_typing import *  # noqa: F403

# Operators to run eagerly, separated by commas ("aten.div,aten.add.Tensor"), or "allfallback".
fallback_list: str = declare_switch("NPU_INDUCTOR_FALLBACK_LIST", default="")

# Compare each kernel with a reference as it runs.
check_accuracy: bool = declare_switch("INDUCTOR_ASCEND_CHECK_ACCURACY", default=False)

# Compute independent kernels of equal structure, such as those of a foreach operator, in one launch.
horizontal_fusion: bool = declare_switch("TORCH_NPU_INDUCTOR_HORIZONTAL_FUSION", default=True)

# Under the DVM backend, fuse a matmul with its epilogue. Also exposed as `dvm.config.enable_matmul_fusion`.
dvm_matmul_fusion: bool = declare_switch("INDUCTOR_DVM_ENABLE_MATMUL_FUSION", default=False)

# Compute a wide matmul and its loss in chunks of rows, so that the logits are never whole in memory.
chunk_losses: bool = declare_switch("TORCH_NPU_INDUCTOR_CHUNK_LOSSES", default=True)

# Compile CUDA tensors with this backend too.
compile_cuda: bool = declare_switch("TORCH_NPU_INDUCTOR_CUDA", default=False)

# On the emulator, compile each kernel with the Ascend compiler first, as a device would.
emulator_compiles: bool = declare_switch("TORCH_NPU_EMULATE_COMPILE", default=True)

# torch-npu 2.15 renames the `npu_backend` option to "npu.npu_backend", which torch looks up in this module.
npu_backend: str = ""


class npugraph_trees:  # noqa: N801 - the name that torch_npu's graph capture reads
    disable_cpu_input_check: bool = False


install_switches(sys.modules[__name__])
