"""Runs vLLM's compilation backend over a small Qwen3 with vllm-ascend's layers, and counts the device calls.

    python benchmarks/vllm_qwen3.py    # on the stand-in CANN, with vllm and vllm-ascend installed

It builds the model without vLLM's engine, and runs it as vLLM's memory profiling does: with no KV cache.
"""

import sys
import tempfile
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import Platform, current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from torch_npu._inductor.runtime.device_calls import count_device_calls

SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}


def enable_inductor():
    """Apply the change that docs/serving.md describes."""
    platform_class = type(current_platform)
    platform_class.pass_key = Platform.pass_key
    platform_class.get_pass_manager_cls = Platform.get_pass_manager_cls
    FixFunctionalizationPass.__call__ = lambda self, graph: None


def omit_linear_attention():
    """vllm-ascend imports the kernels of Qwen3.5's linear attention from `fla_npu`. Qwen3 never calls them."""
    for name in ("fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"):
        sys.modules[name] = mock.MagicMock(__spec__=ModuleSpec(name, None))
    sys.modules["vllm_ascend.patch.worker.patch_qwen3_5"] = SimpleNamespace(enable_dense_sp=lambda *_: False)


def create_config(directory):
    transformers.Qwen3Config(
        **SIZES, architectures=["Qwen3ForCausalLM"], num_hidden_layers=2, vocab_size=4096, max_position_embeddings=1024
    ).save_pretrained(directory)
    return EngineArgs(
        model=directory,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        load_format="dummy",
        max_model_len=256,
        compilation_config={"backend": "inductor", "cudagraph_mode": "PIECEWISE", "custom_ops": ["none"]},
    ).create_engine_config()


def create_model(config, directory):
    import vllm_ascend.ops  # noqa: F401  (it needs the platform's patches, which `create_config` loads)
    from vllm_ascend.distributed.parallel_state import init_ascend_model_parallel
    from vllm_ascend.utils import register_ascend_customop

    register_ascend_customop(config)
    init_distributed_environment(1, 0, f"file://{directory}/store", 0, "gloo")
    initialize_model_parallel(1, 1)
    init_ascend_model_parallel(config.parallel_config)
    with set_default_torch_dtype(torch.bfloat16), torch.device("npu"):
        return initialize_model(config)


def count_calls(model, config, token_count, is_compiled):
    from vllm_ascend.ascend_forward_context import set_ascend_forward_context

    tokens, positions = (torch.zeros(token_count, dtype=dtype).npu() for dtype in (torch.int32, torch.int64))
    with set_ascend_forward_context(None, config, num_tokens=token_count, skip_compiled=not is_compiled):
        model(tokens, positions)
        return count_device_calls(lambda: model(tokens, positions))


def main():
    torch.npu.set_device(0)
    omit_linear_attention()
    enable_inductor()
    with tempfile.TemporaryDirectory() as directory:
        config = create_config(directory)
        with set_current_vllm_config(config), torch.no_grad():
            model = create_model(config, directory)
            for token_count, is_compiled in (16, False), (64, True), (16, True):
                calls = count_calls(model, config, token_count, is_compiled)
                print(f"{token_count} tokens, {'compiled' if is_compiled else 'eager'}: {calls.total} calls, {calls}")


if __name__ == "__main__":
    main()
