"""Labels of categories, as ids."""

import collections
import decimal
import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from stackwise.data.fields.base import Field, Prediction
from stackwise.data.fields.registry import register_field
from stackwise.data.readers.rows import Row, abridged, require_whole_characters
from stackwise.data.scores import Scores, label_scores
from stackwise.data.streams.spooling import in_chunks

_WHOLE_NUMBER = re.compile(r"[-+]?\d+(\.0*)?")
_CODE = re.compile(r"[-+]?0\d+(\.0*)?")
_REAL_NUMBER = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d{1,3})?|nan|-?inf")
_MOST_LABELS = 100_000
_MOST_REAL_LABELS = 20


@register_field
class CategoryField(Field[str]):
    """Encodes a column of labels as int32 `[batch]`: their indices among the sorted labels.

    Labels that differ only in case or in spacing, or as 1 and 1.0 do, are one. Codes such as 007
    keep their zeros. Its values are keys: the normalised labels, in lower case.

    Attributes:
        names: Each label by its id, in its commonest spelling.
    """

    kind = "category"
    file_name = "labels.json"
    names: list[str]

    def __init__(self, column: str) -> None:
        super().__init__(column)
        self._spellings: dict[str, collections.Counter[str]] = {}
        self._first_places: dict[str, str] = {}
        self._ids: dict[str, int] = {}

    def parse(self, row: Row) -> str:
        """Returns the label's key, and notes how it is spelt and where it first occurs."""
        require_whole_characters(row, self.columns[0])
        name = label_name(row.cells[self.columns[0]], row.place)
        if len(self._spellings) > _MOST_LABELS:
            raise ValueError(
                f"{row.place}: there are over {_MOST_LABELS} labels. Is it the right column?"
            )
        key = name.casefold()
        if key not in self._spellings:
            self._spellings[key] = collections.Counter()
            self._first_places[key] = row.place
        self._spellings[key][name] += 1
        return key

    def fit(self, values: Sequence[str]) -> list[str]:
        """Returns the sorted names of all parsed labels, since held-out ones need an id too."""
        keys = list(self._spellings)
        if len(keys) < 2:
            raise ValueError(f"A classifier needs two labels or more; the data has {keys}.")
        self._refuse_measurements()
        self._warn_of_lookalikes()
        are_numbers = all(_WHOLE_NUMBER.fullmatch(x) or _REAL_NUMBER.fullmatch(x) for x in keys)
        keys.sort(key=(lambda x: (decimal.Decimal(x), x)) if are_numbers else None)
        return [self._spellings[key].most_common(1)[0][0] for key in keys]

    def load(self, learned: list[str]) -> None:
        """Numbers the names."""
        self.names = learned
        self._ids = {name.casefold(): i for i, name in enumerate(learned)}

    def describe(self) -> str:
        """Returns the labels."""
        return f"{len(self.names):,} labels: {abridged(self.names)}"

    def check(self, values: Sequence[str]) -> None:
        """Refuses any parsed label that has no id, as when the data has changed since `fit`."""
        for key, place in self._first_places.items():
            if key not in self._ids and (number := _as_a_number(key)) in self._ids:
                # Earlier releases dropped the zeros, and so do spreadsheets.
                self._ids[key] = self._ids[number]
                warnings.warn(
                    f"{place}: the label {key!r} is read as the run's {number!r}.", stacklevel=2
                )
            elif key not in self._ids:
                raise ValueError(
                    f"{place}: the label {next(iter(self._spellings[key]))!r} is not among those "
                    f"of the run, {abridged(self.names)}. Mend it, or start a new run."
                )

    def encode(self, values: Sequence[str]) -> np.ndarray:
        """Returns the id of each key."""
        return np.array([self._ids[key] for key in values], np.int32)

    def decode(self, outputs: np.ndarray) -> list[Prediction]:
        """Returns the likeliest label and its probability, for logits `[batch, n_labels]`."""
        logits = np.asarray(outputs, np.float64).reshape(len(outputs), -1)
        has_nan = np.isnan(logits).any()
        if has_nan or logits.shape[1] != len(self.names):
            raise ValueError(
                f"The model must give a number for each of the labels {self.names}; it gives "
                f"{logits.shape[1]}{', with NaN' if has_nan else ''}."
            )
        # The greatest entry of the softmax.
        probabilities = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        return [
            {"prediction": self.names[i], "probability": float(probability)}
            for i, probability in zip(logits.argmax(axis=1), probabilities, strict=True)
        ]

    def scores(self, outputs: np.ndarray, values: Sequence[str]) -> Scores:
        """Returns the accuracy, and `label_scores`: of two labels for the second, else of all."""
        logits = outputs.reshape(len(outputs), -1)
        if logits.shape[1] != len(self.names):
            return {}
        ids = np.fromiter(map(self._ids.__getitem__, values), np.int32)
        likeliest = logits.argmax(axis=1)
        totals = np.hstack([np.logaddexp.reduce(x, 1, float) for x in in_chunks(logits)])
        counted, prefix = ([1], "") if len(self.names) == 2 else (range(len(self.names)), "macro_")
        labels = ((ids == i, likeliest == i, logits[:, i] - totals) for i in counted)
        return {"accuracy": float(np.mean(ids == likeliest)), **label_scores(labels, prefix)}

    def _refuse_measurements(self) -> None:
        """Refuses the label NaN, and many labels that are mostly real numbers."""
        reals = [key for key in self._spellings if _REAL_NUMBER.fullmatch(key)]
        if "nan" in reals:
            raise ValueError(
                f"{self._first_places['nan']}: the label nan is no category. Fill it in."
            )
        if len(reals) > max(_MOST_REAL_LABELS, len(self._spellings) / 2):
            raise ValueError(
                f"{self._first_places[reals[0]]}: the label {reals[0]} is no category. To predict "
                "numbers, pass --task regression to a shipped config. In your own, give the inputs "
                "`regression=True`, the model one output, and a loss and metrics such as L2Loss."
            )

    def _warn_of_lookalikes(self) -> None:
        """Warns of labels that differ only in a final full stop, zeros or characters' forms."""
        first_by_look: dict[str, str] = {}
        for key, place in self._first_places.items():
            look = _as_a_number(unicodedata.normalize("NFKC", key).rstrip("."))
            first = first_by_look.setdefault(look, key)
            if first != key:
                warnings.warn(
                    f"{place}: the labels {key!r} and {first!r} count as two. If they are one, "
                    "spell them alike.",
                    stacklevel=2,
                )


def label_name(label: Any, place: str) -> str:
    """Returns a label as text with plain spacing, and a whole number without its decimals."""
    advice = "Give each example one name or id."
    if hasattr(label, "shape") and (array := np.asarray(label)).size == 1:
        label = array.item()  # An array or a tensor of one element.
    if not isinstance(label, (str, int)) and np.ndim(label) > 0:
        raise ValueError(f"{place}: the label is an array {list(np.shape(label))}. {advice}")
    name = " ".join(unicodedata.normalize("NFC", str(label)).split())
    if label is None or not name:
        raise ValueError(f"{place}: the label is empty. {advice}")
    return name if _CODE.fullmatch(name) else _as_a_number(name)


def _as_a_number(name: str) -> str:
    """Returns a whole number in its shortest form, and any other name as it is."""
    if not _WHOLE_NUMBER.fullmatch(name):
        return name
    number = decimal.Decimal(name.partition(".")[0])  # Unlike `int`, it takes any number of digits.
    return str(number) if number else "0"
