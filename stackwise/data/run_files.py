"""The JSON files in which a run keeps what it has learned from its data, such as its tokenizer.

Gin builds a run's inputs and its model, and passes them only what the config says. So the files
reach them through a context variable: `RunFiles.in_use` sets it, and `current_files` reads it.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, Self, TypeAlias

from stackwise.checkpoints.files import replacing
from stackwise.config import configurable
from stackwise.data.fields import CategoryField, TextField
from stackwise.data.fields.base import Json
from stackwise.data.fields.registry import field_files_in
from stackwise.text_files import read_lines

Purpose: TypeAlias = Literal["training", "evaluation", "prediction"]

TOKENIZER: str = TextField.file_name
LABELS: str = CategoryField.file_name
COLUMNS = "columns.json"  # The input columns, where the first row of the data decided them.


@dataclasses.dataclass
class RunFiles:
    """A run's files, in memory.

    Attributes:
        texts: The text of each file, by its name.
        purpose: What the data is read for. Only training holds some out, and creates files. In
            prediction the data has no labels.
    """

    texts: dict[str, str] = dataclasses.field(default_factory=dict)
    purpose: Purpose = "training"

    @classmethod
    def saved_in(cls, folder: Path) -> Self:
        """Reads the files that a run folder has."""
        files = cls()
        for path in [*field_files_in(folder), *folder.glob(COLUMNS)]:
            text = "".join(read_lines(path))
            try:
                json.loads(text)
            except json.JSONDecodeError as error:
                raise ValueError(f"{path} is damaged ({error}). Restore it.") from error
            files.texts[path.name] = text
        return files

    def value(self, name: str) -> Json:
        """Returns a file's content, or None if there is no such file."""
        return json.loads(self.texts[name]) if name in self.texts else None

    def get_or_create(self, name: str, create: Callable[[], Json]) -> Json:
        """Returns a file's content. If the run has no such file yet, `create` gives the content."""
        if name not in self.texts:
            if self.purpose != "training":
                raise FileNotFoundError(f"The run folder lacks its {name}. Restore it.")
            self.texts[name] = json.dumps(create(), ensure_ascii=False) + "\n"
        return self.value(name)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Gives these files to the inputs and the models that are made in a `with` block."""
        token = _current_files.set(self)
        try:
            yield
        finally:
            _current_files.reset(token)


_current_files: ContextVar[RunFiles | None] = ContextVar("run_files", default=None)


def current_files() -> RunFiles:
    """Returns the files that are in use, or else new ones."""
    return _current_files.get() or RunFiles()


def write_files(texts: Mapping[str, str], folder: Path) -> None:
    """Writes each file atomically."""
    for name, text in texts.items():
        with replacing(folder / name) as partial:
            partial.write_text(text, encoding="utf-8")


@configurable("trax.data")
def n_labels() -> int:
    """Returns the number of labels in `train`'s inputs, as in `Dense.n_units = @n_labels()`."""
    if (names := current_files().value(LABELS)) is None:
        raise ValueError(
            "n_labels needs labelled inputs that are made before the model. Write "
            "`train.inputs = @name` and `train.model = @name`, without parentheses."
        )
    return len(names)
