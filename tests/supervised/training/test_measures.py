import functools

import gin
import numpy as np
import pytest

from stackwise import config, data, optimizers
from stackwise import layers as tl
from stackwise.supervised import EvalTask, TrainTask, building, from_gin, train
from tests.helpers import X, with_random_weights


@gin.configurable
def power_error(outputs, targets, *, power=2):
    return (abs(outputs - targets) ** power).mean()


@gin.configurable
def make_error(power):
    return functools.partial(power_error, power=power)


def test_functions_serve_as_the_loss_and_the_metrics():
    model = with_random_weights(tl.Dense(4, use_bias=False), X)
    w, batches = model.weights, [(X[:3], 2 * X[:3]), (X[3:], 2 * X[3:])]
    loop = train(
        None,
        model,
        power_error,
        data.Inputs(lambda _: [(X, 2 * X)], lambda _: batches),
        optimizers.SGD(0.1),
        None,
        steps=1,
        eval_steps=None,
        metrics={"l1": functools.partial(power_error, power=1), "mean": lambda y: y.mean()},
    )
    w = w - 0.1 * 2 * X.T @ (X @ w - 2 * X) / X.size
    expected = [((X @ w - 2 * X) ** 2).mean(), abs(X @ w - 2 * X).mean(), (X @ w).mean()]
    found = [loop.metrics[f"eval/{name}"] for name in ("loss", "l1", "mean")]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_tasks_call_functions_by_their_names():
    assert TrainTask([(X, X)], power_error, optimizers.SGD()).loss_name == "power_error"
    assert EvalTask([(X, X)], make_error(1)).metric_names == ["power_error"]
    assert EvalTask([(X, X)], [lambda y: y, lambda y: y]).metric_names == ["lambda", "lambda_2"]


@pytest.mark.parametrize(
    "bindings",
    [
        ["train.loss_fn = @power_error", "power_error.power = 3"],
        ["train.loss_fn = @a/make_error", "a/make_error.power = 3"],
    ],
)
def test_gin_may_bind_a_functions_options_or_a_makers_arguments(bindings):
    config.load_config(bindings=bindings)
    loss = building.build_measure("loss_fn", from_gin.configured("loss_fn"))
    assert loss((np.array(3.0), np.array(1.0))) == 8


@pytest.mark.parametrize("maker", [tl.L2Loss, tl.PerMember, tl.Dense, functools.partial(tl.Dense)])
def test_what_makes_a_layer_is_not_taken_for_a_function_of_arrays(maker):
    with pytest.raises(TypeError, match="metrics must be an instance of Layer"):
        EvalTask([(X, X)], [maker])


def test_a_users_maker_with_arguments_is_found_out_when_it_runs():
    task = TrainTask([X], lambda smoothing: tl.L2Loss(), optimizers.SGD())
    with pytest.raises(tl.LayerError, match="made a layer, not a number"):
        task.loss_layer(X)


def test_functions_that_could_be_misread_are_refused():
    with pytest.raises(ValueError, match=r"`weights=None`.*keyword-only"):
        EvalTask([(X, X)], [lambda outputs, targets, weights=None: 0])
    with pytest.raises(TypeError, match="metrics must be a dict"):
        building.build_metrics(power_error)
