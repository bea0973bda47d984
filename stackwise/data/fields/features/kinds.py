"""Infers the kind of a table's column from a sample of its cells, and makes the field for a kind.

A kind may have a detail after a colon: a date's format, or why a column is left out.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from stackwise.data.fields.base import Field
from stackwise.data.fields.features.dates import DateFeatures
from stackwise.data.fields.features.numbers import BooleanFeatures, NumberFeatures
from stackwise.data.fields.features.vocabularies import (
    WORD,
    CategoryFeatures,
    SetFeatures,
    WordFeatures,
)
from stackwise.data.fields.images import is_image
from stackwise.data.fields.numbers import StandardizedField
from stackwise.data.readers.dates import date_formats
from stackwise.data.readers.input_columns import NO_NAME
from stackwise.data.readers.meanings import is_a_list, is_missing, items_in, truth_in
from stackwise.data.readers.numbers import Marks, NumberParser, is_a_number, without_unit

KINDS = ("number", "category", "boolean", "date", "text", "set", "vector", "image", "ignore")
FEW = 20  # So many different values may well be categories, even if they are numbers.

_NAME_OF_AN_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid))$|[a-z]I[dD]$")
_CODE = re.compile(r"0\d+")  # Such as a postcode.
_WHOLE_NUMBER = re.compile(r"(\d{1,30})(\.0*)?")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[012])(0[1-9]|[12]\d|3[01])")
_NEARLY_ALL = 0.9


def infer_kind(column: str, cells: Sequence[Any]) -> str:
    """Returns the kind that suits a column's cells. It does not ask whether they are of any use."""
    present = [cell for cell in cells if not is_missing(cell)]
    if not present:
        return "ignore:it is empty"
    if sum(map(is_image, present)) >= _NEARLY_ALL * len(present):
        return "image"
    if any(isinstance(cell, (dict, bytes)) for cell in present):
        return "ignore:it holds objects or bytes"
    if lists := list(filter(is_a_list, present)):
        has_floats = any(isinstance(x, (float, np.floating)) for cell in lists for x in cell)
        return "vector" if has_floats else "set"
    texts = [str(cell).strip() for cell in present]
    if all(map(_COMPACT_DATE.fullmatch, texts)) and not _NAME_OF_AN_ID.search(column):
        return "date:%Y%m%d"
    if are_numbers(texts):
        are_codes = _NAME_OF_AN_ID.search(column) or any(map(_CODE.fullmatch, texts))
        return "category" if are_codes else "number"
    if all(truth_in(text) is not None for text in texts):
        return "boolean"
    if formats := date_formats(texts):
        return _date_kind(column, formats, texts[0])
    if are_sets(texts):
        return "set"
    n_different = len(set(texts))
    n_words = np.mean([len(WORD.findall(x[:200])) if _is_prose(x) else 1 for x in texts])
    is_varied = n_different > min(len(texts) / 2, 100 if n_words >= 5 else len(texts))
    return "text" if n_words >= 2 and is_varied else "category"


def why_useless(
    column: str, kind: str, cells: Sequence[Any], is_first: bool, n_rows: int
) -> str | None:
    """Says why a model could learn nothing from a column, given a sample of `n_rows` cells."""
    if NO_NAME.fullmatch(column):
        return "it has no name, like an index"
    if kind not in ("number", "category", "boolean"):
        return None
    texts = {"" if is_missing(cell) else str(cell).strip().casefold() for cell in cells}
    if len(texts) == 1:
        return "it has only one value"
    if kind == "category":
        return "it is an identifier" if len(texts) > max(FEW, _NEARLY_ALL * len(cells)) else None
    if is_first and len(texts) == len(cells) > FEW:  # The rows' numbers, perhaps with gaps.
        numbers = [int(x[1]) for x in map(_WHOLE_NUMBER.fullmatch, texts) if x]
        if len(numbers) == len(cells) and max(numbers) - min(numbers) < 2 * n_rows:
            return "it is an identifier"
    return None


def are_numbers(texts: Sequence[str]) -> bool:
    """Tells whether all the texts are numbers, or so many that the others must be mistakes."""
    different = set(texts)
    n_numbers = sum(is_a_number(without_unit(text)[0]) for text in different)
    return n_numbers == len(different) or n_numbers > max(FEW, _NEARLY_ALL * len(different))


def are_sets(texts: Sequence[str]) -> bool:
    """Tells whether texts are lists whose items come again in other lists, unlike `Smith, John`."""
    lists = [list(map(str, items_in(text))) for text in set(texts)]
    items = {item for each in lists for item in each}
    n_long = sum(len(each) > 1 for each in lists)
    are_short = all(len(item.split()) <= 4 for item in items)
    # In `Paris, France` each place has items of its own. In a set, an item may come anywhere.
    firsts, others = {x[0] for x in lists if x}, {item for x in lists for item in x[1:]}
    are_mixed = len(firsts & others) >= min(len(firsts), len(others)) / 2
    return n_long > 1 and are_short and are_mixed and 2 * len(items) <= sum(map(len, lists))


def field_of_kind(
    column: str, kind: str, cells: Sequence[Any], marks: Marks, n_bins: int
) -> Field[Any]:
    """Returns the field for any kind but `image` and `ignore`.

    `cells` are a sample of the file at hand, whose dates may have another format than the run's.
    """
    name, _, detail = kind.partition(":")
    match name:
        case "number":
            return NumberFeatures(column, NumberParser(*marks), n_bins)
        case "date":
            present = [cell for cell in cells if not is_missing(cell)]
            formats = date_formats(present, detail or None)
            kind = _date_kind(column, formats, str(present[0])) if formats else kind
            return DateFeatures(column, kind.partition(":")[2] or None, n_bins)
        case "vector":
            return StandardizedField(column)
        case "boolean":
            return BooleanFeatures(column)
        case "set":
            return SetFeatures(column)
        case "text":
            return WordFeatures(column)
        case _:
            return CategoryFeatures(column)


def _date_kind(column: str, formats: Sequence[str | None], example: str) -> str:
    if len(formats) > 1:
        options = " or ".join(f"--kind '{column}=date:{each}'" for each in formats)
        raise ValueError(
            f"{column!r} holds dates such as {example!r}, and none shows whether the day or the "
            f"month comes first. Write them like 2024-01-31, or train with {options}."
        )
    return f"date:{formats[0]}" if formats[0] else "date"


def _is_prose(text: str) -> bool:
    """Tells it from a code such as `A-17`."""
    return " " in text or not text.isascii()
