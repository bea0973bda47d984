"""What a run learns from its data and keeps in its folder: the tokenizer, and names."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

from stackwise.checkpoints.files import replacing
from stackwise.config import configurable
from stackwise.text_files import read_lines

TOKENIZER, LABELS, COLUMNS = _NAMES = "tokenizer.json", "labels.json", "columns.json"


@dataclasses.dataclass
class RunFiles:
    """Those files' texts, and what the data is read for. Only for 'training' is some held out."""

    texts: dict[str, str] = dataclasses.field(default_factory=dict)
    purpose: Literal["training", "evaluation", "prediction"] = "training"

    @classmethod
    def saved_in(cls, folder: Path) -> "RunFiles":
        """Returns what a folder has."""
        paths = [folder / name for name in _NAMES if (folder / name).exists()]
        files = cls({path.name: "".join(read_lines(path)) for path in paths})
        for path in paths:
            try:
                files.value(path.name)
            except json.JSONDecodeError as error:
                raise ValueError(f"{path} is damaged ({error}). Restore it.") from error
        return files

    def value(self, name: str) -> Any:
        """Returns a file's content, or None."""
        return json.loads(self.texts.get(name, "null"))

    def kept(self, name: str, make: Callable[[], Any]) -> Any:
        """Returns a file's content, which is made only if the run has none yet."""
        if name not in self.texts:
            if self.purpose != "training":
                raise FileNotFoundError(f"The run folder lacks its {name}. Restore it.")
            self.texts[name] = json.dumps(make(), ensure_ascii=False) + "\n"
        return self.value(name)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Gives these files to the inputs and the models that are made in a `with` block."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


_in_use: ContextVar[RunFiles | None] = ContextVar("run_files", default=None)


def current_files() -> RunFiles:
    """Returns the files that are in use, or else new ones."""
    return _in_use.get() or RunFiles()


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
