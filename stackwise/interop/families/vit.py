"""ViT, and its variant DINOv2."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stackwise import layers as tl
from stackwise import models
from stackwise.interop.families.images import BACKBONE_SETTINGS, KERNEL, ImageFamily
from stackwise.interop.families.mapping import (
    TRANSPOSED,
    Entry,
    Part,
    Tensor,
    Transform,
    linear,
    weight_and_bias,
)

_TOKEN = Transform(np.ravel, lambda x: x[None, None])
_POSITIONS = Transform(lambda x: x.squeeze(0), lambda x: x[None])


class ViTFamily(ImageFamily):
    """Loads a `models.ViT`."""

    name, image_processor, optional_prefix = "ViT", "ViTImageProcessor", "vit."
    # Of transformers' heads, none uses the pooler, and only masked images need the decoder.
    harmless_settings: Sequence[str] = ("encoder_stride", "pooler_act", "pooler_output_size")
    ignored_tensors = ("classifier.*", "decoder.*", "embeddings.mask_token", "pooler.*")

    @property
    def image_size(self) -> tuple[int, int]:
        return self._pair("image_size", default=224)

    def build(self, dropout: float) -> tl.Layer:
        config = self.config
        return models.ViT(
            **self._common_arguments(dropout),
            patch_size=self._pair("patch_size", default=16),
            d_ff=config["intermediate_size"],
            epsilon=config.get("layer_norm_eps", 1e-12),
            ff_activation=config.activation("hidden_act", default="gelu"),
        )

    def mapping(self) -> Iterator[Entry]:
        n_blocks, embeddings = self.config["num_hidden_layers"], f"{self.prefix}embeddings"
        patches = f"{embeddings}.patch_embeddings.projection"
        token = Tensor(f"{embeddings}.cls_token", _TOKEN)
        positions = Tensor(f"{embeddings}.position_embeddings", _POSITIONS)
        yield Entry("*/0.Conv", (Tensor(f"{patches}.weight", KERNEL), Tensor(f"{patches}.bias")))
        yield Entry("*/1.PatchSequence", (token, positions))
        for i in range(n_blocks):
            block, module = f"*/{3 + i}.Block", f"{self.prefix}encoder.layer.{i}"
            yield from self._attention(f"{block}/0.Residual", f"{module}.attention")
            yield from self._rest_of_block(f"{block}/0.Residual", f"{block}/1.Residual", module)
        yield Entry(f"*/{3 + n_blocks}.LayerNorm", weight_and_bias(f"{self.prefix}layernorm"))
        if self.head == "classifier":
            yield Entry("*.Head", linear("classifier", has_bias=True))

    def _common_arguments(self, dropout: float) -> dict[str, Any]:
        config = self.config
        d_model, n_heads = config["hidden_size"], config["num_attention_heads"]
        config.one_of("head_dim", [d_model // n_heads], default=d_model // n_heads)
        head, n_classes = self.head_arguments()
        return {
            "n_classes": n_classes,
            "head": head,
            "image_size": self._pair("image_size", default=224),
            "d_model": d_model,
            "n_layers": config["num_hidden_layers"],
            "n_heads": n_heads,
            "qkv_bias": config.get("qkv_bias", True),
            "dropout": dropout,
        }

    def _pair(self, key: str, *, default: int) -> tuple[int, int]:
        height, width = np.broadcast_to(self.config.get(key, default), 2).tolist()
        return height, width

    def _attention(self, path: str, module: str) -> list[Entry]:
        has_bias = self.config.get("qkv_bias", True)
        return [
            Entry(f"{path}/*.Queries/0.Dense_*", linear(f"{module}.attention.query", has_bias)),
            Entry(f"{path}/*.Keys/0.Dense_*", linear(f"{module}.attention.key", has_bias)),
            Entry(f"{path}/*.Values/0.Dense_*", linear(f"{module}.attention.value", has_bias)),
            Entry(f"{path}/*.Output/0.Dense_*", linear(f"{module}.output.dense", has_bias=True)),
        ]

    def _rest_of_block(self, first: str, second: str, module: str) -> Iterator[Entry]:
        """Yields all entries but attention's, given the paths of the block's halves."""
        dense = f"{second}/*.FeedForward"
        yield Entry(f"{first}/*.LayerNorm", weight_and_bias(f"{module}.layernorm_before"))
        yield Entry(f"{second}/*.LayerNorm", weight_and_bias(f"{module}.layernorm_after"))
        yield Entry(f"{dense}/0.Dense_*", linear(f"{module}.intermediate.dense", has_bias=True))
        yield Entry(f"{dense}/2.Dense_*", linear(f"{module}.output.dense", has_bias=True))


class DINOv2Family(ViTFamily):
    """Loads a `models.DINOv2`."""

    name, image_processor, optional_prefix = "Dinov2", "BitImageProcessor", "dinov2."
    harmless_settings = (
        *BACKBONE_SETTINGS,
        "apply_layernorm",
        "drop_path_rate",
        "layerscale_value",
        "reshape_hidden_states",
        "use_mask_token",
    )

    @property
    def image_size(self) -> tuple[int, int]:
        """16 by 16 patches, as its image processor gives. The positions are for larger images."""
        height, width = self._pair("patch_size", default=14)
        return 16 * height, 16 * width

    @property
    def is_gated(self) -> bool:
        """Whether the feed-forward layers are SwiGLU."""
        return bool(self.config.get("use_swiglu_ffn", False))

    def build(self, dropout: float) -> tl.Layer:
        config = self.config
        d_ff = int(config["hidden_size"] * config.get("mlp_ratio", 4))
        activation = config.activation("hidden_act", default="gelu")
        if self.is_gated:  # Three matrices take the place of two, at a multiple of 8 units.
            d_ff, activation = (2 * d_ff // 3 + 7) // 8 * 8, tl.Swish
        return models.DINOv2(
            **self._common_arguments(dropout),
            patch_size=self._pair("patch_size", default=14),
            d_ff=d_ff,
            epsilon=config.get("layer_norm_eps", 1e-6),
            ff_activation=activation,
            is_gated=self.is_gated,
        )

    def config_to_save(self) -> dict[str, Any]:
        return super().config_to_save() | {"use_mask_token": False}  # Only pretraining needs it.

    def _rest_of_block(self, first: str, second: str, module: str) -> Iterator[Entry]:
        for i, half in enumerate((first, second), start=1):
            yield Entry(f"{half}/*.LayerNorm", weight_and_bias(f"{module}.norm{i}"))
            yield Entry(f"{half}/*.LayerScale", Tensor(f"{module}.layer_scale{i}.lambda1"))
        dense, mlp = f"{second}/*FeedForward", f"{module}.mlp"
        if not self.is_gated:
            yield Entry(f"{dense}/0.Dense_*", linear(f"{mlp}.fc1", has_bias=True))
            yield Entry(f"{dense}/2.Dense_*", linear(f"{mlp}.fc2", has_bias=True))
            return
        for i in range(2):  # The gate and the layer that it multiplies are halves of one module.
            part = Part(i, of=2, axis=0)
            matrix = Tensor(f"{mlp}.weights_in.weight", TRANSPOSED, part)
            bias = Tensor(f"{mlp}.weights_in.bias", part=part)
            yield Entry(f"{dense}/0.Branch/*/{i}.Dense_*", (matrix, bias))
        yield Entry(f"{dense}/2.Dense_*", linear(f"{mlp}.weights_out", has_bias=True))
