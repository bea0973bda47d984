"""Sets of labels to predict, of which a row may have any number."""

from collections.abc import Sequence

import numpy as np
import scipy.special

from stackwise.data.fields.base import Field, Prediction
from stackwise.data.fields.categories import label_name
from stackwise.data.fields.registry import register_field
from stackwise.data.readers.meanings import items_in
from stackwise.data.readers.rows import Row, abridged, require_whole_characters
from stackwise.data.scores import Scores, label_scores
from stackwise.data.streams.spooling import in_chunks, spooled_bytes

_MOST_LABELS = 100_000


@register_field
class SetField(Field[list[str]]):
    """Encodes sets of labels as float32 `[batch, n_labels]`, with 1 for each label of a row.

    A cell is a list, or a text in which bars, semicolons or commas part the labels. It may be
    empty. Case and spacing do not count.

    Attributes:
        names: Each label by its index, as it was first spelt.
    """

    kind = "set"
    file_name = "set_labels.json"
    names: list[str]

    def __init__(self, column: str) -> None:
        super().__init__(column)
        self._first_uses: dict[str, tuple[str, str]] = {}  # A spelling and a place, by key.

    def parse(self, row: Row) -> list[str]:
        """Returns the labels' keys, and notes where each first occurs."""
        names = {name.casefold(): name for name in labels_in(row, self.columns[0])}
        for key, name in names.items():
            self._first_uses.setdefault(key, (name, row.place))
        if len(self._first_uses) > _MOST_LABELS:
            raise ValueError(
                f"{row.place}: there are over {_MOST_LABELS} labels. Is it the right column?"
            )
        return sorted(names)

    def fit(self, values: Sequence[list[str]]) -> list[str]:
        """Returns the sorted names of all parsed labels, since held-out ones need an index too."""
        if not self._first_uses:
            raise ValueError(f"{self.columns[0]!r} holds no labels. Is it the right column?")
        return [name for _, (name, _) in sorted(self._first_uses.items())]

    def load(self, learned: list[str]) -> None:
        """Numbers the names."""
        self.names = learned
        self._ids = {name.casefold(): i for i, name in enumerate(learned)}

    def describe(self) -> str:
        """Returns the labels."""
        return f"{len(self.names):,} labels: {abridged(self.names)}"

    def check(self, values: Sequence[list[str]]) -> None:
        """Refuses any parsed label that has no index."""
        for key, (name, place) in self._first_uses.items():
            if key not in self._ids:
                raise ValueError(
                    f"{place}: the label {name!r} is not among those of the run, "
                    f"{abridged(self.names)}. Mend it, or start a new run."
                )

    def encode(self, values: Sequence[list[str]]) -> np.ndarray:
        """Returns the multi-hot vectors."""
        targets = np.zeros((len(values), len(self.names)), np.float32)
        for row, keys in zip(targets, values, strict=True):
            row[[self._ids[key] for key in keys]] = 1
        return targets

    def decode(self, outputs: np.ndarray) -> list[Prediction]:
        """Returns the labels whose logits are above 0, the likeliest first, and their chances."""
        if np.isnan(outputs).any() or outputs.shape[1:] != (len(self.names),):
            raise ValueError(
                f"The model must give a number, and no NaN, for each of {abridged(self.names)}."
            )
        predictions = []
        for chances in scipy.special.expit(np.asarray(outputs, np.float64)):
            ids = np.argsort(-chances, kind="stable")[: np.count_nonzero(chances > 0.5)]
            names = [self.names[i] for i in ids]
            predictions.append({"prediction": names, "probability": chances[ids].tolist()})
        return predictions

    def scores(self, outputs: np.ndarray, values: Sequence[list[str]]) -> Scores:
        """Returns the share of rows whose whole set is right, and `label_scores`."""
        if outputs.shape[1:] != (len(self.names),):
            return {}
        pieces = (self.encode(chunk).astype(bool).tobytes() for chunk in in_chunks(values))
        truths = spooled_bytes(pieces).view(bool).reshape(outputs.shape)
        are_right = (np.array_equal(a, b > 0) for a, b in zip(truths, outputs, strict=True))
        labels = ((a, b > 0, b) for a, b in zip(truths.T, outputs.T, strict=True))
        return {"exact_match": sum(are_right) / len(values), **label_scores(labels, "macro_")}


def labels_in(row: Row, column: str) -> list[str]:
    """Returns the names of the labels that a cell lists."""
    if column in row.cells:
        require_whole_characters(row, column)
    return [label_name(item, row.place) for item in items_in(row.cells.get(column))]
