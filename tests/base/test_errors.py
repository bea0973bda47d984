import inspect
import pickle
import traceback

import numpy as np
import pytest

from stackwise import layers as tl
from stackwise import models, shapes

X = np.ones((2, 3), np.float32)


def failure(action, *args):
    with pytest.raises(tl.LayerError) as caught:
        action(*args)
    return caught.value


def test_an_error_gives_the_path_the_line_the_shapes_and_the_cause():
    dense, line = tl.Dense(4), inspect.currentframe().f_lineno
    model = tl.Serial(tl.Relu(), tl.Serial(dense, name="Block"), dense)
    dense.init(shapes.ShapeDtype((2, 5)))
    error = failure(model, X)
    assert error.path == "Serial/1.Block/0.Dense_4"
    assert "last axis is 5" in str(error)
    assert "float32[2,3]" in str(error)
    assert f"{__file__}:{line}" in str(error)
    assert isinstance(error.__cause__, ValueError)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_users_layer_is_located_where_it_is_made_not_in_its_constructor():
    class Unfinished(tl.Layer):
        def __init__(self):
            super().__init__()

    layer, line = Unfinished(), inspect.currentframe().f_lineno
    message = str(failure(layer, X))
    assert f"{__file__}:{line}" in message
    assert "NotImplementedError: Unfinished must define `forward`" in message


def test_a_shared_layer_has_the_path_of_its_first_use():
    flatten = tl.Flatten()
    assert failure(tl.Serial(flatten, tl.Mean(), flatten), X).path == "Serial/0.Flatten_keep1"


def test_an_unlisted_layer_is_named_after_its_holder():
    model = tl.Serial(tl.Fn("Holder", lambda x: tl.Flatten(5)(x)))
    assert failure(model, X).path == "Serial/0.Holder/Flatten_keep5"


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (tl.Embedding(9, 4), np.ones(2, np.int32)),
        (tl.Dense(2), X),
        (tl.Dense(2, use_bias=False), X),
        (tl.LayerNorm(), X),
        (tl.BatchNorm(axis=0), X),
        (tl.ThresholdedLinearUnit(), X[:, :1]),
        (tl.PositionalEncoding(), X[None]),
        (tl.CausalDepthwiseConv(), X[None]),
        (tl.Weights(tl.RandomNormalInitializer()), ()),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_layer_without_weights_says_to_call_init(layer, x, backend):
    first_line = str(failure(layer, x)).splitlines()[0]
    assert "model.init(" in first_line
    assert "init_from_file" in first_line


@pytest.mark.parametrize("loss", [tl.CrossEntropyLoss, tl.WeightedCategoryCrossEntropy])
def test_missing_loss_weights_are_named(loss):
    model = tl.Serial(tl.Dense(2), loss())
    error = failure(model.init, shapes.signature((X, np.zeros(2, np.int32))))
    assert error.path == f"Serial/1.{loss.__name__}"
    assert "lacks loss weights" in str(error)
    assert "AddLossWeights" in str(error)


def test_ids_with_an_extra_axis_give_one_short_error():
    model, line = models.TransformerLM(7, 4, 6, 1, 2), inspect.currentframe().f_lineno
    error = failure(model.init, shapes.ShapeDtype((2, 5, 1), np.int32))
    assert "Expected [batch, length, depth], but got (2, 5, 1, 4)" in str(error)
    assert f"{__file__}:{line}" in str(error)
    assert len(str(error).splitlines()) == 4
    assert len(traceback.extract_tb(error.__traceback__)) <= 4


def test_too_few_outputs_are_blamed_on_the_layer_that_returned_them():
    model = tl.Serial(tl.Fn("Short", lambda x: x, n_out=2), tl.Add())
    assert failure(model, (X, X)).path == "Serial/0.Short"


def test_a_function_that_returns_nothing_is_refused():
    assert "returned None" in str(failure(tl.Fn("Forgetful", lambda x: None), X))
