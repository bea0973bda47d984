import gzip
import json

import pytest
from data.helpers import CSV, written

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
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", with_delimiter(";")),
        ("a.tsv", with_delimiter("\t")),
        ("a.csv", "\n" + CSV.replace("pos\n", "pos,\n\n,\n  \n")),
        ("a.csv", CSV.replace("text,label", " TEXT , Label")),
        ("A.CSV.GZ", gzip.compress(CSV.encode(), mtime=0)),
        ("a.jsonl", "\n\n".join(json.dumps({"Label": y, "text": x, "id": 1}) for x, y in ROWS)),
    ],
    ids=["clean", "windows", "utf-16", "semicolons", "tabs", "blanks", "case", "gzip", "jsonl"],
)
def test_tables_read_alike_however_they_were_saved(name, content, tmp_path):
    assert list(data.read_table(written(tmp_path, name, content), ["text", "label"])) == ROWS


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
        ("a.csv", CSV + "Hm,\n", "a.csv:6: the label is empty"),
        ("a.csv", CSV.encode("cp1252"), "a.csv:4: the file is not UTF-8"),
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
    ids=range(15),
)
def test_what_is_unclear_is_refused_with_its_line(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.text_classification_inputs(written(tmp_path, name, content))
