"""Models from `transformers` against the CPU. The fast cases run here, and all of them from ci/models.py."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import transformers
from harness import DEVICE, InFloat64, Run, fresh_compile

from torch_npu._inductor import target
from torch_npu._inductor.accuracy import find_mismatch

# A rounding error early in a deep model is amplified by the later layers, both in eager and compiled.
TOLERANCE_FACTOR = 4
LENGTH = 16
CHANGING_LENGTHS = (9, 14, 21)
SMALL = {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2}
SMALL_TRANSFORMER = {**SMALL, "intermediate_size": 176, "num_attention_heads": 4, "num_key_value_heads": 2}


def create_text_inputs(config, length):
    """Return a batch whose second sequence is padded."""
    tokens = torch.randint(3, config.vocab_size, (2, length))
    mask = torch.arange(length) < torch.tensor([[length], [length - 3]])
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def create_image_inputs(config, length):
    return {"pixel_values": torch.randn(2, 3, 4 * length, 4 * length), "labels": torch.randint(config.num_labels, (2,))}


def create_speech_inputs(config, length):
    tokens = torch.randint(config.vocab_size, (1, length + 1))
    features = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features, "decoder_input_ids": tokens[:, :-1].clone(), "labels": tokens[:, 1:].clone()}


@dataclass
class Model:
    load: Callable
    inputs: Callable = create_text_inputs
    loops_over_tokens: bool = False  # in Python, so that each length is another graph


def create_pretrained_loader(kind, name):
    return lambda: getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def create_config_loader(kind, **sizes):
    return lambda: transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
MODELS = {
    "distilgpt2": Model(create_pretrained_loader("AutoModelForCausalLM", "distilbert/distilgpt2")),
    "gpt2": Model(create_pretrained_loader("AutoModelForCausalLM", "openai-community/gpt2")),
    "bert": Model(create_pretrained_loader("AutoModelForMaskedLM", "google-bert/bert-base-uncased")),
    "resnet-50": Model(
        create_pretrained_loader("AutoModelForImageClassification", "microsoft/resnet-50"), create_image_inputs
    ),
    "whisper-tiny": Model(
        create_pretrained_loader("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"), create_speech_inputs
    ),
    "llama": Model(create_config_loader("llama", **SMALL_TRANSFORMER)),
    "qwen-moe": Model(
        create_config_loader("qwen2_moe", **SMALL_TRANSFORMER, **EXPERTS, shared_expert_intermediate_size=96)
    ),
    "mamba": Model(create_config_loader("mamba", **SMALL, state_size=8), loops_over_tokens=True),
}


def load_model(name, batch_statistics=False):
    """Dropout stays off, since compiled code generates other random numbers than eager."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = MODELS[name].load().eval()
    if isinstance(model, transformers.GPT2LMHeadModel):
        model.loss_type = "ForCausalLM"  # its default, without the logged warning that would break the graph
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train(batch_statistics)
    return model


def run_model_step(model, inputs, training, autocast=None):
    """Return a dict of the logits and, if `training`, the loss, the gradients and the buffers."""
    inputs = {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    if not training:
        del inputs["labels"]
    if hasattr(model.config, "use_cache"):
        inputs["use_cache"] = False
    with torch.set_grad_enabled(training), torch.autocast(model.device.type, autocast, enabled=bool(autocast)):
        output = model(**inputs)
    if not training:
        return {"logits": output.logits}
    model.zero_grad()
    output.loss.backward()
    gradients = {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"logits": output.logits, "loss": output.loss, **gradients, **dict(model.named_buffers())}


def assert_results_match(actual, eager, exact):
    assert exact["logits"].count_nonzero() and actual.keys() == exact.keys()
    messages = {name: find_mismatch(actual[name], eager[name], exact[name], TOLERANCE_FACTOR) for name in exact}
    assert not any(messages.values()), {name: message for name, message in messages.items() if message}


def create_run(calls):
    run = Run(calls, outputs=[], compiled=None, launches=[])
    assert run.get_calls("triton", "dvm"), "no kernel was generated"
    return run


def check_model(name, training=False, autocast=None, lengths=(LENGTH,)):
    """Return the calls of the last compilation, which for several lengths is the one with dynamic shapes."""
    # With statistics of so few pixels, bf16 leaves eager's own gradients meaningless.
    model = load_model(name, batch_statistics=training and not autocast)
    expert_count = getattr(model.config, "num_experts", 0)
    if expert_count and autocast:  # in bf16 two experts' scores can tie, and then either choice is correct
        for layer in model.model.layers:
            layer.mlp.gate.top_k = expert_count
    compiled, exact = copy.deepcopy(model).to(DEVICE), copy.deepcopy(model).double()
    if expert_count:
        exact.set_experts_implementation("eager")  # grouped matmuls take no float64
    eager = model.to(DEVICE) if autocast else model  # the CPU's autocast casts other operators
    compiled.compile(fullgraph=True)
    with fresh_compile() as calls:
        for i, length in enumerate(lengths):
            inputs = MODELS[name].inputs(model.config, length)
            if may_compile := i < 2 or MODELS[name].loops_over_tokens:
                calls.clear()
            with torch.compiler.set_stance("default" if may_compile else "fail_on_recompile"):
                actual = run_model_step(compiled, inputs, training, autocast)
            with InFloat64():
                reference = run_model_step(exact, inputs, training)
            assert_results_match(actual, run_model_step(eager, inputs, training, autocast), reference)
    return create_run(calls)


def check_generation(name, cache):
    """Decode greedily with a "dynamic" or "static" KV `cache`. Return the calls of all compilations."""
    model = load_model(name)
    inputs = {
        key: x.flip(1) for key, x in create_text_inputs(model.config, 8).items() if key != "labels"
    }  # padded on the left

    def generate(model):
        output = model.generate(
            **{key: x.to(model.device) for key, x in inputs.items()},
            max_new_tokens=6,
            do_sample=False,
            pad_token_id=0,
            cache_implementation=cache,
            disable_compile=True,  # its own compilation, of the decoding steps only
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"tokens": output.sequences, "logits": torch.stack(output.logits)}

    compiled = copy.deepcopy(model).to(DEVICE)
    compiled.forward = torch.compile(compiled.forward, fullgraph=True)
    with fresh_compile() as calls:
        actual = generate(compiled)
    eager = generate(model)
    with InFloat64():
        assert_results_match(actual, eager, generate(model.double()))
    return create_run(calls)


def get_operator_names(calls):
    return {operator.removeprefix("aten.") for call in calls for operator in call.operators}


@pytest.mark.parametrize("each_target", ["default", "950"] if target.is_emulated() else ["default"], indirect=True)
def test_pretrained_training_step(each_target):
    run = check_model("distilgpt2", training=True)
    expected = {"native_layer_norm", "native_layer_norm_backward", "tanh", "tanh_backward"}
    expected |= {"_log_softmax", "_log_softmax_backward_data", "nll_loss_forward", "nll_loss_backward"}
    assert expected <= get_operator_names(run.get_calls("triton"))
    assert not run.get_calls("eager")


def test_autocast_with_changing_lengths():
    assert not check_model("llama", autocast=torch.bfloat16, lengths=CHANGING_LENGTHS).get_calls("eager")


def test_generation_with_a_static_cache():
    assert not check_generation("llama", "static").get_calls("eager")


def test_mixture_of_experts():
    assert get_operator_names(check_model("qwen-moe").get_calls("triton")) >= {"_softmax", "silu", "cumsum"}
