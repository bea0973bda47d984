"""Holds out rows by their content, so that a row keeps its side when others come, go or move."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from stackwise.data.fingerprints import Fingerprint, SplitData, SplitKind, hex_digest
from stackwise.data.streams import digests, orders
from stackwise.data.streams.spooling import spooled_bytes

Row = TypeVar("Row")

# With fewer different rows, holding out all the copies of one would hide too much from training.
_FEWEST_DIFFERENT_ROWS = 10
_SAMPLE_SIZE = 64
_MOST_EDITED = 1 / 16  # A smaller share of edited rows hardly moves a metric.


class SplitRows(SplitData, Generic[Row]):
    """The rows of a task, on their two sides.

    Args:
        sources: Where the rows came from.
        parts: All the rows; or those to train on, and then the held-out ones.
        values_of: Returns a row's inputs and then its target. The target has no say in the row's
            side, so that mending a label does not move it.
        share: The share to hold out of a single part.
        saved: The fingerprint of the run that goes on, if any.
        on_new_split: Is called whenever the rows have been split anew after that.
        columns: The names of the input columns.
    """

    unit = "rows"
    training: Sequence[Row]
    held_out: Sequence[Row]

    def __init__(
        self,
        sources: Sequence[object],
        parts: Sequence[Sequence[Row]],
        values_of: Callable[[Row], Sequence[Any]],
        share: float,
        saved: Fingerprint | None,
        on_new_split: Callable[[], None],
        columns: Sequence[str] = (),
    ) -> None:
        super().__init__(sources)
        self._parts, self._share, self._on_new_split = parts, float(share), on_new_split
        self._columns = list(columns)
        keys, in_order, in_any_order = [], [], []
        for part in (parts[0], *parts[1:][-1:]):
            rows = (_digests_of(values_of(row)) for row in part)
            pairs = spooled_bytes(rows).view("<u8").reshape(-1, 2)
            keys.append(pairs[:, 0])
            in_order.append(hex_digest(pairs))
            in_any_order.append(f"{pairs[:, 1].sum():016x}")  # The sum wraps around.
        self._keys, self._order, self._content = keys[0], in_order[0], in_any_order
        self._sample = heapq.nsmallest(_SAMPLE_SIZE, map(int, self._keys))
        self._split(saved)

    def split_like(self, saved: Fingerprint) -> None:
        """Splits the rows by the run's rule."""
        before = self.fingerprint
        self._split(saved)
        if (before.split, before.threshold) != (self.fingerprint.split, self.fingerprint.threshold):
            self._on_new_split()

    def holds_out_nothing_trained(self, saved: Fingerprint) -> bool:
        """Tells whether the rule is the same, its threshold no higher, and few rows edited."""
        now = self.fingerprint
        if now.threshold is None or saved.threshold is None:
            return False
        # Edited rows, as after rounding a column, get new sides. They look gone, and others new.
        old = set(saved.sample)
        n_left = len(old.intersection(map(int, self._keys)))
        has_new = any(key < max(old) and key not in old for key in now.sample)
        are_edited = n_left < len(old) * (1 - _MOST_EDITED) and has_new
        return now.split == saved.split and now.threshold <= saved.threshold and not are_edited

    def _split(self, saved: Fingerprint | None) -> None:
        rows, kind = self._parts[0], self._kind_of_split(saved)
        content, threshold = self._content, None
        if kind == "given":
            self.training, self.held_out = rows, self._parts[-1]
        elif kind == "place":
            self.training, self.held_out = orders.split(rows, self._share)
            content = [self._order]
        else:
            keys = digests.with_copies_numbered(self._keys) if kind == "copies" else self._keys
            # A tiny file may have had a lower threshold, to leave a row to train on.
            kept = saved.threshold if saved and saved.share == self._share else None
            threshold = digests.threshold_for(keys, self._share, kept or 2**64)
            self.training, self.held_out = digests.split_at(rows, keys, threshold)
        sizes = len(self.training), len(self.held_out)
        self.fingerprint = Fingerprint(
            kind,
            self._share,
            threshold,
            *sizes,
            content,
            self._order,
            self._sample,
            columns=self._columns,
        )

    def _kind_of_split(self, saved: Fingerprint | None) -> SplitKind:
        if len(self._parts) > 1:
            return "given"
        if saved is not None and saved.split in ("place", "copies"):
            return saved.split
        n_different = _count_different(self._keys, _FEWEST_DIFFERENT_ROWS)
        if saved is not None and saved.split == "content" and n_different > 1:
            return "content"
        are_repeats = n_different < _FEWEST_DIFFERENT_ROWS and len(self._keys) >= 2 * n_different
        return "copies" if are_repeats else "content"


def _digests_of(values: Sequence[Any]) -> bytes:
    """Returns the digest of a row's inputs, and then that of the whole row."""
    of_inputs = digests.digest(values[:-1])
    return of_inputs + digests.digest((of_inputs, values[-1]))


def _count_different(keys: np.ndarray, at_most: int) -> int:
    different = set()
    for key in keys:
        different.add(key)
        if len(different) == at_most:
            break
    return len(different)
