"""Llama, and its variants Mistral and Qwen2."""

import math
from collections.abc import Iterator

import numpy as np

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.interop.families.family import Config, Family
from stackwise.interop.families.mapping import Entry, Tensor, linear
from stackwise.layers.attention.grouped import rotary_rates


class LlamaFamily(Family):
    """Loads a `models.Llama`."""

    optional_prefix = "model."
    # The rotary rates, which the config determines; and the head, where it is tied.
    ignored_tensors = ("*.inv_freq", "lm_head.weight")

    @property
    def is_tied(self) -> bool:
        """Whether the head uses the embedding's table."""
        return bool(self.config.get("tie_word_embeddings", False))

    @property
    def biases(self) -> list[str]:
        """The projections that have a bias, as `models.Llama` names them."""
        if self.config.get("mlp_bias", False):
            return [*self.attention_biases, "ff"]
        return self.attention_biases

    @property
    def attention_biases(self) -> list[str]:
        """Those of `biases` that belong to attention."""
        return ["qkv", "output"] if self.config.get("attention_bias", False) else []

    @property
    def has_sliding_window(self) -> bool:
        """Whether the setting `sliding_window` applies."""
        return bool(self.config.get("use_sliding_window", False))

    @property
    def max_len(self) -> int:
        """The longest sequence. It fits in any sliding window, so that attention stays global."""
        n_positions: int = self.config.get("max_position_embeddings", 2048)
        window: int | None = self.config.get("sliding_window", 4096)
        return min(n_positions, window) if self.has_sliding_window and window else n_positions

    def build(self, dropout: float) -> tl.Layer:
        config = self.config
        n_heads = config["num_attention_heads"]
        d_head = config.get("head_dim") or config["hidden_size"] // n_heads
        rotary_base, rotary_slowdowns = _rotary_base_and_slowdowns(config, d_head)
        return models.Llama(
            config["vocab_size"],
            d_model=config["hidden_size"],
            d_ff=config["intermediate_size"],
            n_layers=config["num_hidden_layers"],
            n_heads=n_heads,
            n_kv_heads=config.get("num_key_value_heads") or n_heads,
            d_head=d_head,
            max_len=self.max_len,
            dropout=dropout,
            epsilon=config.get("rms_norm_eps", 1e-6),
            rotary_base=rotary_base,
            rotary_slowdowns=rotary_slowdowns,
            biases=self.biases,
            ff_activation=config.activation("hidden_act", default="silu"),
            tie_embeddings=self.is_tied,
        )

    def input_signature(self) -> shapes.Signature:
        return shapes.ShapeDtype((1, 1), np.int32)

    def mapping(self) -> Iterator[Entry]:
        n_blocks = self.config["num_hidden_layers"]
        yield Entry("Llama/0.Embedding_*", Tensor("model.embed_tokens.weight"))
        for i in range(n_blocks):
            block, module = f"Llama/{1 + i}.Block", f"model.layers.{i}"
            yield from self.attention_mapping(f"{block}/0.Residual", module)
            yield from self.feed_forward_mapping(f"{block}/1.Residual", module)
        yield Entry(f"Llama/{1 + n_blocks}.RMSNorm", Tensor("model.norm.weight"))
        if not self.is_tied:
            yield Entry("Llama/*.Head", linear("lm_head", has_bias=False))

    def attention_mapping(self, path: str, module: str) -> list[Entry]:
        """Returns the entries for the first half of a block."""
        attention = f"{module}.self_attn"
        qkv_bias, output_bias = "qkv" in self.biases, "output" in self.biases
        return [
            Entry(f"{path}/*.Serial/0.RMSNorm", Tensor(f"{module}.input_layernorm.weight")),
            Entry(f"{path}/*.Queries/0.Dense_*", linear(f"{attention}.q_proj", qkv_bias)),
            Entry(f"{path}/*.Keys/0.Dense_*", linear(f"{attention}.k_proj", qkv_bias)),
            Entry(f"{path}/*.Values/0.Dense_*", linear(f"{attention}.v_proj", qkv_bias)),
            Entry(f"{path}/*.Output/1.Dense_*", linear(f"{attention}.o_proj", output_bias)),
        ]

    def feed_forward_mapping(self, path: str, module: str) -> list[Entry]:
        """Returns the entries for the second half of a block."""
        gated, has_bias = f"{path}/*.GatedFeedForward", "ff" in self.biases
        return [
            Entry(f"{path}/*.RMSNorm", Tensor(f"{module}.post_attention_layernorm.weight")),
            Entry(f"{gated}/0.Branch/*/0.Dense_*", linear(f"{module}.mlp.gate_proj", has_bias)),
            Entry(f"{gated}/0.Branch/*/1.Dense_*", linear(f"{module}.mlp.up_proj", has_bias)),
            Entry(f"{gated}/2.Dense_*", linear(f"{module}.mlp.down_proj", has_bias)),
        ]


class MistralFamily(LlamaFamily):
    """Llama with a sliding window, unless `sliding_window` is null."""

    @property
    def has_sliding_window(self) -> bool:
        return True


class Qwen2Family(LlamaFamily):
    """Llama with biases on the queries, keys and values."""

    @property
    def attention_biases(self) -> list[str]:
        return ["qkv"]


def _rotary_base_and_slowdowns(config: Config, d_head: int) -> tuple[float, list[float]]:
    """Returns those two arguments of `RotaryPositions`."""
    # Configs have the rotary settings at the top level, in one of two sections, or in both places.
    section = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rotary = Config(config | section, config.path)
    rotary.one_of("partial_rotary_factor", [1], default=1)
    base = rotary.get("rope_theta", 10000.0)
    scaling = rotary.one_of(
        "rope_type", ["default", "linear", "llama3"], default=rotary.get("type", "default")
    )
    if scaling == "default":
        return base, [1.0]
    if scaling == "linear":
        return base, [rotary["factor"]]
    # Llama 3 keeps the rate of the pairs of features that turn often within the original context,
    # slows those that turn seldom by `factor`, and interpolates in between.
    rates = rotary_rates(base, d_head)
    n_turns = rates * rotary["original_max_position_embeddings"] / (2 * math.pi)
    bounds = [rotary["low_freq_factor"], rotary["high_freq_factor"]]
    relative_rates = np.interp(n_turns, bounds, [1 / rotary["factor"], 1])
    return base, (1 / relative_rates).tolist()
