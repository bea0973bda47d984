"""Presents a pretrained model as a run: the files and the inputs that training would have had."""

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Iterator
from typing import Any

from stackwise import data, interop
from stackwise.base import Layer
from stackwise.config.reports import SeparateBindings
from stackwise.data import Inputs, run_files
from stackwise.data.fields import SetField, StandardizedField, TargetSequenceField
from stackwise.data.fields.base import Json
from stackwise.data.fields.pretrained_text import with_padding
from stackwise.data.presets.images import PREPROCESSING
from stackwise.data.readers.sources import Source
from stackwise.interop.adapters import ADAPTER_FILE, base_and_adapter
from stackwise.interop.families.family import Family, Head
from stackwise.interop.folders import CONFIG_FILE
from stackwise.interop.pretrained import family_in
from stackwise.layers.adapters.quantization import Quantization
from stackwise.storage import as_path, is_url
from stackwise.trained.saved_run import ReadingOptions

_LONGEST_TEXT = 512  # In tokens, for a model that sets no limit.


def is_pretrained(name: str | os.PathLike[str]) -> bool:
    """Tells a pretrained model's folder or name from a run, even one that is missing."""
    path = as_path(name)
    if path.is_dir():
        return any((path / x).exists() for x in (CONFIG_FILE, ADAPTER_FILE))
    return not (
        is_url(path) or len(path.parts) != 2 or path.parent.is_dir() or "runs" in path.parts
    )


class PretrainedRun:
    """Has what `TrainedRun` needs of a `SavedRun`.

    Attributes:
        name: The model's folder, or its name on the Hub.
        family: What its small files describe.
    """

    has_gin_inputs = False

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self.bindings = name, SeparateBindings()
        base, revision, _ = base_and_adapter(name, None)
        self._revision = revision if base == name else None
        self.family = family_in(base, revision=revision)
        self.folder = self.checkpoint = self.family.config.path.parent
        with self.bindings.in_use():
            texts = {name: json.dumps(x) for name, x in self._learned().items()}
        self.files = run_files.RunFiles(texts)

    @property
    def head(self) -> Head:
        """What the model gives. One without a head gives embeddings."""
        return "embedding" if self.family.head == "none" else self.family.head

    def model(self, quantize: Quantization | None, head: Head | None = None) -> Layer:
        """Loads the model in eval mode, by default with its own head."""
        model = interop.from_pretrained(
            self.name, head=head or self.head, revision=self._revision, quantize=quantize
        )
        model.init_signature = self.family.input_signature()  # For summaries and exports.
        return model.with_mode("eval")

    @contextlib.contextmanager
    def reading(
        self, purpose: run_files.Purpose, source: Source | None, options: ReadingOptions
    ) -> Iterator[Inputs]:
        """Yields rows as the model takes them."""
        if source is None:
            raise ValueError("A pretrained model has no held-out data. Pass --data.")
        given: dict[str, Any] = {name: x for name, x in options.items() if x is not None}
        with self.bindings.in_use(), dataclasses.replace(self.files, purpose=purpose).in_use():
            yield self._inputs(source, given)

    def files_to_export(self) -> run_files.RunFiles:
        """Returns those that go with an exported model, and warns if that could be misused."""
        if self.head == "classifier" and self._has_token_types:
            warnings.warn(
                "The exported model takes single texts. For pairs, as a reranker reads, it would "
                "lack their token types: give `interop.export` a signature [batch, 2, length].",
                stacklevel=3,
            )
        if self.head in ("classifier", "token_classifier"):
            return self.files
        return run_files.RunFiles(
            {k: x for k, x in self.files.texts.items() if k != run_files.LABELS}
        )

    @property
    def _has_token_types(self) -> bool:
        return bool(self.family.config.get("type_vocab_size", 1) > 1)

    def _inputs(self, source: Source, options: dict[str, Any]) -> Inputs:
        if self.head == "language_model":
            raise ValueError(f"{self.name} is a language model. Use `stackwise generate`.")
        if self.family.takes == "images":
            return data.image_inputs(source, batch_size=16, **options)
        options["length"] = getattr(self.family, "max_length", _LONGEST_TEXT)
        if self.head == "seq2seq":
            return data.seq2seq_inputs(source, batch_size=8, **options)
        if self.head == "embedding":
            return data.matching_inputs(source, batch_size=32, **options)
        columns = options.get("input_columns", "text")
        is_a_pair = not isinstance(columns, str) and len(columns) > 1
        has_types = is_a_pair and self._has_token_types
        return data.text_classification_inputs(
            source, task="auto", token_types=has_types, **options
        )

    def _learned(self) -> dict[str, Json]:
        """Returns the content of each file that the fields will ask for."""
        if self.family.takes == "images":
            inputs = {PREPROCESSING: interop.load_preprocessing(self.folder)}
        elif self.head in ("seq2seq", "language_model"):
            content = json.loads(interop.load_tokenizer(self.folder).to_str())
            if self.head == "language_model":
                return {run_files.TOKENIZER: content}
            return dict.fromkeys([run_files.TOKENIZER, TargetSequenceField.file_name], content)
        else:
            tokenizer = interop.load_tokenizer(self.folder)
            inputs = {run_files.TOKENIZER: with_padding(tokenizer, interop.pad_id(self.folder))}
        return inputs | _target_file(self.family)


def _target_file(family: Family) -> dict[str, Json]:
    """Reads the labels as transformers' pipelines do. A single output is a number as it stands."""
    config = family.config
    by_id = {int(i): name for i, name in (config.get("id2label") or {}).items()}
    names = [by_id.get(i, f"LABEL_{i}") for i in range(len(by_id) or config.get("num_labels", 2))]
    if family.head == "classifier" and config.get("problem_type") == "multi_label_classification":
        return {SetField.file_name: names}
    if family.head == "classifier" and (
        len(names) == 1 or config.get("problem_type") == "regression"
    ):
        return {
            StandardizedField.file_name: {"mean": [0] * len(names), "deviation": [1] * len(names)}
        }
    return {run_files.LABELS: names}
