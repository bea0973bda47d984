"""Inputs from a table whose columns are of mixed kinds."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gin

from stackwise.config import configurable
from stackwise.data import run_files
from stackwise.data.fields import Field, ImageField, TableField
from stackwise.data.fields.features.kinds import KINDS, field_of_kind, infer_kind, why_useless
from stackwise.data.fields.images import suitable_shape
from stackwise.data.file_inputs import FileInputs
from stackwise.data.fingerprints import other_columns
from stackwise.data.presets.targets import TaskName, infer_task, known_task, target_field
from stackwise.data.readers.meanings import is_a_list
from stackwise.data.readers.numbers import DecimalMark, Marks, number_marks, without_unit
from stackwise.data.readers.rows import abridged, as_names, match_columns
from stackwise.data.readers.sources import Reading, Source, StoredRows, require_a_source
from stackwise.data.task import Task, read_task
from stackwise.validation import require_positive

_MANY_ROWS = 10_000
_MOST_BINS = 1024  # Of all columns together.


@dataclasses.dataclass
class _Layout:
    """What a run remembers of its table, in `kinds.json`.

    Attributes:
        kinds: The kind of each column but the label, or of those that were asked for.
        header: All the columns, in their order.
        optional: Those that some rows lacked.
        marks: The decimal mark, and the mark between thousands.
    """

    kinds: dict[str, str]
    header: list[str]
    optional: list[str]
    marks: Marks

    @property
    def inputs(self) -> dict[str, str]:
        return {name: kind for name, kind in self.kinds.items() if not kind.startswith("ignore")}

    @property
    def left_out(self) -> dict[str, str]:
        others = (x for x in self.kinds.items() if x[1].startswith("ignore"))
        return {name: kind.partition(":")[2] or "as asked" for name, kind in others}


@configurable("trax.data")
def table_inputs(
    source: Source = gin.REQUIRED,
    *,
    label_column: str = "label",
    input_columns: str | Sequence[str] | None = None,
    kinds: Mapping[str, str] | None = None,
    task: TaskName = "auto",
    eval_source: Source | None = None,
    held_out: float = 0.1,
    batch_size: int | None = None,
    n_bins: int = 16,
    header: bool = True,
    decimal: DecimalMark | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
    seed: int | None = None,
) -> FileInputs:
    """Returns batches `(features, *images, targets, weights)`, with features `[batch, n]`.

    Each column's kind is inferred from its cells, and decides its features. Identifiers, and
    columns with only one value, are left out. The other arguments are those of `array_inputs`.

    Args:
        source: A table's file, a DataFrame, a Hugging Face data set, or an iterable of dicts.
        label_column: The column to predict.
        input_columns: The columns to use; by default all the others that may be of use.
        kinds: The kinds of some columns: 'number', 'category', 'boolean', 'date', 'text', 'set',
            'vector', 'image' or 'ignore'. A date may have its format, as in 'date:%d/%m/%Y'.
        task: 'classification', 'regression' or 'multilabel'. With 'auto', numbers mean regression
            if any is a fraction or over 20 differ, and lists mean multilabel.
        batch_size: By default 64, and 256 for over 10,000 rows.
        n_bins: The most quantiles that a number's features tell apart. A wide table gets fewer.
        decimal: The decimal mark; by default it is inferred, like `thousands`.
    """
    files = run_files.files_for(table_inputs, locals())
    has_labels = files.purpose != "prediction"
    asked = [] if input_columns is None else as_names(input_columns)
    reading = Reading(encoding, header)
    if (saved := files.value(run_files.KINDS)) is None:
        table = reading.stored(require_a_source(source), asked, [label_column], has_labels)
        layout = _inferred_layout(table, label_column, asked, kinds or {})
    else:
        layout = _Layout(**saved)
        _require_the_runs(layout, asked, kinds or {})
    reading = dataclasses.replace(reading, optional=layout.optional, names=layout.header)
    if saved is not None:
        columns = list(layout.inputs)
        table = reading.stored(require_a_source(source), columns, [label_column], has_labels)
        _require_rows_as_meant(table, layout, header)

    if (task := known_task(task, files)) == "auto":
        task = infer_task(table.cells(label_column), is_a_table=True)
    numeric = [name for name, kind in layout.inputs.items() if kind == "number"]
    numeric += [label_column] if task == "regression" else []
    layout.marks = _marks(table, numeric, layout.marks, decimal, thousands)
    files.get_or_create(run_files.KINDS, lambda: dataclasses.asdict(layout))
    target = target_field(task, label_column, layout.marks)
    usual_size = 256 if len(table.rows) > _MANY_ROWS else 64
    return read_task(
        Task(_fields(table, layout, n_bins), target, reading=reading, left_out=layout.left_out),
        table,
        eval_source=eval_source,
        held_out=held_out,
        batch_size=usual_size if batch_size is None else batch_size,
        seed=seed,
        files=files,
    )


def _inferred_layout(
    table: StoredRows, label_column: str, asked: Sequence[str], kinds: Mapping[str, str]
) -> _Layout:
    header = list(table.counts)
    given = _by_column(kinds, header)
    if label_column in (*asked, *given):
        raise ValueError(
            f"{label_column!r} is the label, so it is no input and has no kind. To say what to "
            "predict, pass --task."
        )
    found = {}
    for name in asked or [x for x in header if x != label_column]:
        cells = table.cells(name)
        kind = given.get(name) or infer_kind(name, cells)
        if not asked and name not in given:
            why = why_useless(name, kind, cells, name == header[0], len(table.rows))
            kind = f"ignore:{why}" if why else kind
        if kind == "image":
            kind += ":" + "x".join(map(str, suitable_shape(table.sample, name)))
        found[name] = kind
    optional = [name for name in header if table.counts[name] < len(table.rows)]
    return _Layout(found, header, optional, (".", None))


def _by_column(kinds: Mapping[str, str], header: Sequence[str]) -> dict[str, str]:
    """Checks the kinds that were given, and spells their columns as the header does."""
    for name, kind in kinds.items():
        if str(kind).partition(":")[0] not in KINDS:
            raise ValueError(f"The kind of {name!r} must be one of {KINDS}; got {kind!r}.")
    names = match_columns(header, list(kinds), "--kind")
    return {own: kinds[name] for own, name in zip(header, names, strict=True) if name in kinds}


def _require_the_runs(layout: _Layout, asked: Sequence[str], kinds: Mapping[str, str]) -> None:
    if asked and list(asked) not in (list(layout.kinds), list(layout.inputs)):
        raise other_columns(list(layout.inputs), asked)
    for name, kind in _by_column(kinds, layout.header).items():
        if not (own := layout.kinds.get(name, kind)).startswith(kind):
            raise ValueError(
                f"The run reads {name!r} as {own}. For {kind}, start a new run in another folder."
            )


def _require_rows_as_meant(table: StoredRows, layout: _Layout, has_header: bool) -> None:
    """Catches two sources that could be read, but hardly as they are meant."""
    cells = table.rows[0].cells
    takes_lists = set(layout.inputs.values()) <= {"set", "vector"}
    if (
        isinstance(table.source, Mapping)
        and all(map(is_a_list, cells.values()))
        and not takes_lists
    ):
        raise ValueError("A dict is one row. For a dict of columns, pass `pandas.DataFrame(it)`.")
    if not has_header and layout.left_out and len(cells) < len(layout.header):
        warnings.warn(
            "The rows have one cell fewer than the run's, so they are read without the label, as "
            f"{abridged([*cells])}. If they lack another column, add a header.",
            stacklevel=3,
        )


def _marks(
    table: StoredRows,
    columns: Sequence[str],
    usual: Marks,
    decimal: DecimalMark | None,
    thousands: str | None,
) -> Marks:
    """Returns the marks that were given, or else those of the file at hand."""
    if decimal or thousands:
        return decimal or ("," if thousands == "." else "."), thousands
    cells = (cell for name in columns for cell in table.cells(name) if isinstance(cell, str))
    return number_marks((without_unit(cell.strip())[0] for cell in cells), (usual[0], usual[1]))


def _fields(table: StoredRows, layout: _Layout, n_bins: int) -> list[Field[Any]]:
    require_positive(n_bins=n_bins)
    n_numbers = sum(kind == "number" for kind in layout.kinds.values())
    n_bins = min(n_bins, max(1, _MOST_BINS // max(1, n_numbers)))
    features, images = [], []
    for name, kind in layout.inputs.items():
        if kind.startswith("image"):
            height, width, n_channels = map(int, kind.partition(":")[2].split("x"))
            images.append(ImageField(name, shape=(height, width, n_channels)))
        else:
            features.append(field_of_kind(name, kind, table.cells(name), layout.marks, n_bins))
    if not features and images:
        raise ValueError("The only inputs are images. Train with the config `image_classifier`.")
    if not features:
        reasons = "".join(f" {x!r}: {why}." for x, why in list(layout.left_out.items())[:5])
        raise ValueError(
            f"No column of {abridged(layout.header)} is left as an input.{reasons} To use one, "
            "pass --kind COLUMN=KIND."
        )
    return [TableField(features), *images]
