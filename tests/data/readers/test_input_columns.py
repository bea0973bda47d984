import pytest
from data.helpers import all_eval_rows, written

from stackwise import data


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", ",a,label\n0,5,x\n1,6,y\n", "no name.*column 1"),
        ("a.csv", ",Unnamed: 0,a,,label\n0,0,5,,x\n1,1,6,,y\n", "no name.*column 1, 2, 4"),
        ("a.csv", "a,note,label\n5,,x\n6,fine,y\n", "no number in the first 2 rows.*'note'"),
        ("a.jsonl", '{"a": 5, "label": 0}\n{"a": 6, "b": 7, "label": 1}', "more columns"),
    ],
    ids=["index", "saved twice", "remarks", "a later key"],
)
def test_columns_that_are_no_inputs_are_left_out_aloud(name, content, message, tmp_path):
    path = written(tmp_path, name, content)
    with pytest.warns(UserWarning, match=f"{name}:2: .*{message}"):
        inputs = data.array_inputs(path, eval_source=path)
    assert all_eval_rows(inputs)[0].tolist() == [[5], [6]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,label\n5,n/a,x\n6,7,y\n", "a.csv:2: 'b' holds 'n/a'"),
        ("text,label\nfine,x\ndull,y\n", "a.csv:2: no named column .* has numbers"),
    ],
)
def test_a_missing_number_is_refused(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.array_inputs(written(tmp_path, "a.csv", content))
