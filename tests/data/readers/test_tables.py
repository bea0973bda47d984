import gzip
import json

import pytest
from data.helpers import CSV, all_eval_rows, written

from stackwise import data

ROWS = [("Fine, really.", "pos"), ('So "dull"\nü', "neg"), ("Good", "pos")]


def with_delimiter(delimiter):
    return (
        CSV.replace("t,l", f"t{delimiter}l")
        .replace(",pos", f"{delimiter}pos")
        .replace(",neg", f"{delimiter}neg")
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", with_delimiter(";")),
        ("a.tsv", with_delimiter("\t")),
        ("a.csv", "\n" + CSV.replace("pos\n", "pos,\n\n,\n  \n")),
        ("a.csv", CSV.replace("text,label", " TEXT , Label")),
        ("A.CSV.GZ", gzip.compress(CSV.encode(), mtime=0)),
        ("a.jsonl", "\n\n".join(json.dumps({"Label": y, "text": x, "id": 1}) for x, y in ROWS)),
    ],
    ids=["clean", "windows", "semicolons", "tabs", "blanks", "case", "gzip", "jsonl"],
)
def test_tables_read_alike_however_they_were_saved(name, content, tmp_path):
    assert list(data.read_table(written(tmp_path, name, content), ["text", "label"])) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_another_encoding_is_reported_once_unless_it_is_named(encoding, name, delimiter, tmp_path):
    path = written(tmp_path, name, with_delimiter(delimiter).encode(encoding))
    with pytest.warns(UnicodeWarning, match=f"{name}:4: the file is not UTF-8") as warnings:
        assert list(data.read_table(path, ["text", "label"])) == ROWS
    assert len(warnings) == 1
    assert list(data.read_table(path, ["text", "label"], encoding=encoding)) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_header_may_have_line_breaks(delimiter, tmp_path):
    content = '"Unit\r\nprice","a, b;\nc",label\n007,2,x\n1,2\n'.replace(",", delimiter)
    path = written(tmp_path, "a.csv", content)
    with pytest.raises(ValueError, match=r"a\.csv:5: the row has 2"):
        data.read_table(path, "label")
    written(tmp_path, "a.csv", content.removesuffix(f"1{delimiter}2\n"))
    assert list(data.read_table(path, ["unit price", "label"])) == [("007", "x")]


def test_columns_that_share_a_name_are_all_read(tmp_path):
    path = written(tmp_path, "a.csv", "a,a,A,a.1,a,label\n1,2,3,4,5,x\n6,7,8,9,10,y\n")
    inputs = data.array_inputs(path, eval_source=path)
    assert all_eval_rows(inputs)[0].tolist() == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]]
    assert inputs.files.value("columns.json") == ["a", "a.2", "A", "a.1", "a.3"]
    with pytest.raises(ValueError, match=r"a\.csv:1: there is more than one column 'a'"):
        data.read_table(path, "a")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "x\n" + "a" * 40, "a.csv:2: the line is longer than the limit of 30"),
        ("a.jsonl", '{"x": 1}\n' + "a" * 40, "a.jsonl:2: the line is longer than the limit of 30"),
        ("a.csv", "x\n" + "a\n" * 40 + '"' + "a\n" * 40, "a.csv:42: the row is longer than"),
    ],
    ids=["csv", "jsonl", "open quote"],
)
def test_lines_and_rows_have_a_limit(name, content, message, tmp_path, monkeypatch):
    for module in ("text_files", "data.readers.delimited"):
        monkeypatch.setattr(f"stackwise.{module}.LONGEST_LINE", 30)
    with pytest.raises(ValueError, match=message):
        data.read_table(written(tmp_path, name, content), "x")


def test_a_cell_may_be_longer_than_the_csv_modules_own_limit(tmp_path):
    path = written(tmp_path, "a.csv", "x\n" + "a" * 2**21)
    assert list(data.read_table(path, "x")) == [("a" * 2**21,)]


def test_a_title_is_passed_over_aloud(tmp_path):
    with pytest.warns(UserWarning, match="a.csv:3: this is the header"):
        rows = data.read_table(
            written(tmp_path, "a.csv", 'My "text, 2020\n\n' + CSV), ["text", "label"]
        )
    assert list(rows) == ROWS


@pytest.mark.parametrize("texts", [['"Wow" I said', "b"], ['"open', 'close"']])
def test_bare_quotes_in_a_tsv_swallow_no_row(texts, tmp_path):
    path = written(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{x}\t1\n" for x in texts))
    assert list(data.read_table(path, "text")) == [(x,) for x in texts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "Bad, so bad,neg\n", "a.csv:6: the row has 3 cell"),
        ("a.csv", CSV + "Total\n", "a.csv:6: the row has 1 cell"),
        ("a.csv", CSV + '"Open,neg\nx,pos\n', "a.csv:6: the row's quotes"),
        ("a.csv", CSV + CSV, "a.csv:6: the header comes again"),
        ("a.csv", CSV + "\ufeff" + CSV, "a.csv:6: the header comes again"),
        ("a.csv", CSV + "Hm,\n", "a.csv:6: the label is empty"),
        ("a.csv", "text,label,label\nx,a,b\n", "a.csv:1: there is more than one column 'label'"),
        ("a.csv", "text,label,\nx,a,b\n", "a.csv:2: the row has 3 cell.*header names 2"),
        ("a.jsonl", '{"text": "x", "text": "y", "label": 1}', "a.jsonl:1: the key 'text' comes"),
        ("a.jsonl", '\n{"text": "x\\ud83d", "label": 1}', "a.jsonl:2: 'text' .*lone surrogate"),
        ("a.jsonl", '{"text": NaN, "label": 1}', "a.jsonl:1: 'text' holds no text"),
        ("a.jsonl", "[" * 100_000, "a.jsonl:1: "),
        (
            "a.csv",
            "review,stars\nx,1\n",
            "a.csv:1: there is no column 'text' among 'review', 'stars'",
        ),
        ("a.csv", "Text,TEXT,label\nx,y,1\n", "more than one column 'text'"),
        ("a.csv", "text,label\n", "a.csv has no rows"),
        ("a.csv", "", "a.csv is empty"),
        ("a.csv", "text,label\n,a\n,b\n", "All the texts in"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "a.csv.gz is damaged"),
        (
            "a.jsonl",
            '{"text": "x", "label": 1}\n{"text": "y"}',
            "a.jsonl:2: there is no column 'label'",
        ),
        ("a.jsonl", '{"text": null, "label": 1}', "a.jsonl:1: 'text' holds no text"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text', "a.jsonl:2: the line is not JSON"),
    ],
    ids=range(21),
)
def test_what_is_unclear_is_refused_with_its_line(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.text_classification_inputs(written(tmp_path, name, content))
