"""T5 and Flan-T5."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.interop.families.family import Config, Family, Head
from stackwise.interop.families.mapping import Entry, Tensor, linear
from stackwise.storage import is_file

_ENCODER_ONLY = "T5EncoderModel"
_PROJECTIONS = {"Queries": "q", "Keys": "k", "Values": "v", "Output": "o"}


class T5Family(Family):
    """Loads a `models.T5`, or for the heads 'none' and 'embedding' a `models.T5Encoder`."""

    heads = ("seq2seq", "embedding", "none")
    harmless_settings = ("n_positions",)

    def __init__(self, config: Config, head: Head | None = None) -> None:
        super().__init__(config, head)
        # In older configs, one setting says both whether the head is tied and whether it is scaled.
        config.setdefault("scale_decoder_outputs", self.is_tied)
        # The head, where it is tied; and biases that early files have, but that no T5 has used.
        self.ignored_tensors = ["lm_head.weight", "*.EncDecAttention.relative_attention_bias.*"]
        if self.head != "seq2seq":
            self.ignored_tensors += ["decoder.*"]

    def own_head(self) -> Head:
        return "none" if _ENCODER_ONLY in (self.config.get("architectures") or ()) else "seq2seq"

    @property
    def max_length(self) -> int:
        """The length of the texts that the model was trained on. Longer ones work, if less well."""
        return int(self.config.get("n_positions", 512))

    @property
    def is_tied(self) -> bool:
        """Whether the head uses the embedding's table."""
        return self.config.get("tie_word_embeddings") is not False

    @property
    def is_gated(self) -> bool:
        """Whether the feed-forward blocks have a gate."""
        kind = self.config.get("feed_forward_proj", "relu")
        return bool(self.config.get("is_gated_act", kind.startswith("gated-")))

    @property
    def activation(self) -> Callable[[], tl.Layer]:
        """That of the feed-forward blocks. Only with a gate does 'gelu' mean the approximation."""
        kind = self.config.get("feed_forward_proj", "relu")
        default = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        return self.config.activation("dense_act_fn", default=default)

    @property
    def n_decoder_layers(self) -> int:
        """The number of the decoder's blocks."""
        return int(self.config.get("num_decoder_layers") or self.config["num_layers"])

    def tied_tensors(self) -> tuple[str, str] | None:
        is_tied = self.head == "seq2seq" and self.is_tied
        return ("lm_head.weight", "shared.weight") if is_tied else None

    def tensor_name(self, stored_name: str) -> str:
        return "shared.weight" if stored_name.endswith(".embed_tokens.weight") else stored_name

    def config_to_save(self) -> dict[str, Any]:
        architecture = "T5ForConditionalGeneration" if self.head == "seq2seq" else _ENCODER_ONLY
        return super().config_to_save() | {"architectures": [architecture]}

    def build(self, dropout: float) -> tl.Layer:
        config = self.config
        for key in ("pad_token_id", "decoder_start_token_id"):
            config.one_of(key, [0, None], default=0)
        if self.head == "embedding" and is_file(modules := config.path.with_name("modules.json")):
            raise NotImplementedError(
                f"{modules} lists layers of sentence-transformers, which cannot be loaded for T5. "
                "Pass head='none' for the encoder alone."
            )
        settings = {
            "vocab_size": config["vocab_size"],
            "d_model": config["d_model"],
            "d_ff": config["d_ff"],
            "n_heads": config["num_heads"],
            "d_head": config["d_kv"],
            "n_buckets": config.get("relative_attention_num_buckets", 32),
            "max_distance": config.get("relative_attention_max_distance", 128),
            "dropout": dropout,
            "epsilon": config.get("layer_norm_epsilon", 1e-6),
            "ff_activation": self.activation,
            "is_gated": self.is_gated,
        }
        is_scaled = config["scale_decoder_outputs"]
        n_layers, n_decoder_layers = config["num_layers"], self.n_decoder_layers
        if self.head != "seq2seq":
            take_mean = self.head == "embedding"
            return models.T5Encoder(**settings, n_layers=n_layers, take_mean=take_mean)
        return models.T5(
            **settings,
            n_encoder_layers=n_layers,
            n_decoder_layers=n_decoder_layers,
            tie_embeddings=self.is_tied,
            scale_outputs=is_scaled,
            max_inference_length=self.max_length,
        )

    def input_signature(self) -> shapes.Signature:
        ids = shapes.ShapeDtype((1, 1), np.int32)
        return (ids, ids) if self.head == "seq2seq" else ids

    def mapping(self) -> Iterator[Entry]:
        encoder = "T5/1.Encoder" if self.head == "seq2seq" else "T5Encoder/0.Encoder"
        yield Entry(f"{encoder}/*.Embedding_*", Tensor("shared.weight"))
        n_blocks = self.config["num_layers"]
        yield from self._stack(encoder, "encoder", range(3, 3 + n_blocks), ["SelfAttention"])
        if self.head == "seq2seq":
            blocks = range(5, 5 + self.n_decoder_layers)
            attentions = ["SelfAttention", "EncDecAttention"]
            yield from self._stack("T5/3.Decoder", "decoder", blocks, attentions)
            if not self.is_tied:
                yield Entry("T5/*.Head", linear("lm_head", has_bias=False))

    def _stack(
        self, path: str, module: str, blocks: range, attentions: list[str]
    ) -> Iterator[Entry]:
        """Yields the entries of the encoder or the decoder, whose blocks have those indices."""
        biases = f"{module}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        yield Entry(f"{path}/*.DistanceBiases", Tensor(biases))
        for i, block in enumerate(blocks):
            for j, name in enumerate([*attentions, "DenseReluDense"]):
                residual, layer = (
                    f"{path}/{block}.Block/{j}.Residual",
                    f"{module}.block.{i}.layer.{j}",
                )
                yield Entry(f"{residual}/*.RMSNorm", Tensor(f"{layer}.layer_norm.weight"))
                for dense, matrix in self._matrices(name in attentions).items():
                    tensor = linear(f"{layer}.{name}.{matrix}", has_bias=False)
                    yield Entry(f"{residual}/*.{dense}.Dense_*", tensor)
        yield Entry(
            f"{path}/{blocks.stop + 1}.RMSNorm", Tensor(f"{module}.final_layer_norm.weight")
        )

    def _matrices(self, is_attention: bool) -> dict[str, str]:
        """Returns the names of a residual layer's matrices, by a part of their paths."""
        if is_attention:
            return {f"{part}/*": name for part, name in _PROJECTIONS.items()}
        if self.is_gated:
            return {"FeedForward/*/0": "wi_0", "FeedForward/*/1": "wi_1", "FeedForward/3": "wo"}
        return {"FeedForward/0": "wi", "FeedForward/3": "wo"}
