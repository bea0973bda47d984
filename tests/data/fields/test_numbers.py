import numpy as np
import pytest
from data.helpers import all_eval_rows, fitted_and_encoded, written

from stackwise import data
from stackwise.data.fields import NumberField


def test_numbers_in_a_table(tmp_path):
    path = written(tmp_path, "a.csv", "a;price;b\n1,5;3;2\n\N{MINUS SIGN}1,25;4,5;1e2\n")
    options = {"label_column": "price", "eval_source": path, "regression": True}
    with pytest.raises(ValueError, match=r"a.csv:2: 'a' holds '1,5'.*decimal=','"):
        data.array_inputs(path, **options)
    x, y, _ = all_eval_rows(data.array_inputs(path, decimal=",", **options))
    assert (x.tolist(), y.tolist()) == ([[1.5, 2], [-1.25, 100]], [[3], [4.5]])


@pytest.mark.parametrize(
    ("cells", "predictions"),
    [
        (["1,5", -2], [{"prediction": 1.5}, {"prediction": -2.0}]),
        ([[0.25, 3]], [{"prediction_0": 0.25, "prediction_1": 3.0}]),
    ],
)
def test_numbers_come_back(cells, predictions):
    field = NumberField("price", decimal=",")
    batch = fitted_and_encoded(field, cells)
    assert (batch.dtype, field.decode(batch)) == (np.float32, predictions)


def test_decoding_rounds_nothing_and_refuses_nan():
    assert NumberField("price").decode(np.array([0.1])) == [{"prediction": 0.1}]
    with pytest.raises(ValueError, match="with NaN"):
        NumberField("price").decode(np.array([1, np.nan]))


def test_another_count_of_numbers_is_refused_with_its_row():
    with pytest.raises(ValueError, match="row 1: 'price' holds 2 number"):
        fitted_and_encoded(NumberField("price"), [[1], [1, 2]])
