import numpy as np
import pytest
import scipy.special
from data.helpers import all_eval_rows, fitted_and_encoded
from numpy.testing import assert_allclose

from stackwise import data
from stackwise.data.fields import CategoryField
from stackwise.data.readers.rows import Row


def test_labels_are_named_in_order_whatever_their_spelling(tmp_path):
    def names_and_ids(labels):
        examples = [([0.0], label) for label in labels]
        inputs = data.array_inputs(examples, eval_source=examples)
        return inputs.label_names, all_eval_rows(inputs)[1].tolist()

    assert names_and_ids(["pos", "Neg", " POS", "pos"]) == (["Neg", "pos"], [1, 0, 1, 1])
    assert names_and_ids(["10", 2, "2.0", -1]) == (["-1", "2", "10"], [2, 1, 1, 0])
    with pytest.warns(UserWarning, match="example 2: the labels 'a.' and 'a' count as two"):
        names_and_ids(["a", "b", "a."])
    with pytest.raises(ValueError, match="regression=True"):
        names_and_ids(np.linspace(0, 1, 50))


def test_labels_come_back_in_their_commonest_spelling():
    field = CategoryField("mood")
    ids = fitted_and_encoded(field, ["Good", "bad", " GOOD", "Good", np.array([7.0])])
    assert (ids.tolist(), ids.dtype) == ([2, 1, 2, 2, 0], np.int32)
    predictions = field.decode(np.eye(3)[ids])
    assert [x["prediction"] for x in predictions] == ["Good", "bad", "Good", "Good", "7"]


def test_a_label_that_is_only_held_out_has_an_id():
    inputs = data.array_inputs([([0], "a"), ([0], "c")], eval_source=[([0], "b")])
    assert (inputs.label_names, all_eval_rows(inputs)[1].tolist()) == (["a", "b", "c"], [1])


def test_the_probability_is_the_softmax_in_float64():
    field = CategoryField("label")
    field.load(list("abcdefghij"))
    logits = np.random.default_rng(0).normal(1000, 3, (20, 10)).astype(np.float32)
    expected = scipy.special.softmax(logits.astype(np.float64), axis=1).max(axis=1)
    assert_allclose([x["probability"] for x in field.decode(logits)], expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("outputs", "message"), [([[0, 1, 2]], r"it gives 3\."), ([[0, np.nan]], "gives 2, with NaN")]
)
def test_outputs_that_fit_no_label_are_refused(outputs, message):
    field = CategoryField("label")
    field.load(["a", "b"])
    with pytest.raises(ValueError, match=rf"each of the labels \['a', 'b'\].*{message}"):
        field.decode(np.array(outputs))


def test_codes_and_large_integers_come_back_as_typed():
    labels = ["010", "007", str(2**64 + 1), str(2**64), "0"]
    field = CategoryField("code")
    ids = fitted_and_encoded(field, labels)
    assert ids.tolist() == [2, 1, 4, 3, 0]
    assert [x["prediction"] for x in field.decode(np.eye(5)[ids])] == labels
    with pytest.warns(UserWarning, match="row 1: the labels '7' and '07' count as two"):
        assert fitted_and_encoded(CategoryField("code"), ["07", "7"]).tolist() == [0, 1]


def test_a_run_that_stored_codes_without_their_zeros_keeps_their_ids():
    field = CategoryField("code")
    field.load(["7", "10"])
    values = [field.parse(Row("a.csv:2", {"code": "010"}))]
    with pytest.warns(UserWarning, match="a.csv:2: the label '010' is read as the run's '10'"):
        field.check(values)
    assert field.encode(values).tolist() == [1]
