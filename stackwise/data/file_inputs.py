"""`Inputs` that come with what is needed to read a model's results."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike

from stackwise.data import run_files
from stackwise.data.bpe import Tokenizer, tokenizer_from
from stackwise.data.examples import Examples
from stackwise.data.fields import Prediction
from stackwise.data.fingerprints import Fingerprint, SplitData
from stackwise.data.inputs import Inputs, StreamMaker
from stackwise.data.streams.positions import Example, Position, Resumable, Stream
from stackwise.storage import as_path


class FileInputs(Inputs):
    """What `text_inputs` and the presets, such as `table_inputs`, return.

    Attributes:
        tokenizer: A `tokenizers.Tokenizer`, or None.
        label_names: The name of each category by its id, or None.
        files: What a run must keep to read other data in the same way.
        examples: For a preset, its rows and its fields.
        data: In training, the data behind the streams.
    """

    def __init__(
        self,
        train_stream: StreamMaker,
        eval_batches: Sequence[Example],
        files: run_files.RunFiles,
        tokenizer: Tokenizer | None = None,
        *,
        examples: Examples | None = None,
        data: SplitData | None = None,
    ) -> None:
        super().__init__(train_stream, lambda _: eval_batches)
        self.tokenizer = tokenizer
        self.label_names: list[str] | None = files.value(run_files.LABELS)
        self.files = files
        self.examples = examples
        self.data = data
        if data is not None:
            saved = files.saved_fingerprint(len(files.data))
            files.data.append(data)
            if saved is not None:
                self.go_on_from(saved)

    def train_stream(self, n_devices: int) -> Stream:
        """Returns a stream of training batches, whose position says what data it points into."""
        start = super().train_stream
        if self.data is None:
            return start(n_devices)
        return FingerprintedStream(self, self.data, lambda: cast(Resumable, start(n_devices)))

    def go_on_from(self, saved: Fingerprint) -> None:
        """Takes up the split of a run that has begun, and warns if the data is not that run's."""
        if self.data is not None:
            tokenizer_before = self.files.texts.get(run_files.TOKENIZER)
            self.data.go_on_from(saved)
            if self.files.texts.get(run_files.TOKENIZER) != tokenizer_before:
                self.tokenizer = tokenizer_from(self.files.value(run_files.TOKENIZER))

    def decode(self, outputs: ArrayLike) -> list[Prediction]:
        """Returns a dict for each row of a model's outputs, in the data's own labels and units.

        For categories it has the likeliest label as `prediction`, and its `probability`. For
        regression it has the number as `prediction`, or several as `prediction_0` and so on.

        Args:
            outputs: One batch of the model's first output; for categories, logits or
                log-probabilities `[batch, n_labels]`.

        Raises:
            ValueError: If the outputs hold NaN, or lack one number for each label.
        """
        if self.examples is None:
            raise ValueError(
                "These inputs have no labels to predict. `decode` needs those of a preset, such as "
                "`table_inputs` or `array_inputs`."
            )
        return self.examples.batcher.target.decode(np.asarray(outputs))

    def save_to(self, folder: str | os.PathLike[str]) -> None:
        """Writes `origin.json`, and what the fields have learned, such as `labels.json`."""
        self.files.save_to(as_path(folder))


class FingerprintedStream:
    """The training stream of `FileInputs`. Its position has the fingerprints of what it reads.

    A `Loop` gets only the stream, so this is how it notices other data, and keeps its split.

    Attributes:
        checked_paths: Once a position is set, the paths whose data was compared with the run's.
    """

    def __init__(self, inputs: FileInputs, data: SplitData, start: Callable[[], Resumable]) -> None:
        self._inputs, self._data, self._start = inputs, data, start
        self._batches = start()
        self.checked_paths: list[str] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Example:
        return next(self._batches)

    def get_state(self) -> Position:
        """Returns the position."""
        return self._batches.get_state() | {
            "fingerprint": dataclasses.asdict(self._data.fingerprint),
            "files": self._inputs.files.digests(),
        }

    def set_state(self, state: Position) -> None:
        """Goes to a position; but refuses one from a run with another tokenizer or other labels."""
        saved = Fingerprint.in_position(state)
        self._inputs.go_on_from(saved)  # It comes first, since a tokenizer depends on the split.
        if saved.content is not None:
            self._inputs.files.require_digests(state["files"])
            self.checked_paths = self._data.paths
        self._data.warn_of_another_order(saved)
        self._batches = self._start()
        self._batches.set_state(state)
