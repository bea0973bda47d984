import datetime
import pathlib

import numpy as np
import pytest

from stackwise.data.readers.rows import iterable_rows

pandas = pytest.importorskip("pandas")
polars = pytest.importorskip("polars")
pyarrow = pytest.importorskip("pyarrow")

NOON = datetime.datetime(2024, 1, 31, 12)
CELLS = [
    {"share": 0.1, "n": 2**60 + 1, "text": "a", "ok": True, "when": NOON},
    dict.fromkeys(["share", "n", "text", "ok", "when"]),
]
TYPES = ["float32", "int64", "string", "bool", "timestamp[ns]"]
TABLE = pyarrow.Table.from_pylist(CELLS, pyarrow.schema(zip(CELLS[0], TYPES, strict=True)))
NULLABLE = {pyarrow.int64(): pandas.Int64Dtype()}


def cells_of(items, inputs=(), labels=()):
    return [row.cells for row in iterable_rows(items, inputs, labels)]


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x.to_batches()[0],
        lambda x: x.to_reader(),
        lambda x: x.to_pandas(types_mapper=NULLABLE.get),
        lambda x: x.to_pandas(types_mapper=NULLABLE.get).astype("category"),
        lambda x: x.to_pandas(types_mapper=pandas.ArrowDtype),
        lambda x: x.to_pandas(types_mapper=NULLABLE.get).set_index("share"),
        polars.DataFrame,
        lambda x: pytest.importorskip("datasets").Dataset(x),
        lambda x: pytest.importorskip("datasets").Dataset(x).to_iterable_dataset(),
    ],
)
def test_every_frame_gives_the_same_plain_cells(convert):
    assert repr(cells_of(convert(TABLE))) == repr(CELLS)


def test_names_are_matched_as_in_files():
    assert cells_of(pandas.DataFrame([[1, 2]], columns=[0, "My_Label"]), ["0"], ["my label"]) == [
        {"0": 1, "my label": 2}
    ]
    with pytest.raises(ValueError, match="more than one column 'a'"):
        cells_of(pandas.DataFrame([[1, 2]], columns=["a", "a"]), ["a"])


def test_items_give_plain_inputs_and_keep_their_labels():
    items = [(np.float32(0.1), np.float32(0.1)), {"x": pandas.NA, "y": pandas.NaT}]
    first, second = cells_of(items, ["x"], ["y"])
    assert (first["x"], type(first["y"]), second) == (0.1, np.float32, {"x": None, "y": None})
    assert type(items[1]["x"]) is type(pandas.NA)


@pytest.mark.parametrize(
    "items", ["ab", ["ab"], {"text": "ab"}, [pathlib.Path("ab")], pandas.Series(["ab"])]
)
def test_one_input_needs_no_tuple(items):
    assert cells_of(items, ["text"]) == [{"text": "ab"}]


def test_what_has_no_rows_yet_is_refused():
    with pytest.raises(ValueError, match=r"collect\(\)"):
        cells_of(polars.LazyFrame({"x": [1]}))
    datasets = pytest.importorskip("datasets")
    with pytest.raises(ValueError, match=r"Choose one, as in `dataset\['train'\]`"):
        cells_of(datasets.DatasetDict(train=datasets.Dataset(TABLE)))
