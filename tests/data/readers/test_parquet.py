import datetime
import decimal

import pytest

from stackwise import data
from stackwise.data.readers.tables import table_rows

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.table(columns), path, row_group_size=300)
    return path


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pyarrow.array([0.1, float("nan"), None], "float32"), [0.1, None, None]),
        (pyarrow.array(["a", None, ""]).dictionary_encode(), ["a", None, ""]),
        ([decimal.Decimal("1.10")], [1.1]),
        ([decimal.Decimal(10**20 + 1)], [10**20 + 1]),
        (pyarrow.array([10**9], "timestamp[ns]"), [datetime.datetime(1970, 1, 1, 0, 0, 1)]),
        ([["a"], []], [["a"], []]),
        ([{"bytes": b"x"}], [{"bytes": b"x"}]),
        (list(range(1000)), list(range(1000))),
    ],
)
def test_cells_are_plain(column, expected, tmp_path):
    rows = data.read_table(write(tmp_path / "a.parquet", x=column), "x")
    assert repr([x for (x,) in rows]) == repr(expected)


def test_only_a_named_index_of_pandas_is_a_column(tmp_path):
    table = pytest.importorskip("pandas").DataFrame({"x": [1, 2]}, index=["a", "b"])
    for name, cells in [(None, {"x": 1}), ("id", {"x": 1, "id": "a"})]:
        table.rename_axis(name).to_parquet(tmp_path / "a.parquet")
        assert next(table_rows(tmp_path / "a.parquet", [])).cells == cells


def test_a_folders_parts_are_read_in_order_and_matched_by_name(tmp_path):
    write(tmp_path / "part-10.parquet", y=["b"], x=[10])
    write(tmp_path / "part-2.snappy.parquet", x=[2], y=["a"])
    for name in ("_SUCCESS", ".part-2.crc", "README.md"):
        (tmp_path / name).touch()
    assert list(data.read_table(tmp_path, ["x", "y"])) == [(2, "a"), (10, "b")]


def test_partitions_give_their_cells(tmp_path):
    table = pyarrow.table({"x": [1, 2, 3], "city": ["São Paulo", "a/b", None]})
    parquet.write_to_dataset(table, tmp_path, partition_cols=["city"])
    assert set(data.read_table(tmp_path, ["x", "city"])) == {
        (1, "São Paulo"),
        (2, "a/b"),
        (3, None),
    }


@pytest.mark.parametrize(
    ("other", "columns", "message"),
    [
        ("train-1.parquet", {"x": [1], "y": [1]}, "only one has 'y'"),
        ("test-0.parquet", {"x": [1]}, "both 'train' and 'test'"),
        ("_delta_log/0.parquet", {"x": [1]}, "Delta table"),
        ("more.csv", {"x": [1]}, "only Parquet parts"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(other, columns, message, tmp_path):
    write(tmp_path / "train-0.parquet", x=[0])
    write(tmp_path / other, **columns)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        data.read_table(tmp_path, "x")


def test_a_changed_byte_is_found_by_the_files_checksums(tmp_path):
    path = tmp_path / "a.parquet"
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    parquet.write_table(pyarrow.table({"x": ["hello"]}), path, **options)
    path.write_bytes(path.read_bytes().replace(b"hello", b"jello"))
    with pytest.raises(ValueError, match=r"a\.parquet cannot be read as Parquet"):
        data.read_table(path, "x")
