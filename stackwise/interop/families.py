"""How Hugging Face's configs and tensors correspond to `GPT2` and `Llama`."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from stackwise import layers as tl
from stackwise import models
from stackwise.layers.attention.grouped import rotary_rates

Config = Mapping[str, Any]

_ACTIVATIONS: dict[str, Callable[[], tl.Layer]] = {
    "gelu": tl.Gelu,
    "gelu_fast": tl.FastGelu,
    "gelu_new": tl.FastGelu,
    "gelu_pytorch_tanh": tl.FastGelu,
    "relu": tl.Relu,
    "silu": tl.Swish,
    "swish": tl.Swish,
}


class Tensor(NamedTuple):
    """Where one array of weights is in the files."""

    name: str
    is_transposed: bool = False
    third: int | None = None  # Which third of the last axis it is.


class Family(NamedTuple):
    """A model without weights, and their tensors in flat order. Files may lack `prefix`."""

    model: tl.Layer
    tensors: list[Tensor]
    prefix: str


def family_of(config: Config, dropout: float) -> Family:
    """Builds what a `config.json` describes, or says which setting is not supported."""
    kind = _one_of(config, "model_type", None, ["gpt2", "llama", "mistral", "qwen2"])
    _one_of(config, "quantization_config", None, [None])
    return _gpt2(config, dropout) if kind == "gpt2" else _llama(config, dropout)


def _one_of(config: Config, key: str, default: Any, supported: list[Any]) -> Any:
    if (value := config.get(key, default)) not in supported:
        raise NotImplementedError(f"{key} is {value!r}, but only {supported} can be loaded.")
    return value


def _dense(name: str, has_bias: bool = True, is_transposed: bool = False) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", is_transposed)
    yield from [Tensor(f"{name}.bias")] * has_bias


def _gpt2(config: Config, dropout: float) -> Family:
    _one_of(config, "scale_attn_weights", True, [True])
    _one_of(config, "scale_attn_by_inverse_layer_idx", False, [False])
    is_tied = config.get("tie_word_embeddings", True)
    activation = _one_of(config, "activation_function", "gelu_new", list(_ACTIVATIONS))
    model = models.GPT2(
        config["vocab_size"],
        d_model=config["n_embd"],
        d_ff=config.get("n_inner") or 4 * config["n_embd"],
        n_layers=config["n_layer"],
        n_heads=config["n_head"],
        max_len=config["n_positions"],
        dropout=dropout,
        epsilon=config.get("layer_norm_epsilon", 1e-5),
        ff_activation=_ACTIVATIONS[activation],
        tie_embeddings=is_tied,
    )
    tensors = [Tensor("transformer.wte.weight"), Tensor("transformer.wpe.weight")]
    for block in (f"transformer.h.{i}" for i in range(config["n_layer"])):
        tensors += _dense(f"{block}.ln_1")
        tensors += (x._replace(third=i) for i in range(3) for x in _dense(f"{block}.attn.c_attn"))
        for name in ("attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"):
            tensors += _dense(f"{block}.{name}")
    tensors += [*_dense("transformer.ln_f"), *[Tensor("lm_head.weight", True)] * (not is_tied)]
    return Family(model, tensors, "transformer.")


def _llama(config: Config, dropout: float) -> Family:
    kind, n_heads = config["model_type"], config["num_attention_heads"]
    d_head = config.get("head_dim") or config["hidden_size"] // n_heads
    rotary = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
    _one_of(rotary, "partial_rotary_factor", 1, [1])
    base = rotary.get("rope_theta", 10000.0)
    biases = ["qkv"] if kind == "qwen2" else ["qkv", "output"] * config.get("attention_bias", False)
    biases += ["ff"] * config.get("mlp_bias", False)
    is_tied = config.get("tie_word_embeddings", False)
    # Within a sliding window, attention is the usual one; so that is the longest sequence.
    slides = kind == "mistral" or config.get("use_sliding_window")
    window = (slides and config.get("sliding_window", 4096)) or sys.maxsize
    model = models.Llama(
        config["vocab_size"],
        d_model=config["hidden_size"],
        d_ff=config["intermediate_size"],
        n_layers=config["num_hidden_layers"],
        n_heads=n_heads,
        n_kv_heads=config.get("num_key_value_heads") or n_heads,
        d_head=d_head,
        max_len=min(config.get("max_position_embeddings", 2048), window),
        dropout=dropout,
        epsilon=config.get("rms_norm_eps", 1e-6),
        rotary_base=base,
        rotary_slowdowns=_slowdowns(rotary, rotary_rates(base, d_head)),
        biases=biases,
        ff_activation=_ACTIVATIONS[_one_of(config, "hidden_act", "silu", list(_ACTIVATIONS))],
        tie_embeddings=is_tied,
    )
    tensors = [Tensor("model.embed_tokens.weight")]
    for block in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        tensors.append(Tensor(f"{block}.input_layernorm.weight"))
        for name, group in zip("qkvo", ["qkv", "qkv", "qkv", "output"], strict=True):
            tensors += _dense(f"{block}.self_attn.{name}_proj", group in biases, True)
        tensors.append(Tensor(f"{block}.post_attention_layernorm.weight"))
        for name in ("gate", "up", "down"):
            tensors += _dense(f"{block}.mlp.{name}_proj", "ff" in biases, True)
    tensors += [Tensor("model.norm.weight"), *[Tensor("lm_head.weight", True)] * (not is_tied)]
    return Family(model, tensors, "model.")


def _slowdowns(rotary: Config, rates: np.ndarray) -> list[float]:
    kind = _one_of(
        rotary, "rope_type", rotary.get("type", "default"), ["default", "linear", "llama3"]
    )
    if kind != "llama3":
        return [rotary["factor"] if kind == "linear" else 1.0]
    # Pairs that turn often within the first context keep their rate, and slow ones are slowed.
    n_turns = rates * rotary["original_max_position_embeddings"] / (2 * math.pi)
    bounds = [rotary["low_freq_factor"], rotary["high_freq_factor"]]
    return list((1 / np.interp(n_turns, bounds, [1 / rotary["factor"], 1])).tolist())
