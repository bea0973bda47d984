"""The ways in which a task's rows become batches."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from stackwise.data.fields import Field
from stackwise.data.stages.batching import Group
from stackwise.data.stages.pipelines import Map, Serial, Stage
from stackwise.data.streams.positions import Stream
from stackwise.data.streams.sources import FromSequence, cycled
from stackwise.data.streams.spooling import LazySequence, in_chunks, spooled_bytes

# A row's value for each field, and its cells if they are to be shown beside a prediction.
ParsedRow: TypeAlias = tuple[list[Any], dict[str, Any] | None]
Rows: TypeAlias = Sequence[ParsedRow]
Batch: TypeAlias = tuple[np.ndarray, ...]

_ENDLESS = 2**62


class Batcher:
    """Makes batches `(*inputs, targets, weights)`, with the rows in a new order on each pass."""

    def __init__(self, inputs: Sequence[Field[Any]], target: Field[Any], batch_size: int) -> None:
        self.inputs, self.target, self.batch_size = inputs, target, batch_size

    def train_stream(self, rows: Rows, seed: int) -> Stream:
        """Returns endless batches, whose position a checkpoint can hold."""
        return Serial(_shuffled(rows, seed), Group(self.batch_size), Map(self.encode))()

    def eval_batches(self, rows: Rows, training: Rows) -> Sequence[Batch]:
        """Returns the batches to measure the loss on, given the rows that were trained on too."""
        return _in_order(rows, self.batch_size, self.encode)

    def input_batches(self, rows: Rows) -> Sequence[Batch]:
        """Returns only the inputs, of all the rows in their order."""
        return _in_order(rows, self.batch_size, self.encode_inputs)

    def epoch(self, rows: Rows) -> tuple[int, int]:
        """Returns the number of examples in one pass over the rows, and in one batch."""
        return len(rows), self.batch_size

    def describe(self, rows: Rows) -> str:
        """Returns a sentence on any training rows that are not trained on."""
        return ""

    def encode(self, rows: Rows) -> Batch:
        """Returns the rows as one batch."""
        targets = self.target.encode([values[-1] for values, _ in rows])
        return *self.encode_inputs(rows), targets, np.ones(targets.shape, np.float32)

    def encode_inputs(self, rows: Rows) -> Batch:
        """Returns an array for each input field."""
        return tuple(x.encode([values[i] for values, _ in rows]) for i, x in enumerate(self.inputs))


class LengthBatcher(Batcher):
    """Batches rows of similar lengths together, so that little of the work goes to padding.

    Each pass takes every row, however rare its length is.
    """

    def train_stream(self, rows: Rows, seed: int) -> Stream:
        """Each pass's order comes from the seed and the number of that pass."""
        lengths, size = self._padded_lengths(rows), self.batch_size
        n_batches = math.ceil(len(rows) / size)

        @functools.lru_cache(maxsize=1)
        def batches_of(number: int) -> np.ndarray:
            rng = np.random.default_rng([seed, number])
            order = np.resize(rng.permutation(len(rows)), n_batches * size)  # Fills the last one.
            by_length = order[np.argsort(lengths[order], kind="stable")]
            return rng.permutation(by_length.reshape(n_batches, size))

        def batch(i: int) -> Batch:
            return self.encode(
                [rows[j] for j in batches_of(i // n_batches)[i % n_batches].tolist()]
            )

        return cycled(LazySequence(_ENDLESS if rows else 0, batch))

    def eval_batches(self, rows: Rows, training: Rows) -> Sequence[Batch]:
        """Returns the shortest rows first."""
        order = np.argsort(self._padded_lengths(rows), kind="stable")
        by_length = LazySequence(len(rows), lambda i: rows[int(order[i])])
        return super().eval_batches(by_length, training)

    def _padded_lengths(self, rows: Rows) -> np.ndarray:
        return np.fromiter((self.encode([row])[0].shape[-1] for row in rows), np.int32)


class SequenceBatcher(LengthBatcher):
    """Makes batches `(source ids, target ids, weights)`."""

    def encode(self, rows: Rows) -> Batch:
        """Pads sources and targets to one length, so that there are few shapes to compile for."""
        ids = super().encode(rows)[:2]
        length = max(x.shape[1] for x in ids)
        sources, targets = (np.pad(x, [(0, 0), (0, length - x.shape[1])]) for x in ids)
        return sources, targets, (targets != 0).astype(np.float32)


class ChatBatcher(LengthBatcher):
    """Makes batches `(ids, next ids, weights)` of an `AnswerField`.

    It leaves out the conversations that are cut before their first answer.
    """

    def train_stream(self, rows: Rows, seed: int) -> Stream:
        """Returns endless batches."""
        return super().train_stream(_answered(rows, "to train on"), seed)

    def eval_batches(self, rows: Rows, training: Rows) -> Sequence[Batch]:
        """Returns the shortest conversations first."""
        return super().eval_batches(_answered(rows, "to evaluate on"), training)

    def epoch(self, rows: Rows) -> tuple[int, int]:
        """Counts only the conversations that are trained on."""
        return super().epoch(_answered(rows, "to train on"))

    def encode(self, rows: Rows) -> Batch:
        """Returns the rows as one batch."""
        ids, next_ids, weights = self.target.encode([values[-1] for values, _ in rows])
        return ids, next_ids, weights.astype(np.float32)


class PairBatcher(Batcher):
    """Makes batches `(ids, matching ids)` of the rows whose two texts match.

    A text's negatives are the other rows of its batch, so a batch has at least two.
    """

    def train_stream(self, rows: Rows, seed: int) -> Stream:
        """Returns endless batches."""
        matches = _require_two_matches(_matching(rows), "to train on")
        size = min(self.batch_size, len(matches))
        return Serial(_shuffled(matches, seed), Group(size), Map(self.encode))()

    def eval_batches(self, rows: Rows, training: Rows) -> Sequence[Batch]:
        """Deals the matching rows out to the batches, so that none is left with only one."""
        matches = _require_two_matches(_matching(rows), "to evaluate on")
        n_batches = max(1, len(matches) // self.batch_size)
        return LazySequence(n_batches, lambda i: self.encode(matches[i::n_batches]))

    def epoch(self, rows: Rows) -> tuple[int, int]:
        """Counts only the matching rows."""
        n_matches = len(_require_two_matches(_matching(rows), "to train on"))
        return n_matches, min(self.batch_size, n_matches)

    def describe(self, rows: Rows) -> str:
        """Counts the others."""
        n_others = len(rows) - len(_matching(rows))
        return f"{n_others:,} pairs do not match, and are not trained on." if n_others else ""

    def encode(self, rows: Rows) -> Batch:
        """Returns the rows as one batch."""
        return self.encode_inputs(rows)

    def encode_inputs(self, rows: Rows) -> Batch:
        """Returns the ids of the first column and of the last, which may be the same."""
        (ids,) = super().encode_inputs(rows)
        return ids[:, 0], ids[:, -1]


class GroupBatcher(PairBatcher):
    """Makes batches `(ids, matching ids)` of two texts each from different groups."""

    def train_stream(self, rows: Rows, seed: int) -> Stream:
        """Draws each batch from the seed and the batch's number."""
        groups = _Groups(self.target, rows, ())
        return cycled(LazySequence(_ENDLESS, functools.partial(self._draw, groups, seed)))

    def eval_batches(self, rows: Rows, training: Rows) -> Sequence[Batch]:
        """Pairs held-out texts with any others of their groups, always in the same way."""
        groups = _Groups(self.target, rows, training)
        n_batches = math.ceil(groups.n_paired / min(self.batch_size, len(groups)))
        return LazySequence(n_batches, functools.partial(self._draw, groups, 0))

    def epoch(self, rows: Rows) -> tuple[int, int]:
        """Counts each text that has a match once."""
        groups = _Groups(self.target, rows, ())
        return groups.n_paired, min(self.batch_size, len(groups))

    def describe(self, rows: Rows) -> str:
        """Counts the texts that have none."""
        n_alone = len(rows) - _Groups(self.target, rows, ()).n_paired
        return f"{n_alone:,} texts are alone in their group, and not trained on." if n_alone else ""

    def _draw(self, groups: "_Groups", seed: int, number: int) -> Batch:
        firsts, seconds = groups.draw(self.batch_size, np.random.default_rng([seed, number]))
        ids, _ = self.encode_inputs([*firsts, *seconds])
        return ids[: len(firsts)], ids[len(firsts) :]


class _Groups:
    """The groups that have one of `rows`, and a second text among those or among `others`."""

    def __init__(self, target: Field[Any], rows: Rows, others: Rows) -> None:
        n = len(rows)
        self._rows = LazySequence(n + len(others), lambda i: rows[i] if i < n else others[i - n])
        keys = np.hstack(
            [target.encode([x[-1] for x, _ in part]) for part in in_chunks(self._rows)]
        )
        self._order = np.argsort(keys, kind="stable")  # In each group, `rows` come first.
        _, starts, sizes = np.unique(keys[self._order], return_index=True, return_counts=True)
        n_own = np.add.reduceat(self._order < n, starts, dtype=np.int64)
        are_usable = (n_own > 0) & (sizes > 1)
        self._spans = np.stack([starts, n_own, sizes], axis=1)[are_usable]
        self.n_paired = int(n_own[are_usable].sum())
        if len(self) < 2:
            raise ValueError(
                f"Matching needs two groups in {target.columns[0]!r} with two texts each, both to "
                "train on and to evaluate on. Add rows, or raise `held_out`."
            )

    def __len__(self) -> int:
        return len(self._spans)

    def draw(self, n_pairs: int, rng: np.random.Generator) -> list[list[ParsedRow]]:
        """Returns a row from each of up to `n_pairs` groups, and then another from each."""
        chosen = rng.choice(len(self), min(n_pairs, len(self)), replace=False)
        starts, n_own, sizes = self._spans[chosen].T
        first = rng.integers(n_own)
        second = (first + rng.integers(1, sizes)) % sizes
        return [[self._rows[int(i)] for i in self._order[starts + x]] for x in (first, second)]


def _shuffled(rows: Rows, seed: int) -> Stage:
    # Every option is given, so that gin's bindings for other pipelines do not apply.
    return FromSequence(rows, shuffle=True, seed=seed, per_process=False)


def _in_order(rows: Rows, size: int, encode: Callable[[Rows], Batch]) -> Sequence[Batch]:
    n_batches = math.ceil(len(rows) / size)
    return LazySequence(n_batches, lambda i: encode(rows[i * size : (i + 1) * size]))


def _matching(rows: Rows) -> Rows:
    return _where(rows, bool)


def _answered(rows: Rows, purpose: str) -> Rows:
    if not (answered := _where(rows, lambda turns: turns[-1].any())):
        raise ValueError(
            f"All the conversations {purpose} are cut before their first answer. Raise "
            "chat_inputs.length."
        )
    return answered


def _where(rows: Rows, takes_target: Callable[[Any], bool]) -> Rows:
    found = (i.to_bytes(8, "little") for i, (x, _) in enumerate(rows) if takes_target(x[-1]))
    indices = spooled_bytes(found).view("<u8")
    return LazySequence(len(indices), lambda i: rows[int(indices[i])])


def _require_two_matches(matches: Rows, purpose: str) -> Rows:
    if len(matches) < 2:
        raise ValueError(
            f"Matching needs two matching pairs {purpose}; there are {len(matches)}. Add rows, or "
            "change `held_out`."
        )
    return matches
