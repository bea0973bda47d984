"""What holds for every format of a table."""

import csv
import datetime
import gzip
import json
import sys
import tracemalloc

import pytest
from data.helpers import all_eval_rows, written
from numpy.testing import assert_array_equal

from stackwise import data
from stackwise.data.readers.tables import table_rows

openpyxl = pytest.importorskip("openpyxl")
pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
pytest.importorskip("ijson")

NAMES = ["text", "count", "share", "ok", "label"]
ROWS = [(f'"Ü",\n{i}', i - 5, i + 0.1, i % 3 == 0, f"00{i % 2}") for i in range(40)]


def saved(folder, suffix, names=NAMES, rows=ROWS):
    path, dicts = folder / f"a.{suffix}", [dict(zip(names, row, strict=True)) for row in rows]
    if suffix == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([names, *rows])
    elif suffix == "xlsx":
        book = openpyxl.Workbook()
        for row in [names, *rows]:
            book.active.append(row)
        book.save(path)
    elif suffix == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(dicts), path)
    else:
        path.write_text(json.dumps(dicts))
    return path


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("suffix", ["json", "xlsx", "parquet"])
def test_cells_keep_their_values_and_types(suffix, is_packed, tmp_path):
    path = saved(tmp_path, suffix)
    if is_packed:
        path = written(tmp_path, f"A.{suffix.upper()}.gz", gzip.compress(path.read_bytes()))
    assert repr(list(data.read_table(path, [name.upper() for name in NAMES]))) == repr(ROWS)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_dates_and_times_are_pythons(suffix, tmp_path):
    row = datetime.date(2024, 1, 31), datetime.datetime(2024, 2, 1), datetime.time(17, 30)
    assert list(data.read_table(saved(tmp_path, suffix, NAMES[:3], [row]), NAMES[:3])) == [row]


@pytest.mark.parametrize("source", ["json", "xlsx", "parquet", "pandas", "polars", "datasets"])
def test_every_source_holds_out_the_same_rows_as_csv(source, tmp_path):
    def held_out(source):
        inputs = data.array_inputs(source, input_columns=NAMES[1:4], held_out=0.3)
        return inputs.label_names, *all_eval_rows(inputs)

    if source in ("pandas", "polars", "datasets"):
        library = pytest.importorskip(source)
        make = library.Dataset.from_dict if source == "datasets" else library.DataFrame
        table = make(dict(zip(NAMES, map(list, zip(*ROWS, strict=True)), strict=True)))
    else:
        table = saved(tmp_path, source)
    for found, expected in zip(held_out(table), held_out(saved(tmp_path, "csv")), strict=True):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_memory_does_not_grow_with_the_rows(suffix, tmp_path):
    def peak(n_rows):
        path = saved(tmp_path, suffix, ["text"], [(f"{i:1000}",) for i in range(n_rows)])
        tracemalloc.start()
        assert sum(1 for _ in table_rows(path, ["text"])) == n_rows
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak(600) * 2 > peak(3000)


@pytest.mark.parametrize(
    ("suffix", "module"), [("json", "ijson"), ("xlsx", "openpyxl"), ("parquet", "pyarrow")]
)
def test_a_missing_library_gives_its_install_command(suffix, module, tmp_path, monkeypatch):
    path = saved(tmp_path, suffix)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install ".\[tables\]"'):
        data.read_table(path, "text")


@pytest.mark.parametrize("suffix", ["json", "xlsx", "parquet"])
def test_a_file_that_is_cut_short_or_lacks_a_column_is_named(suffix, tmp_path):
    path = saved(tmp_path, suffix)
    with pytest.raises(ValueError, match=rf"a\.{suffix}.*no column 'size' among 'text'"):
        data.read_table(path, "size")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=rf"a\.{suffix}.* (not JSON|damaged|cannot be read)"):
        data.read_table(path, "text")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_a_file_with_the_wrong_suffix_is_told_its_own(suffix, tmp_path):
    with pytest.raises(ValueError, match=rf"a\.csv is a .* \.{suffix}"):
        data.read_table(saved(tmp_path, suffix).rename(tmp_path / "a.csv"), "text")


def test_an_old_workbook_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"old format \.xls\. Save it as"):
        data.read_table(written(tmp_path, "a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"), "text")
