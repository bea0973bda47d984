"""Writes rows with their predictions, as CSV."""

import csv
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from stackwise.data.fields import Prediction
from stackwise.inert_text import csv_cells

_FORMATS = {"probability": ".4f", "similarity": ".4f"}


def write_rows(
    rows: Sequence[dict[str, Any]], predictions: Iterable[Prediction], file: TextIO
) -> None:
    """Writes each row's cells and then its prediction's, which get `new_` if a name is taken."""
    writer, results = csv.writer(file, lineterminator="\n"), []
    columns = list(dict.fromkeys(name for cells in rows for name in cells))
    for i, (cells, prediction) in enumerate(zip(rows, predictions, strict=True)):
        if i == 0:
            results = list(prediction)
            writer.writerow(csv_cells([*columns, *(_free_name(x, columns) for x in results)]))
        texts = [_result(prediction.get(name), name) for name in results]
        writer.writerow(csv_cells([*(_cell(cells.get(name)) for name in columns), *texts]))


def _free_name(name: str, taken: Sequence[str]) -> str:
    return _free_name(f"new_{name}", taken) if name in taken else name


def _cell(cell: object) -> object:
    """Leaves out the bytes of an image."""
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
        cell = cell["path"] or cell["bytes"]
    return f"<{len(cell):,} bytes>" if isinstance(cell, bytes) else cell


def _result(value: object, name: str) -> object:
    if name.startswith("nearest_"):  # A cell of the user's own.
        return _cell(value)
    if isinstance(value, list):
        return "|".join(str(_result(item, name)) for item in value)
    return format(value, _FORMATS.get(name, ".7g")) if isinstance(value, float) else value
