"""The loggers of the `TORCH_LOGS` artifacts `npu_ir`, `npu_fusion` and `npu_plans`."""

import logging

from torch._logging import _internal, getArtifactLogger


def _get_artifact_logger(name: str) -> logging.Logger:
    # The import hook registers the artifacts before torch parses TORCH_LOGS. A copy inside torch_npu has no hook.
    if not _internal.log_registry.is_artifact(name):
        _internal.register_artifact(name, "torch-npu-inductor", off_by_default=True)
    return getArtifactLogger("torch._inductor.npu", name)


ir_log, fusion_log, plan_log = map(_get_artifact_logger, ("npu_ir", "npu_fusion", "npu_plans"))
