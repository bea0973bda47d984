"""BERT, and the encoders that differ from it in little but names: DistilBERT and the RoBERTas."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, cast

import numpy as np

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.interop.families.family import Config, Family, Head
from stackwise.interop.families.mapping import Entry, Tensor, linear, weight_and_bias
from stackwise.interop.families.sentence_transformers import SentenceFiles, settings_in
from stackwise.interop.folders import TOKENIZER_FILE
from stackwise.models.pretrained.bert import EncoderHead

# How the name of transformers' class for each head ends.
_ENDINGS: dict[Head, str] = {
    "none": "Model",
    "embedding": "Model",
    "classifier": "ForSequenceClassification",
    "token_classifier": "ForTokenClassification",
    "masked_lm": "ForMaskedLM",
}
_BODIES: tuple[Head, ...] = ("none", "embedding")  # The heads without weights.
# The paths of a block's layers: its projections, and then its norms.
_PROJECTIONS = (
    "*.Queries/0.Dense_*",
    "*.Keys/0.Dense_*",
    "*.Values/0.Dense_*",
    "*.Output/0.Dense_*",
    "*.FeedForward/0.Dense_*",
    "*.FeedForward/2.Dense_*",
)
_NORMS = ("1.LayerNorm", "3.LayerNorm")


class BertFamily(Family):
    """Loads a `models.BERTEncoder`.

    Attributes:
        stem: How the names of its classes in transformers start.
        default_pad_id: That of a config which names none.
        modules: transformers' names for the blocks and for the layers of the heads.
        projections: Its names for a block's queries, keys, values, output and feed-forward layers.
        norms: Its names for a block's two norms.
    """

    heads = tuple(_ENDINGS)
    optional_prefix = "bert."
    harmless_settings = (
        "directionality",
        "pooler_*",
        "sbert_ce_default_activation_function",  # It comes after the logits.
        "sentence_transformers",
        "sinusoidal_pos_embds",  # The table is in the file either way.
        "tie_weights_",
    )
    # Buffers of constants, and the heads that were not asked for.
    ignored_tensors = (
        "embeddings.position_ids",
        "embeddings.token_type_ids",
        "classifier.*",
        "cls.*",
        "lm_head.*",
        "pooler.*",
        "pre_classifier.*",
        "qa_outputs.*",
        "vocab_*",
    )

    stem = "Bert"
    default_pad_id = 0
    modules: ClassVar[Mapping[str, str]] = {
        "blocks": "encoder.layer",
        "classifier_hidden": "bert.pooler.dense",
        "classifier": "classifier",
        "lm_hidden": "cls.predictions.transform.dense",
        "lm_norm": "cls.predictions.transform.LayerNorm",
        "lm": "cls.predictions.decoder",
        "lm_bias": "cls.predictions",
    }
    projections = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "intermediate.dense",
        "output.dense",
    )
    norms = ("attention.output.LayerNorm", "output.LayerNorm")

    def __init__(self, config: Config, head: Head | None = None) -> None:
        self._sentence_files = SentenceFiles(config.path.parent)
        self._architecture: str | None = (config.get("architectures") or [None])[0]
        super().__init__(config, head)
        # The two classifiers' tensors have the same names, so only this check tells them apart.
        if self._architecture and self.head not in (*_BODIES, self._stored_head()):
            raise ValueError(
                f"{config.path.parent} holds a {self._architecture}, which has no weights for "
                f"head={self.head!r}. To train a new head, load head='none' or head='embedding', "
                "and add a `Dense`."
            )

    def own_head(self) -> Head:
        head = "embedding" if self._sentence_files.embeds else self._stored_head()
        if head is None:
            raise NotImplementedError(
                f"The head of {self._architecture} cannot be loaded. head='none' works, and gives "
                "a vector for each token."
            )
        return head

    def _stored_head(self) -> Head | None:
        """Returns the head that `architectures` names, or None if that is not supported."""
        name = (self._architecture or "Model").replace("ForPreTraining", "ForMaskedLM")
        found = (head for head, ending in _ENDINGS.items() if name.endswith(ending))
        return None if name.endswith("LMHeadModel") else next(found, None)

    @property
    def max_length(self) -> int:
        """The longest input, in tokens."""
        n_usable = int(self.config["max_position_embeddings"]) - self._first_position
        return min(n_usable, self._sentence_files.max_length or n_usable)

    @property
    def _first_position(self) -> int:
        return 0

    @functools.cached_property
    def pad_id(self) -> int:
        """The id that the model masks: that of the tokenizer's padding, or else the config's.

        transformers takes its mask from the tokenizer, so a wrong id in a config goes unnoticed
        there. In the multilingual MiniLMs, the config's is the id that starts each text.
        """
        folder, configured = self.config.path.parent, self._configured_pad_id
        settings = settings_in(folder / "special_tokens_map.json")
        token = (settings | settings_in(folder / "tokenizer_config.json")).get("pad_token")
        if token is None:
            return configured
        text = token["content"] if isinstance(token, dict) else token
        added = settings_in(folder / TOKENIZER_FILE).get("added_tokens", [])
        return next((int(each["id"]) for each in added if each["content"] == text), configured)

    @property
    def _configured_pad_id(self) -> int:
        pad_id = self.config.get("pad_token_id")
        return self.default_pad_id if pad_id is None else int(pad_id)

    @property
    def is_tied(self) -> bool:
        """Whether the head 'masked_lm' uses the table of words."""
        return bool(self.config.get("tie_word_embeddings", True))

    def tied_tensors(self) -> tuple[str, str] | None:
        """Returns the names of the head's matrix and of the table of words, if they are tied."""
        names = f"{self.modules['lm']}.weight", "embeddings.word_embeddings.weight"
        return names if self.head == "masked_lm" and self.is_tied else None

    def tensor_name(self, stored_name: str) -> str:
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", stored_name))

    def config_to_save(self) -> dict[str, Any]:
        return super().config_to_save() | {"architectures": [self.stem + _ENDINGS[self.head]]}

    def build(self, dropout: float) -> tl.Layer:
        config = self.config
        config.one_of("position_embedding_type", ["absolute"], default="absolute")
        config.one_of("is_decoder", [False], default=False)
        config.one_of("add_cross_attention", [False], default=False)
        config.one_of("is_causal", [False, None], default=None)
        return models.BERTEncoder(
            config["vocab_size"],
            head=cast(EncoderHead, self.head),
            n_classes=len(config.get("id2label") or ()) or config.get("num_labels", 2),
            max_len=self.max_length,
            n_positions=config["max_position_embeddings"],
            pad_id=self.pad_id,
            tie_embeddings=self.is_tied,
            dropout=dropout,
            **self._options(),
            **(self._sentence_files.head_options() if self.head == "embedding" else {}),
        )

    def _options(self) -> dict[str, Any]:
        """Returns the arguments of `models.BERTEncoder` in which the families differ."""
        config = self.config
        return {
            "d_model": config["hidden_size"],
            "d_ff": config["intermediate_size"],
            "n_layers": config["num_hidden_layers"],
            "n_heads": config["num_attention_heads"],
            "n_token_types": config.get("type_vocab_size", 2),
            "epsilon": float(config.get("layer_norm_eps", 1e-12)),
            "ff_activation": config.activation("hidden_act", default="gelu"),
        }

    def input_signature(self) -> shapes.Signature:
        return shapes.ShapeDtype((1, 1), np.int32)

    def mapping(self) -> Iterator[Entry]:
        options = self._options()
        prefix = "" if self.head in _BODIES else self.optional_prefix
        tables = {"Words": "word", "Positions": "position"}
        tables |= {"Types": "token_type"} if options["n_token_types"] else {}
        for layer, kind in tables.items():
            table = Tensor(f"{prefix}embeddings.{kind}_embeddings.weight")
            yield Entry(f"BERT/1.*.{layer}/*.Embedding_*", table)
        yield Entry("BERT/1.*.LayerNorm", weight_and_bias(f"{prefix}embeddings.LayerNorm"))
        for i in range(options["n_layers"]):
            block, module = f"BERT/{2 + i}.Block", f"{prefix}{self.modules['blocks']}.{i}"
            for path, name in zip(_PROJECTIONS, self.projections, strict=True):
                yield _dense(f"{block}/{path}", f"{module}.{name}")
            for path, name in zip(_NORMS, self.norms, strict=True):
                yield Entry(f"{block}/{path}", weight_and_bias(f"{module}.{name}"))
        yield from self._head_mapping("BERT/*.Head")

    def _head_mapping(self, head: str) -> Iterator[Entry]:
        modules = self.modules
        if self.head == "classifier":
            yield _dense(f"{head}/1.Dense_*", modules["classifier_hidden"])
            yield _dense(f"{head}/4.Dense_*", modules["classifier"])
        elif self.head == "token_classifier":
            yield _dense(f"{head}/2.Dense_*", "classifier")
        elif self.head == "masked_lm":
            yield _dense(f"{head}/1.Dense_*", modules["lm_hidden"])
            yield Entry(f"{head}/3.LayerNorm", weight_and_bias(modules["lm_norm"]))
            if self.is_tied:
                yield Entry(f"{head}/5.Weights_*", Tensor(f"{modules['lm_bias']}.bias"))
            else:
                yield _dense(f"{head}/4.Dense_*", modules["lm"])


class RobertaFamily(BertFamily):
    """Loads a `models.BERTEncoder` whose positions start after the id of padding."""

    optional_prefix = "roberta."
    stem = "Roberta"
    default_pad_id = 1
    modules: ClassVar[Mapping[str, str]] = {
        "blocks": "encoder.layer",
        "classifier_hidden": "classifier.dense",
        "classifier": "classifier.out_proj",
        "lm_hidden": "lm_head.dense",
        "lm_norm": "lm_head.layer_norm",
        "lm": "lm_head.decoder",
        "lm_bias": "lm_head",
    }

    @property
    def _first_position(self) -> int:
        return self._configured_pad_id + 1

    def _options(self) -> dict[str, Any]:
        if self.pad_id != self._configured_pad_id:
            raise NotImplementedError(
                f"{self.config.path} counts positions from pad_token_id={self._configured_pad_id}, "
                f"but its tokenizer pads with {self.pad_id}. Such a model cannot be loaded."
            )
        activation = tl.Gelu if self.head == "masked_lm" else tl.Tanh
        return super()._options() | {"positions_follow_pad_id": True, "head_activation": activation}


class XLMRobertaFamily(RobertaFamily):
    """Differs from RoBERTa only in its name and its tokenizer."""

    stem = "XLMRoberta"


class DistilBertFamily(BertFamily):
    """Loads a `models.BERTEncoder` without token types."""

    optional_prefix = "distilbert."
    stem = "DistilBert"
    modules: ClassVar[Mapping[str, str]] = {
        "blocks": "transformer.layer",
        "classifier_hidden": "pre_classifier",
        "classifier": "classifier",
        "lm_hidden": "vocab_transform",
        "lm_norm": "vocab_layer_norm",
        "lm": "vocab_projector",
        "lm_bias": "vocab_projector",
    }
    projections = (
        "attention.q_lin",
        "attention.k_lin",
        "attention.v_lin",
        "attention.out_lin",
        "ffn.lin1",
        "ffn.lin2",
    )
    norms = ("sa_layer_norm", "output_layer_norm")

    def _options(self) -> dict[str, Any]:
        config = self.config
        return {
            "d_model": config["dim"],
            "d_ff": config["hidden_dim"],
            "n_layers": config["n_layers"],
            "n_heads": config["n_heads"],
            "n_token_types": 0,
            "epsilon": 1e-12,
            "ff_activation": config.activation("activation", default="gelu"),
            "head_activation": tl.Relu if self.head == "classifier" else None,
        }


def _dense(path: str, module: str) -> Entry:
    return Entry(path, linear(module, has_bias=True))
