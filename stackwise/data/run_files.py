"""The JSON files in which a run keeps what it has learned from its data, such as its tokenizer.

Gin builds a run's inputs and its model, and passes them only what the config says. So the files
reach them through a context variable: `RunFiles.in_use` sets it, and `current_files` reads it.
"""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from stackwise.checkpoints.files import replacing
from stackwise.config import configurable
from stackwise.data.fields import CategoryField, TextField
from stackwise.data.fields.base import Json
from stackwise.data.fields.registry import field_files_in
from stackwise.data.fingerprints import Fingerprint, SplitData, hex_digest, other_columns
from stackwise.errors import CheckpointError
from stackwise.storage import as_path, is_file

Purpose: TypeAlias = Literal["training", "evaluation", "prediction"]

TOKENIZER: str = TextField.file_name
LABELS: str = CategoryField.file_name
COLUMNS = "columns.json"  # The input columns, where the first row of the data decided them.
KINDS = "kinds.json"  # The kinds of a table's columns.
ORIGIN = "origin.json"  # The fingerprints of the other files, and of the data.
COMMITS = "commits.json"


@dataclasses.dataclass
class RunFiles:
    """A run's files, in memory.

    Attributes:
        texts: The text of each file, by its name.
        purpose: What the data is read for. Only training holds some out, and creates files. In
            prediction the data has no labels.
        folder: Where the files came from, if the run has begun. It then creates no more.
        saved: The fingerprints of such a run's data, if it kept any.
        data: What has been read for training with these files, in order.
        preset: The name of the preset that read the first of that, and its arguments. With them
            `stackwise.load` reads rows for a run that no gin file describes.
        epoch: Counts the examples in one pass over that data, and in one batch.
        commits: The commit of each model on the Hub that the run uses, by its name; or by
            'name@revision' if a branch or a tag was asked for.
    """

    texts: dict[str, str] = dataclasses.field(default_factory=dict)
    purpose: Purpose = "training"
    folder: Path | None = None
    saved: list[Fingerprint] = dataclasses.field(default_factory=list)
    data: list[SplitData] = dataclasses.field(default_factory=list)
    preset: dict[str, Json] | None = None
    epoch: Callable[[], tuple[int, int]] | None = None
    commits: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def saved_in(cls, folder: Path) -> Self:
        """Reads the files that a run folder has, and refuses any that the run did not write."""
        commits = _read_commits(folder / COMMITS)
        if not is_file(folder / ORIGIN):
            paths = [*field_files_in(folder), *folder.glob(COLUMNS)]
            texts = {path.name: _read_json_text(path) for path in paths}
            return cls(texts, folder=folder, commits=commits)
        origin = json.loads(_read_json_text(folder / ORIGIN))
        try:
            digests, saved = dict(origin["files"]), [Fingerprint(**x) for x in origin["data"]]
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{folder / ORIGIN} is damaged ({error!r}). Restore it.") from error
        files = cls(folder=folder, saved=saved, preset=origin.get("preset"), commits=commits)
        for name, digest in digests.items():
            if not is_file(folder / name):
                raise files.missing(name)
            files.texts[name] = _read_json_text(folder / name)
            if _digest(files.texts[name]) != digest:
                raise ValueError(
                    f"{folder / name} has changed since the run was trained with it, so the "
                    "weights would be misread. Restore it, or start a new run in another folder."
                )
        return files

    def save_to(self, folder: Path) -> None:
        """Writes each file atomically, and last the fingerprints of them and of the data."""
        texts = dict(self.texts)
        if self.commits:
            texts[COMMITS] = json.dumps(self.commits, indent=2) + "\n"
        elif self.folder is None:
            (folder / COMMITS).unlink(missing_ok=True)
        if self.data:
            fingerprints = [dataclasses.asdict(each.fingerprint) for each in self.data]
            origin = {"files": self.digests(), "data": fingerprints, "preset": self.preset}
            texts[ORIGIN] = json.dumps(origin, indent=2) + "\n"
        elif self.folder is None:  # An attempt that saved no checkpoint may have left one.
            (folder / ORIGIN).unlink(missing_ok=True)
        for name, text in texts.items():
            with replacing(folder / name) as partial:
                # What UTF-8 cannot hold is in a string, where the escape is valid JSON.
                partial.write_bytes(text.encode(errors="backslashreplace"))

    def digests(self) -> dict[str, str]:
        """Returns a digest of each file's content, by its name."""
        return {name: _digest(text) for name, text in sorted(self.texts.items())}

    def require_digests(self, saved: dict[str, str]) -> None:
        """Refuses a checkpoint that was trained with other files, given its `digests`."""
        own = self.digests()
        # Only the columns need no file if they are named.
        names = (own.keys() ^ saved.keys()) - {COLUMNS} | (own.keys() & saved.keys())
        if changed := sorted(name for name in names if own.get(name) != saved.get(name)):
            raise CheckpointError(
                f"These inputs do not have the {changed[0]} that the checkpoint was trained with, "
                "so its weights would be misread. Restore the data and the settings that made it, "
                "or the run's own checkpoint; or use another folder. `supervised.train` keeps that "
                "file when the data changes."
            )

    def require_order_of(self, columns: Sequence[str]) -> None:
        """Refuses input columns among which one of the run's own has another place."""
        own = list(self.saved[0].columns) if len(self.saved) == 1 else []
        if any(name in own and own[i : i + 1] != [name] for i, name in enumerate(columns)):
            raise other_columns(own, columns)

    def differs_from(self, path: Path) -> bool:
        """Tells whether a file exists, and the run has one of its name with another content."""
        if path.name not in self.texts or not is_file(path):
            return False
        return _digest(_read_json_text(path)) != _digest(self.texts[path.name])

    def saved_fingerprint(self, index: int) -> Fingerprint | None:
        """Returns what the run knows of the data that it reads in that place, if it has begun."""
        if self.folder is not None and not self.saved:
            return Fingerprint()
        return self.saved[index] if index < len(self.saved) else None

    def value(self, name: str) -> Json:
        """Returns a file's content, or None if there is no such file."""
        return json.loads(self.texts[name]) if name in self.texts else None

    def get_or_create(self, name: str, create: Callable[[], Json]) -> Json:
        """Returns a file's content. If a new run has no such file yet, `create` gives it."""
        if name not in self.texts:
            if self.purpose != "training" or self.folder is not None:
                raise self.missing(name)
            self.texts[name] = _as_text(create())
        return self.value(name)

    def missing(self, name: str) -> FileNotFoundError:
        """Returns the error for a file that the run should have."""
        return FileNotFoundError(
            f"{self.folder or 'The run folder'} lacks its {name}. Restore it, or start a new run "
            "in another folder."
        )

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


def files_for(preset: Callable[..., object], arguments: dict[str, Any]) -> RunFiles:
    """Returns `current_files()`, and notes in them how a preset was called for training."""
    files = current_files()
    if files.purpose == "training" and not files.data:
        sources = {name: arguments[name] for name in ("source", "eval_source")}
        paths = {k: x for k, x in sources.items() if isinstance(x, (str, os.PathLike))}
        are_all_paths = all(x is None or name in paths for name, x in sources.items())
        absolute = {k: str(as_path(x).absolute()) for k, x in paths.items() if are_all_paths}
        options = arguments | dict.fromkeys(sources) | absolute
        as_json = json.dumps(options, default=_as_plain)
        files.preset = {"name": preset.__name__, "arguments": json.loads(as_json)}
    return files


def _as_plain(argument: object) -> Json:
    """An object such as a tokenizer becomes None, since the run has a file of its own for it."""
    return argument.tolist() if isinstance(argument, (np.ndarray, np.generic)) else None


def _read_json_text(path: Path) -> str:
    try:
        return _as_text(json.loads(path.read_bytes()))
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it.") from error


def _read_commits(path: Path) -> dict[str, str]:
    commits = json.loads(_read_json_text(path)) if is_file(path) else {}
    if not isinstance(commits, dict) or not all(isinstance(x, str) for x in commits.values()):
        raise ValueError(f"{path} is damaged (it must map names to commits). Restore it.")
    return commits


def _as_text(content: Json) -> str:
    return json.dumps(content, ensure_ascii=False) + "\n"


@functools.lru_cache(maxsize=8)  # Each checkpoint asks for them, and a tokenizer is large.
def _digest(json_text: str) -> str:
    """Returns a digest that does not depend on the layout of the JSON."""
    return hex_digest(json.dumps(json.loads(json_text), sort_keys=True).encode())


@configurable("trax.data")
def n_labels() -> int:
    """Returns the number of labels in `train`'s inputs, as in `Dense.n_units = @n_labels()`."""
    files = current_files()
    if (names := files.value(LABELS)) is None:
        if files.folder is not None:
            raise files.missing(LABELS)
        raise ValueError(
            "n_labels needs labelled inputs that are made before the model. Write "
            "`train.inputs = @name` and `train.model = @name`, without parentheses."
        )
    return len(names)
