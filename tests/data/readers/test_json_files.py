import json

import pytest
from data.helpers import written

from stackwise import data

pytest.importorskip("ijson")

CELLS = ["é😀\n\\", 10**30, -0.1, 1e-7, True, None, [1, {"item": 2}], {"a": []}, "x" * 100_000]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_array_gives_what_pythons_json_does(indent, encoding, tmp_path):
    text = json.dumps([{"x": x} for x in CELLS], indent=indent, ensure_ascii=indent is None)
    path = written(tmp_path, "a.json", f"\n {text}\n".encode(encoding))
    assert [x for (x,) in data.read_table(path, "x", encoding=encoding)] == CELLS


def test_a_json_file_may_hold_lines_or_nothing(tmp_path):
    for content, rows in [('{"x": 1}\n{"x": 2}\n{"x": 3}', [(1,), (2,), (3,)]), ("[]", [])]:
        assert list(data.read_table(written(tmp_path, "a.json", content), "x")) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"x": 1},\n2]', "a.json:2, item 1: the item is no object"),
        ('[{"x": 1},\n{"y": 1}]', "a.json:2, item 1: there is no column 'x'"),
        ('[{"x": 1},\n{"x": 1, "x": 2}]', "a.json:2: the key 'x' comes more than once"),
        ('[{"x": "\\ud83d"}]', "a.json:1, item 0: .*lone surrogate"),
        ('[{"x": 1}]\n[{"x": 2}]', "a.json:2: the file is not JSON"),
        ('[{"x": 1},', "a.json:1: the file is not JSON"),
        ('[{"x": "\\q"}]', "a.json:1: the file is not JSON"),
        ('[{"x": NaN}]', "write null for NaN"),
        ('{"x": {"0": 1, "1": 2}}', "orient='records'"),
        ('{\n"rows": [{"x": 1}]\n}', "a.json:1: .* or one array"),
    ],
)
def test_refusals(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.read_table(written(tmp_path, "a.json", content), "x")
