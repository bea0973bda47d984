import numpy as np
import pytest
from data.helpers import all_eval_rows, written

from stackwise import data
from stackwise.data.readers.numbers import NumberParser, number_marks


def parsed(cells, **options):
    return NumberParser(**options).vector(cells, "abc"[: len(cells)], "a.csv:2").tolist()


@pytest.mark.parametrize(
    ("cell", "options", "expected"),
    [
        (" -1.5e2 ", {}, -150),
        ("0.5", {}, 0.5),
        ("16777218", {}, 16777218),
        ("\uff11\uff0e\uff15", {}, 1.5),
        ("TRUE", {}, 1),
        (False, {}, 0),
        (1.5, {"decimal": ","}, 1.5),
        ("1,234,567.5", {"thousands": ","}, 1234567.5),
        ("-1.234,5", {"decimal": ",", "thousands": "."}, -1234.5),
        ("1\u202f234,5", {"decimal": ",", "thousands": " "}, 1234.5),
    ],
)
def test_numbers_as_people_type_them(cell, options, expected):
    assert parsed([cell], **options) == [expected]
    assert parsed(["true", cell], **options) == [1, expected]  # This row is read cell by cell.


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("1e39", {}, "too large for float32"),
        ("-1e999", {}, "too large for float32"),
        (10**400, {}, "too large for float32"),
        ([1, -1e39], {}, "too large for float32"),
        ("inf", {}, "no finite number"),
        ([1, np.nan], {}, "no finite number"),
        ("1_2", {}, "no finite number"),
        (None, {}, "no finite number"),
        ([[1], [1, 2]], {}, "lists of different lengths"),
        ("1,234", {}, "set `thousands=','`; if ',' is the decimal mark, set `decimal=','`.$"),
        ("1,234.5", {}, "separates thousands, set `thousands=','`.$"),
        ("1.234,5", {}, "set `thousands='.'` and `decimal=','`.$"),
        ("12,34", {"thousands": ","}, "mark: if ',' is the decimal mark"),
    ],
    ids=range(13),
)
def test_what_is_no_number_is_refused_with_the_cause(cell, options, message):
    with pytest.raises(ValueError, match=f"^a.csv:2: 'b' holds .*{message}"):
        parsed(["1", cell], **options)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("02134", "without its leading zeros"),
        ("16777217", "rounds to 16777216"),
        (str(2**70 + 1), f"rounds to {2**70}"),
    ],
)
def test_a_number_that_changes_is_reported_once(cell, message, tmp_path):
    path = written(tmp_path, "a.csv", f"a,b,label\n1,2,x\n1,{cell},y\n1,{cell},y\n")
    with pytest.warns(UserWarning, match=f"a.csv:3: 'b' holds .*{message}") as warnings:
        inputs = data.array_inputs(path, eval_source=path)
    assert (len(warnings), all_eval_rows(inputs)[0][1, 1]) == (1, np.float32(cell))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.uint32, list])
def test_integers_beyond_int32_make_every_batch_float32(dtype):
    rows = [[1], [3_000_000_001]]
    source = list(zip(rows, "ab", strict=True)) if dtype is list else (dtype(rows), np.arange(2))
    with pytest.warns(UserWarning, match="3000000001, which float32 rounds to 3000000000"):
        inputs = data.array_inputs(source, eval_source=source, batch_size=1)
    batches = [(x.dtype, x.item()) for x, _, _ in inputs.eval_stream(1)]
    assert batches == [(np.float32, 1), (np.float32, 3e9)]


@pytest.mark.parametrize("is_a_target", [False, True])
def test_an_array_beyond_float32_is_refused_with_its_row(is_a_target):
    arrays = np.array([1, 2, 1e39]), np.ones(3)
    with pytest.raises(ValueError, match=r"row 2: .*too large for float32"):
        data.array_inputs(arrays[::-1] if is_a_target else arrays, regression=True)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("$1,200.50", 1200.5), ("-$5", -5), ("7 €", 7), ("12.5%", 0.125), (2**24 + 1, 2**24 + 1)],
)
def test_amounts(cell, expected):
    assert NumberParser(thousands=",").amount(cell, "a", "a.csv:2") == expected


@pytest.mark.parametrize("cell", ["5€50", "$", "$5%", "(5)", "£5"])
def test_an_unclear_amount_or_one_in_another_currency_is_refused(cell):
    parser = NumberParser()
    parser.amount("5€" if "€" in cell else "$5", "a", "a.csv:2")
    with pytest.raises(ValueError, match=r"a\.csv:3: 'a' holds"):
        parser.amount(cell, "a", "a.csv:3")


@pytest.mark.parametrize(
    ("texts", "marks"),
    [
        (["1", "1.234"], (".", None)),
        (["1,5", "1,234"], (",", None)),
        (["1,234", "2.5"], (".", ",")),
        (["1.234", "2,5"], (",", ".")),
        (["1.234.567"], (",", ".")),
        (["1 234"], (".", " ")),
        (["1,234"], (".", None)),  # It could be either, so the parser refuses it.
    ],
)
def test_the_marks_of_a_column(texts, marks):
    assert number_marks(texts) == marks


def test_the_usual_marks_settle_a_doubt():
    assert number_marks(["1,234"], usual=(",", None)) == (",", None)
