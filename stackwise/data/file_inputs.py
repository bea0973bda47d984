"""`Inputs` that come with what is needed to read a model's results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stackwise.data import run_files
from stackwise.data.inputs import Inputs, StreamMaker
from stackwise.data.streams.positions import Example


class FileInputs(Inputs):
    """What `text_inputs`, `text_classification_inputs` and `array_inputs` return.

    Attributes:
        tokenizer: A `tokenizers.Tokenizer`, or None.
        label_names: The name of each category by its id, or None.
    """

    def __init__(
        self,
        train_stream: StreamMaker,
        eval_batches: Sequence[Example],
        files: run_files.RunFiles,
        tokenizer: Any = None,
    ) -> None:
        super().__init__(train_stream, lambda _: eval_batches)
        self.tokenizer = tokenizer
        self.label_names: list[str] | None = files.value(run_files.LABELS)
        self.files = files
        self.cells: Sequence[dict[str, Any]] = ()  # Of each example to predict.

    def save_to(self, folder: str | os.PathLike[str]) -> None:
        """Writes `tokenizer.json`, `labels.json` and `columns.json`, where it has them."""
        run_files.write_files(self.files.texts, Path(folder).expanduser())
