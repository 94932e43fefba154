"""Whole steps that `transformers`, `timm` and `torch.optim` build from configurations: real widths, few layers.

The family `held_out` is for reporting only. Do not tune the compiler on it.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from ..errors import NpuInductorError
from . import models, modules
from .models import Model
from .workloads import BF16, Workload

TUNED, HELD_OUT = "model", "held_out"
TOLERANCE_FACTOR = 4  # later layers amplify a rounding error, both in eager and compiled


def _import_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise NpuInductorError(f"this workload requires the package {name}: pip install {name}") from error


def _create_workload(
    family: str, name: str, fn: Callable[..., Any], build_inputs: Callable[[], tuple[Any, ...]], **fields: Any
) -> Workload:
    def create_inputs(device: str) -> tuple[Any, ...]:
        with torch.device(device):
            return build_inputs()

    fields = {"backward": True, "compute_dtype": BF16, "tolerance_factor": TOLERANCE_FACTOR} | fields
    return Workload(family, name, fn, create_inputs, is_whole_model=True, **fields)


# Language models.


def _build_transformer(kind: str, head: str = "CausalLM", **settings: Any) -> nn.Module:
    """Dropout is off, because compiled code draws other random numbers than eager."""
    transformers = _import_library("transformers")
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    if head == "CausalLM":
        model.loss_type = "ForCausalLM"  # the default, without the logged warning that breaks GPT-2's graph
    return model.to(BF16).eval()


def _configure_decoder(kind: str, m: Model, layer_count: int = 2, **settings: Any) -> Callable[[], nn.Module]:
    return functools.partial(
        _build_transformer,
        kind,
        num_hidden_layers=layer_count,
        vocab_size=m.vocab_size,
        hidden_size=m.hidden_size,
        intermediate_size=m.ffn_size,
        num_attention_heads=m.head_count,
        num_key_value_heads=m.kv_head_count,
        head_dim=m.head_dim,
        **settings,
    )


def _compute_text_loss(model: nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=labels).loss


def _compute_last_logits(model: nn.Module, tokens: Tensor, _labels: Tensor) -> Tensor:
    return model(input_ids=tokens, logits_to_keep=1).logits


def _create_text_workload(
    family: str, name: str, build_model: Callable[[], nn.Module], batch: int, length: int, training: bool = True
) -> Workload:
    def build_inputs() -> tuple[Any, ...]:
        model = build_model()
        tokens, labels = torch.randint(model.config.vocab_size, (2, batch, length))
        return model, tokens.clone(), labels.masked_fill(torch.arange(length) % 16 == 15, -100)

    fn = _compute_text_loss if training else _compute_last_logits
    return _create_workload(family, name, fn, build_inputs, backward=training)


def _build_head_inputs() -> tuple[Any, ...]:
    m, token_count = models.LLAMA_1B, 16384
    head = nn.Linear(m.hidden_size, m.vocab_size, bias=False, dtype=BF16)
    hidden = torch.randn(token_count, m.hidden_size, dtype=BF16, requires_grad=True)
    return head, hidden, torch.randint(m.vocab_size, (token_count,))


# Image models.


def _compute_image_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """A model whose weights are wider than `images` runs under autocast."""
    uses_autocast = next(model.parameters()).dtype != images.dtype and not images.is_meta
    if not uses_autocast:
        return F.cross_entropy(model(images.to(next(model.parameters()).dtype)).float(), labels)
    with torch.autocast(images.device.type, images.dtype):
        return F.cross_entropy(model(images), labels)


def _create_image_workload(
    family: str, name: str, architecture: str, batch: int, autocast: bool = False, **settings: Any
) -> Workload:
    def build_inputs() -> tuple[Any, ...]:
        model = _import_library("timm").create_model(architecture, **settings)
        images = torch.randn(batch, 224, 224, 3, dtype=BF16).permute(0, 3, 1, 2)
        model = model.to(dtype=torch.float32 if autocast else BF16, memory_format=torch.channels_last)
        return model, images, torch.randint(model.num_classes, (batch,))

    return _create_workload(family, name, _compute_image_loss, build_inputs)


def _build_diffusion_inputs() -> tuple[Any, ...]:
    m, layers = models.DIT, _import_library("timm.models.vision_transformer")
    blocks = [
        modules.DiffusionBlock(
            m.hidden_size,
            layers.Attention(m.hidden_size, m.head_count, qkv_bias=True),
            layers.Mlp(m.hidden_size, m.ffn_size, act_layer=functools.partial(nn.GELU, "tanh")),
        )
        for _ in range(2)
    ]
    latents, noise = (torch.randn(32, 256, m.hidden_size, dtype=BF16) for _ in range(2))
    return nn.ModuleList(blocks).to(BF16), latents, torch.randn(32, m.hidden_size, dtype=BF16), noise


def _compute_diffusion_loss(blocks: nn.ModuleList, latents: Tensor, condition: Tensor, noise: Tensor) -> Tensor:
    for block in blocks:
        latents = block(latents, condition)
    return F.mse_loss(latents.float(), noise.float())


def _build_recommender_inputs() -> tuple[Any, ...]:
    batch, table_count, row_count, dense_count = 8192, 26, 20000, 13
    model = modules.Recommender(dense_count, table_count, row_count, width=128).to(BF16)
    dense, ids = torch.randn(batch, dense_count, dtype=BF16), torch.randint(row_count, (batch, table_count))
    return model, dense, ids, torch.randint(2, (batch,))


def _compute_click_loss(model: nn.Module, dense: Tensor, ids: Tensor, clicks: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(model(dense, ids).float(), clicks.float())


# Optimizers.


def _create_optimizer_workload(
    family: str, name: str, fn: Callable[..., Any], build_model: Callable[[], nn.Module], state_count: int
) -> Workload:
    def build_inputs() -> tuple[Any, ...]:
        with torch.device("meta"):
            shapes = [parameter.shape for parameter in build_model().parameters()]
        parameters, grads = ([torch.randn(shape).mul_(0.02) for shape in shapes] for _ in range(2))
        states = [[torch.rand(shape).mul_(1e-3) for shape in shapes] for _ in range(state_count)]
        return parameters, grads, states, [torch.full((), 10.0) for _ in shapes]

    return _create_workload(family, name, fn, build_inputs, backward=False, compute_dtype=None)


def _clip_gradients(parameters: list[Tensor], grads: list[Tensor]) -> Tensor:
    for parameter, grad in zip(parameters, grads):
        parameter.grad = grad
    return nn.utils.clip_grad_norm_(parameters, 1.0)


def _run_adamw(parameters: list[Tensor], grads: list[Tensor], states: list[list[Tensor]], steps: list[Tensor]) -> Any:
    norm = _clip_gradients(parameters, grads)
    options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.1, "amsgrad": False}
    adamw(parameters, grads, *states, [], steps, foreach=True, capturable=True, maximize=False, **options)
    return norm, parameters, states


def _run_sgd(parameters: list[Tensor], grads: list[Tensor], states: list[list[Tensor]], _steps: list[Tensor]) -> Any:
    norm = _clip_gradients(parameters, grads)
    options = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 1e-4}
    sgd(parameters, grads, *states, foreach=True, nesterov=True, maximize=False, **options)
    return norm, parameters, states


_GPT2 = functools.partial(_build_transformer, "gpt2", n_layer=2)
_LLAMA = _configure_decoder("llama", models.LLAMA_1B, tie_word_embeddings=True)
_MAMBA_SIZES: dict[str, Any] = {
    "hidden_size": 1024,
    "num_heads": 32,
    "n_groups": 1,
    "chunk_size": 64,
    "vocab_size": 50288,
}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": models.QWEN_MOE.ffn_size}
_TEXT_STEPS: list[tuple[Any, ...]] = [
    (TUNED, "gpt2", _GPT2, 8, 1024),
    (TUNED, "llama3", _LLAMA, 2, 2048),
    (TUNED, "llama3_prefill", _configure_decoder("llama", models.LLAMA, 1), 1, 2048, False),
    (TUNED, "llama3_lora", lambda: modules.add_lora_adapters(_LLAMA(), rank=16), 2, 2048),
    (TUNED, "qwen2", _configure_decoder("qwen2", models.QWEN, tie_word_embeddings=True), 4, 2048),
    (TUNED, "gemma2", _configure_decoder("gemma2", models.GEMMA, 1), 2, 2048),
    (TUNED, "bert_mlm", functools.partial(_build_transformer, "bert", "MaskedLM", num_hidden_layers=2), 16, 512),
    (TUNED, "qwen3_moe", _configure_decoder("qwen3_moe", models.QWEN_MOE, 1, **_EXPERTS), 2, 2048),
    (TUNED, "mamba2", functools.partial(_build_transformer, "mamba2", num_hidden_layers=1, **_MAMBA_SIZES), 2, 1024),
    (HELD_OUT, "phi3", _configure_decoder("phi3", models.PHI), 2, 2048),
    (HELD_OUT, "qwen3", _configure_decoder("qwen3", models.QWEN3, 1, tie_word_embeddings=True), 2, 2048),
    (HELD_OUT, "olmoe", functools.partial(_build_transformer, "olmoe", num_hidden_layers=1, num_experts=16), 2, 2048),
    (
        HELD_OUT,
        "t5",
        functools.partial(_build_transformer, "t5", "Seq2SeqLM", num_layers=1, decoder_start_token_id=0),
        16,
        512,
    ),
    (HELD_OUT, "roberta", functools.partial(_build_transformer, "roberta", "MaskedLM", num_hidden_layers=2), 32, 256),
]

LIBRARY_WORKLOADS = [
    *(_create_text_workload(*arguments) for arguments in _TEXT_STEPS),
    _create_workload(TUNED, "lm_head", lambda head, x, y: F.cross_entropy(head(x).float(), y), _build_head_inputs),
    _create_image_workload(TUNED, "vit", "vit_base_patch16_224", 64, depth=2),
    _create_image_workload(TUNED, "resnet18", "resnet18", 128, zero_init_last=False),
    _create_image_workload(TUNED, "convnext", "convnext_tiny", 64, autocast=True, depths=(1, 1, 1, 1)),
    _create_image_workload(TUNED, "efficientvit", "efficientvit_b1", 64, depths=(1, 1, 1, 1, 1)),
    _create_image_workload(HELD_OUT, "swin", "swin_tiny_patch4_window7_224", 64, depths=(2, 2), drop_path_rate=0.0),
    _create_image_workload(HELD_OUT, "mobilenetv3", "mobilenetv3_small_100", 128, autocast=True),
    _create_image_workload(HELD_OUT, "pvt", "pvt_v2_b2", 64, depths=(1, 1, 1, 1)),
    _create_workload(TUNED, "dit", _compute_diffusion_loss, _build_diffusion_inputs),
    _create_workload(TUNED, "dlrm", _compute_click_loss, _build_recommender_inputs),
    _create_optimizer_workload(TUNED, "clip_adamw", _run_adamw, functools.partial(_GPT2, n_layer=8), 2),
    _create_optimizer_workload(
        HELD_OUT, "clip_sgd", _run_sgd, lambda: _import_library("timm").create_model("resnet34"), 1
    ),
]
