"""Llama, and its variants Mistral, Qwen2 and Qwen3."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from stackwise import layers as tl
from stackwise import models
from stackwise.interop.families.decoders import DecoderFamily
from stackwise.interop.families.family import Config
from stackwise.interop.families.mapping import Entry, Tensor, linear
from stackwise.layers.attention.grouped import rotary_rates

_FULL, _SLIDING = "full_attention", "sliding_attention"


class LlamaFamily(DecoderFamily):
    """Loads a `models.Llama`.

    Attributes:
        defaults: For the sizes that a config may leave out.
        has_head_norms: Whether each head's queries and keys are normalised.
    """

    name = "Llama"
    table = "model.embed_tokens.weight"
    optional_prefix = "model."
    # The rotary rates, which the config determines; and the head, where it is not needed.
    ignored_tensors = ("*.inv_freq", "lm_head.weight")
    harmless_settings = ("is_decoder", "max_sequence_length")
    defaults: ClassVar[Mapping[str, int]] = {"max_position_embeddings": 2048}
    has_head_norms = False

    @property
    def biases(self) -> list[str]:
        """The projections that have a bias, as `models.Llama` names them."""
        return [*self._attention_biases(), *(["ff"] if self.config.get("mlp_bias") else [])]

    def _attention_biases(self) -> list[str]:
        return ["qkv", "output"] if self.config.get("attention_bias") else []

    @property
    def window(self) -> int | None:
        """How many positions the layers with a sliding window see, if there are any."""
        return None

    @property
    def max_len(self) -> int:
        """The longest sequence. It fits in any sliding window, so that attention stays global."""
        n_positions: int = self._size("max_position_embeddings")
        return min(n_positions, self.window or n_positions)

    def _size(self, key: str) -> Any:
        return self.config.get(key, self.defaults.get(key))

    def _has_sliding_layers(self, *, default: bool) -> bool:
        """Tells what `layer_types` says, or else `default`."""
        types = self.config.get("layer_types")
        if unknown := set(types or ()) - {_FULL, _SLIDING}:
            raise NotImplementedError(
                f"layer_types has {min(unknown)!r}, but only {[_FULL, _SLIDING]} can be loaded."
            )
        return default if types is None else _SLIDING in types

    def language_model(self, dropout: float) -> tl.Layer:
        config = self.config
        n_heads = config["num_attention_heads"]
        d_head = self._size("head_dim") or config["hidden_size"] // n_heads
        rotary_base, rotary_slowdowns = _rotary_base_and_slowdowns(
            config, d_head, self._size("max_position_embeddings")
        )
        return models.Llama(
            config["vocab_size"],
            d_model=config["hidden_size"],
            d_ff=config["intermediate_size"],
            n_layers=config["num_hidden_layers"],
            n_heads=n_heads,
            n_kv_heads=self._size("num_key_value_heads") or n_heads,
            d_head=d_head,
            max_len=self.max_len,
            dropout=dropout,
            epsilon=config.get("rms_norm_eps", 1e-6),
            rotary_base=rotary_base,
            rotary_slowdowns=rotary_slowdowns,
            biases=self.biases,
            has_head_norms=self.has_head_norms,
            ff_activation=config.activation("hidden_act", default="silu"),
            tie_embeddings=self.is_tied,
        )

    def mapping(self) -> Iterator[Entry]:
        n_blocks = self.config["num_hidden_layers"]
        yield Entry("Llama/0.Embedding_*", Tensor(self.table))
        for i in range(n_blocks):
            block, module = f"Llama/{1 + i}.Block", f"model.layers.{i}"
            yield from self.attention_mapping(f"{block}/0.Residual", module)
            yield from self.feed_forward_mapping(f"{block}/1.Residual", module)
        yield Entry(f"Llama/{1 + n_blocks}.RMSNorm", Tensor("model.norm.weight"))
        if self.has_own_head:
            yield Entry("Llama/*.Head", linear("lm_head", has_bias=False))

    def attention_mapping(self, path: str, module: str) -> list[Entry]:
        """Returns the entries for the first half of a block."""
        attention = f"{module}.self_attn"
        qkv_bias, output_bias = "qkv" in self.biases, "output" in self.biases
        head_norms = [
            Entry(f"{path}/*.Queries/2.RMSNorm", Tensor(f"{attention}.q_norm.weight")),
            Entry(f"{path}/*.Keys/2.RMSNorm", Tensor(f"{attention}.k_norm.weight")),
        ]
        return [
            *(head_norms if self.has_head_norms else []),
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
    """Llama without biases, and with a sliding window unless `sliding_window` is null."""

    name = "Mistral"
    defaults: ClassVar[Mapping[str, int]] = {
        "max_position_embeddings": 2**17,
        "num_key_value_heads": 8,
    }

    @property
    def biases(self) -> list[str]:
        return []

    @property
    def window(self) -> int | None:
        window: int | None = self.config.get("sliding_window", 4096)
        return window if self._has_sliding_layers(default=True) else None


class Qwen2Family(LlamaFamily):
    """Llama with biases on the queries, keys and values. Its later layers may have a window."""

    name = "Qwen2"
    defaults: ClassVar[Mapping[str, int]] = {
        "max_position_embeddings": 2**15,
        "num_key_value_heads": 32,
    }

    @property
    def biases(self) -> list[str]:
        return ["qkv"]

    @property
    def window(self) -> int | None:
        config = self.config
        window: int | None = config.get("sliding_window", 4096)
        has_later_layers = config.get("max_window_layers", 28) < config["num_hidden_layers"]
        has_sliding_layers = self._has_sliding_layers(default=has_later_layers)
        return window if config.get("use_sliding_window") and has_sliding_layers else None


class Qwen3Family(Qwen2Family):
    """Qwen2 with norms on the queries and keys, and by default without biases."""

    name = "Qwen3"
    defaults: ClassVar[Mapping[str, int]] = {**Qwen2Family.defaults, "head_dim": 128}
    has_head_norms = True

    @property
    def biases(self) -> list[str]:
        return self._attention_biases()


def _rotary_section(config: Config, n_positions: int) -> Config:
    """Returns the rotary settings, from wherever the config has them.

    The older section, `rope_scaling`, replaces all of `rope_parameters`. The top level fills the
    gaps, but its `original_max_position_embeddings` counts more than a section's.
    """
    older, newer = config.get("rope_scaling"), config.get("rope_parameters")
    settings = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": n_positions,
        **(older or newer or {}),
    }
    if original := config.get("original_max_position_embeddings"):
        settings["original_max_position_embeddings"] = original
    if nested := [key for key, value in settings.items() if isinstance(value, dict)]:
        raise NotImplementedError(
            f"{config.path} has rotary settings for {nested[0]}, but only those that hold for all "
            "layers can be loaded."
        )
    return Config(settings, config.path)


def _rotary_base_and_slowdowns(
    config: Config, d_head: int, n_positions: int
) -> tuple[float, list[float]]:
    """Returns those two arguments of `RotaryPositions`."""
    rotary = _rotary_section(config, n_positions)
    rotary.one_of("partial_rotary_factor", [1, None], default=None)
    base, kinds = rotary["rope_theta"], ["default", "dynamic", "linear", "llama3"]
    scaling = rotary.one_of("rope_type", kinds, default=rotary.get("type", "default"))
    if scaling in ("default", "dynamic"):  # The latter acts only beyond `n_positions`.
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
