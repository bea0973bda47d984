"""Categories, sets and texts, as one feature for each of their common values or words."""

import collections
import re
import unicodedata
import warnings
from collections.abc import Sequence

import numpy as np

from stackwise.data.fields.base import Field, Json
from stackwise.data.fields.categories import label_name
from stackwise.data.fields.sets import labels_in
from stackwise.data.readers.meanings import is_missing
from stackwise.data.readers.rows import Row, abridged, require_whole_characters

_FEWEST_ROWS = 3  # A value in fewer rows could only be learned by heart.
_MOST_CHARACTERS = 2**16  # Of one text.
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


class _Vocabulary(Field[list[str]]):
    """Gives each common key a feature, which is 1 in the rows that have the key."""

    _noun, _most_keys = "values", 1000

    def fit(self, values: Sequence[list[str]]) -> Json:
        """Returns the common keys, the commonest first, and the number of rare ones."""
        counts = collections.Counter(key for keys in values for key in keys)
        # In a tiny table, or among a few values, none is rare.
        least = _FEWEST_ROWS if len(counts) > 10 else 1
        common = [key for key in sorted(counts) if counts[key] >= least]
        common = sorted(common, key=counts.__getitem__, reverse=True)[: self._most_keys]
        return {"keys": common, "n_rare": len(counts) - len(common)}

    def load(self, learned: Json) -> None:
        """Numbers the keys."""
        self._ids = {key: i for i, key in enumerate(learned["keys"])}
        self._n_rare: int = learned["n_rare"]

    def describe(self) -> str:
        """Returns the numbers of common and of rare keys."""
        common = f"{len(self._ids.keys() - {''}):,} {self._noun}"
        rare = f", and {self._n_rare:,} rare" if self._n_rare else ""
        return common + rare + ("; some missing" if "" in self._ids else "")

    def encode(self, values: Sequence[list[str]]) -> np.ndarray:
        """Returns the features. A rare or an unseen key sets none."""
        features = np.zeros((len(values), len(self._ids)), np.float32)
        for i, keys in enumerate(values):
            for key in keys:
                if key in self._ids:
                    features[i, self._ids[key]] = 1
        return features


class CategoryFeatures(_Vocabulary):
    """Encodes a category as a one-hot vector. Missing values are a category of their own."""

    kind = "category"
    _has_warned = False

    def parse(self, row: Row) -> list[str]:
        """Returns the category's key, for which case, spacing and full width do not count."""
        cell = row.cells.get(self.columns[0])
        if is_missing(cell):
            return [""]
        require_whole_characters(row, self.columns[0])
        return [unicodedata.normalize("NFKC", label_name(cell, row.place)).casefold()]

    def check(self, values: Sequence[list[str]]) -> None:
        """Warns of an unseen value, unless the model has met rare ones in training."""
        unseen = sorted({key for (key,) in values} - self._ids.keys())
        if unseen and not self._n_rare and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self.columns[0]!r} holds {abridged(unseen)}, unlike the training rows, which "
                f"have {abridged(list(self._ids))}. The model sees none of those there.",
                stacklevel=2,
            )


class SetFeatures(_Vocabulary):
    """Encodes a list of labels, or a text that lists them, as a multi-hot vector."""

    kind = "set"

    def parse(self, row: Row) -> list[str]:
        """Returns the labels' keys."""
        return sorted({name.casefold() for name in labels_in(row, self.columns[0])})


class WordFeatures(_Vocabulary):
    """Encodes a text by the common words that it has, as a vector of length 1."""

    kind = "text"
    _noun, _most_keys = "words", 4000

    def parse(self, row: Row) -> list[str]:
        """Returns the text's different words, in lower case."""
        cell = row.cells.get(self.columns[0])
        text = "" if is_missing(cell) else str(cell)[:_MOST_CHARACTERS]
        return sorted(set(WORD.findall(unicodedata.normalize("NFKC", text).casefold())))

    def encode(self, values: Sequence[list[str]]) -> np.ndarray:
        """Returns the features."""
        features = super().encode(values)
        features /= np.sqrt(np.maximum(features.sum(axis=1, keepdims=True), 1))
        return features
