"""What a run remembers of its data, so that it notices a change."""

import abc
import dataclasses
import hashlib
import os
import re
import warnings
from collections.abc import Sequence
from typing import Literal, Self, TypeAlias

import numpy as np

from stackwise.data.readers.rows import abridged
from stackwise.data.streams.positions import Position
from stackwise.errors import CheckpointError

# What decides the side of a row or a byte:
# - "content": the digest of the row's inputs;
# - "copies": that, and how many copies of the row came before it;
# - "place": the row's place in a shuffled order, as in runs that have no fingerprint;
# - "end": whether the byte is near the end of the text;
# - "given": nothing, since the held-out data came on its own.
SplitKind: TypeAlias = Literal["content", "copies", "place", "end", "given"]


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Describes data as it was read and split, whatever its path, format and encoding.

    The defaults stand for the data of a run that kept no fingerprint.

    Attributes:
        split: How the held-out part was chosen.
        share: The share that was to be held out.
        threshold: The digest below which rows were held out.
        n_training: The number of rows or bytes to train on.
        n_held_out: The number of those that were held out.
        content: A digest of the data. It ignores the order of rows, unless that decides the split.
        order: A digest of the rows in their order.
        sample: The least digests of the rows' inputs, which show if rows have been edited.
        columns: The names of the input columns, in their order.
        may_leak: Whether a change may have moved data that was trained on to the held-out part.
    """

    split: SplitKind = "place"
    share: float | None = None
    threshold: int | None = None
    n_training: int | None = None
    n_held_out: int | None = None
    content: Sequence[str] | None = None
    order: str | None = None
    sample: Sequence[int] = ()
    may_leak: bool = False
    columns: Sequence[str] = ()

    @classmethod
    def in_position(cls, position: Position) -> Self:
        """Returns what a checkpoint's position in the training stream tells of the data."""
        if not isinstance(position, dict):
            return cls()
        if "fingerprint" in position:
            return cls(**position["fingerprint"])
        size = re.match(r"a sequence of (\d+), shuffled", str(position.get("kind")))
        return cls(n_training=int(size[1]) if size else None)


class SplitData(abc.ABC):
    """Data that is divided into a part to train on and a held-out part.

    Attributes:
        paths: The files or folders that it came from, as they were given.
        fingerprint: Describes it as it is split now.
    """

    unit: str  # What its sizes count, for messages.
    fingerprint: Fingerprint

    def __init__(self, sources: Sequence[object]) -> None:
        self.paths = [os.fspath(x) for x in sources if isinstance(x, (str, os.PathLike))]
        self._name = " or ".join(dict.fromkeys(self.paths)) or "The data"
        self._warnings: set[str] = set()

    @abc.abstractmethod
    def split_like(self, saved: Fingerprint) -> None:
        """Splits the data as a run did before, as far as that is possible."""

    @abc.abstractmethod
    def holds_out_nothing_trained(self, saved: Fingerprint) -> bool:
        """Tells whether, in spite of a change, what a run trained on is still not held out."""

    def go_on_from(self, saved: Fingerprint) -> None:
        """Takes up a run's split, and warns if the data is not the run's."""
        may_leak = saved.may_leak or self.fingerprint.may_leak
        self.split_like(saved)
        now = self.fingerprint
        has_changed = any(
            getattr(saved, name) not in (None, getattr(now, name))
            for name in ("n_training", "n_held_out", "content")
        )
        if has_changed and saved.columns and now.columns and [*saved.columns] != [*now.columns]:
            raise other_columns(saved.columns, now.columns)
        may_leak |= has_changed and not self.holds_out_nothing_trained(saved)
        may_leak &= now.split != "given"
        self.fingerprint = dataclasses.replace(now, may_leak=may_leak)
        if has_changed:
            self._warn(
                f"{self._name} has changed, or is split otherwise, since the run trained on it. "
                f"The run had {saved.n_training:,} {self.unit} to train on; there are now "
                f"{now.n_training:,}, and {now.n_held_out:,} held out. Earlier metrics may not be "
                "comparable." + ("" if may_leak else self._reassurance())
            )
        if may_leak:
            self._warn(
                f"After a change of the data, the held-out {self.unit} may include some that the "
                "run has trained on, so its metrics may look too good. Evaluate on other data, or "
                "start a new run."
            )

    def warn_of_another_order(self, saved: Fingerprint) -> None:
        """Warns if a run's position would point at other rows, though the rows are the same."""
        if saved.content == self.fingerprint.content and saved.order != self.fingerprint.order:
            self._warn(
                f"{self._name} has changed: it has the run's rows in another order. The same ones "
                "are held out, but this pass over the others may repeat or miss some."
            )

    def _reassurance(self) -> str:
        if self.fingerprint.split in ("content", "copies"):
            return " No row that was trained on is held out now, unless its inputs were edited."
        return ""

    def _warn(self, message: str) -> None:
        if message not in self._warnings:  # A run's folder and its checkpoint tell the same.
            self._warnings.add(message)
            warnings.warn(message, stacklevel=3)


def other_columns(saved: Sequence[str], given: Sequence[str]) -> CheckpointError:
    """Returns the error for input columns that are not those of a run."""
    return CheckpointError(
        f"The run was trained on the input columns {abridged(saved)}, so its weights would misread "
        f"{abridged(given)}. Give the run's columns in their order, or start a new run."
    )


def hex_digest(content: bytes | np.ndarray) -> str:
    """Returns a digest of bytes, or of a contiguous array, which it does not copy."""
    return hashlib.sha256(content if isinstance(content, bytes) else content.data).hexdigest()[:32]
