"""`enable_matmul_fusion`: another name for `torch_npu._inductor.config.dvm_matmul_fusion`.

The value lives there, because that module is part of the cache key and is pinned for the backward pass.
"""

import sys
import types

from .. import config

enable_matmul_fusion: bool


class _DvmConfig(types.ModuleType):
    enable_matmul_fusion = property(  # type: ignore[assignment]
        lambda _: config.dvm_matmul_fusion,
        lambda _, value: setattr(config, "dvm_matmul_fusion", value),
        lambda _: delattr(config, "dvm_matmul_fusion"),  # how `mock.patch.object` restores a value
    )


sys.modules[__name__].__class__ = _DvmConfig
