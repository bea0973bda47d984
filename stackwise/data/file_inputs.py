"""`Inputs` that come with what is needed to read a model's results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stackwise.data import run_files
from stackwise.data.bpe import Tokenizer
from stackwise.data.fields import Field, Prediction
from stackwise.data.inputs import Inputs, StreamMaker
from stackwise.data.streams.positions import Example


class FileInputs(Inputs):
    """What `text_inputs`, `text_classification_inputs` and `array_inputs` return.

    Attributes:
        tokenizer: A `tokenizers.Tokenizer`, or None.
        label_names: The name of each category by its id, or None.
        files: What a run must keep to read other data in the same way.
        cells: In prediction, the cells of each row of `eval_stream`, by column.
    """

    def __init__(
        self,
        train_stream: StreamMaker,
        eval_batches: Sequence[Example],
        files: run_files.RunFiles,
        tokenizer: Tokenizer | None = None,
        *,
        target: Field[Any] | None = None,
        cells: Sequence[dict[str, Any]] = (),
    ) -> None:
        super().__init__(train_stream, lambda _: eval_batches)
        self.tokenizer = tokenizer
        self.label_names: list[str] | None = files.value(run_files.LABELS)
        self.files = files
        self.cells = cells
        self._target = target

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
        if self._target is None:
            raise ValueError(
                "These inputs have no labels to predict. `decode` needs those of "
                "`text_classification_inputs` or `array_inputs`."
            )
        return self._target.decode(np.asarray(outputs))

    def save_to(self, folder: str | os.PathLike[str]) -> None:
        """Writes `tokenizer.json`, `labels.json` and `columns.json`, where it has them."""
        run_files.write_files(self.files.texts, Path(folder).expanduser())


def require_positive(**sizes: int) -> None:
    """Refuses any of the named arguments that is no positive integer."""
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer; got {size!r}.")
