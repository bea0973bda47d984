"""Turns cells into label names and numbers."""

import collections
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_WHOLE_NUMBER = re.compile(r"[-+]?\d+(\.0*)?")
_FRACTION = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+)?|nan|-?inf")
_MOST_LABELS = 100_000


class Labels:
    """Counts labels. Those that differ only in case or in spacing, or as 1 and 1.0 do, are one."""

    def __init__(self) -> None:
        self._spellings: dict[str, collections.Counter[str]] = {}
        self._first_places: dict[str, str] = {}

    def add(self, label: Any, place: str) -> None:
        """Notes one example's label."""
        if label is None or np.ndim(label) or not (name := _name(label)):
            found = "empty" if not np.ndim(label) else f"an array {list(np.shape(label))}"
            raise ValueError(f"{place}: the label is {found}. Give each example one name or id.")
        if len(self._spellings) > _MOST_LABELS:
            raise ValueError(
                f"{place}: there are over {_MOST_LABELS} labels. Is it the right column?"
            )
        if (key := name.casefold()) not in self._spellings:
            self._spellings[key], self._first_places[key] = collections.Counter(), place
        self._spellings[key][name] += 1

    def names(self) -> list[str]:
        """Returns each label in its commonest spelling, sorted."""
        keys = list(self._spellings)
        if len(keys) < 2:
            raise ValueError(f"A classifier needs two labels or more; the data has {keys}.")
        fractions = [key for key in keys if _FRACTION.fullmatch(key)]
        if "nan" in keys or (len(fractions) > 20 and 2 * len(fractions) > len(keys)):
            key = "nan" if "nan" in keys else fractions[0]
            raise ValueError(
                f"{self._first_places[key]}: the label {key} is no category. Fill it in; or to "
                "predict numbers, set `regression=True`."
            )
        lookalikes: dict[str, str] = {}
        for key in keys:
            first = lookalikes.setdefault(unicodedata.normalize("NFKC", key).rstrip("."), key)
            if first != key:
                warnings.warn(
                    f"{self._first_places[key]}: the labels {key!r} and {first!r} count as two. "
                    "If they are one, spell them alike.",
                    stacklevel=2,
                )
        are_numbers = all(_WHOLE_NUMBER.fullmatch(key) or key in fractions for key in keys)
        keys.sort(key=float if are_numbers else str)
        return [self._spellings[key].most_common(1)[0][0] for key in keys]

    def require_among(self, names: Sequence[str]) -> None:
        """Refuses a label that a model with these names cannot give."""
        known = {name.casefold() for name in names}
        for key, place in self._first_places.items():
            if key not in known:
                raise ValueError(
                    f"{place}: the label {next(iter(self._spellings[key]))!r} is not among those "
                    f"of the run, {list(names[:20])}. Mend it, or start a new run."
                )


def label_ids(labels: Iterable[Any], ids: dict[str, int]) -> np.ndarray:
    """Looks labels up by their names in lower case."""
    return np.array([ids[_name(label).casefold()] for label in labels], np.int32)


def _name(label: Any) -> str:
    name = " ".join(unicodedata.normalize("NFC", str(label)).split())
    return str(int(name.partition(".")[0])) if _WHOLE_NUMBER.fullmatch(name) else name


def numbers_in(cell: Any, column: str, place: str, decimal: str) -> np.ndarray:
    """Returns a cell as a number or an array of them, all finite."""
    advice = "Fill it in, or leave the column out."
    if isinstance(cell, str):
        if (other := "," if decimal == "." else ".") in cell and any(map(str.isdigit, cell)):
            advice = f"For such decimals set `decimal={other!r}`; write thousands without a mark."
        plain = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
        try:
            value = np.asarray(math.nan if other in cell else float(plain))
        except ValueError:
            value = np.asarray(math.nan)
    else:
        value = np.asarray(cell)
    if value.dtype.kind not in "biuf" or not np.isfinite(value).all():
        shown = repr(cell[:40]) if isinstance(cell, str) else "a value"
        raise ValueError(f"{place}: {column!r} holds {shown}, which is no finite number. {advice}")
    return value
