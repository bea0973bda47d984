import gin
import jax
import numpy as np
import optax
import pytest
from helpers import assert_trees_close, leaves
from optimizers.wrappers.helpers import (
    BATCH,
    FIRST,
    gradients,
    history_under,
    plain_loss,
    regression_loop,
    regressor,
    trained,
)

import stackwise
from stackwise import data, supervised
from stackwise import layers as tl
from stackwise.checkpoints.record import read_record, write_record
from stackwise.distributed import FullyShard
from stackwise.optimizers import SGD, Accumulate, FromOptax, Graft, MovingAverage, Partition, Prune
from stackwise.supervised import EvalTask


@pytest.mark.parametrize(
    "transformation",
    [
        optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(optax.linear_schedule(0.1, 0, 5))),
        optax.MultiSteps(optax.noisy_sgd(0.1, key=0), 2),
    ],
    ids=["chain", "keys"],
)
def test_optax_resumes_and_is_sharded(transformation, devices, tmp_path):
    for _ in range(2):
        loop = regression_loop(
            transformation, output_dir=tmp_path, sharding=FullyShard(), **devices
        )
        loop.run(2)
    assert_trees_close(leaves(loop.model.weights), history_under(transformation, 4)[-1], atol=1e-5)
    matrices = [x for x in jax.tree.leaves(loop.tasks[0].optimizer.slots) if x.ndim == 2]
    assert {x.addressable_shards[0].data.size * loop.n_devices // x.size for x in matrices} == {1}


def test_optax_refuses_other_weights_until_that_is_undone():
    loop = regression_loop(optax.adam(0.1))
    loop.run(1)
    tl.freeze(loop.model, "0")
    for _ in range(2):
        with pytest.raises(ValueError, match="optax optimizer cannot follow"):
            loop.run(1)
    tl.unfreeze(loop.model)
    loop.run(2)
    assert_trees_close(leaves(loop.model.weights), history_under(optax.adam(0.1))[-1], atol=1e-5)


def plain_run(transformation, keywords=(), n_steps=3, loss=plain_loss, first=FIRST):
    """Returns the weights and the state after a loop of optax alone."""

    @jax.jit
    def step(weights, state):
        value, grad = jax.value_and_grad(loss)(weights)
        offered = {"value": value, "grad": grad, "value_fn": loss, "obj_fn": loss}
        offered["grad_fn"] = lambda w, _: jax.grad(loss)(w)
        given = {name: offered[name] for name in keywords}
        updates, state = transformation.update(grad, state, weights, **given)
        return optax.apply_updates(weights, updates), state

    result = first, transformation.init(first)
    for _ in range(n_steps):
        result = step(*result)
    return result


SEARCH_KEYWORDS = ["value", "grad", "value_fn"]
SEARCH = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(8))
ASCENT = optax.chain(optax.contrib.normalize(), optax.sgd(0.1))
PLATEAU = optax.contrib.reduce_on_plateau(patience=1, rtol=0.5)
SCHEDULE_FREE = optax.contrib.schedule_free_sgd(0.1)


@pytest.mark.parametrize(
    ("transformation", "keywords"),
    [
        (optax.chain(optax.sgd(0.1), PLATEAU), ["value"]),
        (optax.contrib.sophia(0.01, clip_threshold=None, eps=0.1, gamma=100.0), ["obj_fn"]),
        (optax.contrib.sam(optax.sgd(0.1), ASCENT, opaque_mode=True), ["grad_fn"]),
        pytest.param(optax.lbfgs(), SEARCH_KEYWORDS, marks=pytest.mark.slow),
    ],
    ids=["plateau", "sophia", "sam", "lbfgs"],
)
def test_optax_gets_the_loss(transformation, keywords):
    assert_trees_close(trained(transformation), plain_run(transformation, keywords)[0], atol=1e-4)


def test_the_loss_reaches_a_line_search_inside_wrappers_and_on_several_devices(all_devices):
    inner = Prune(Graft(SEARCH, SEARCH), 0.0, 0, 0)
    found = trained(MovingAverage(Accumulate(inner, 2)), n_devices=4, sharding=FullyShard())
    assert_trees_close(found, plain_run(SEARCH, SEARCH_KEYWORDS)[0], atol=1e-4)


def test_a_line_search_in_a_part_holds_the_other_weights_still():
    model = regressor()
    tl.freeze(model, "0")
    optimizer = Partition({"0": SGD(), "2": SEARCH})
    found = trained(optimizer, model=model, n_devices=1, parallelism="per_device")
    last, _ = plain_run(
        SEARCH, SEARCH_KEYWORDS, loss=lambda w: plain_loss(FIRST[:2] + w), first=FIRST[2:]
    )
    assert_trees_close(found, FIRST[:2] + last, atol=1e-4)


def test_only_true_learning_rates_are_logged():
    def rates(optimizer):
        (loop := regression_loop(optimizer)).run(1)
        return {name: x for name, x in loop.metrics.items() if "rate" in name}

    assert rates(MovingAverage(optax.sgd(0.1))) == {}
    parts = Partition({"0": optax.sgd(0.1), "*": SGD(0.5)})
    assert rates(parts) == {"train/part1/learning_rate": 0.5}


def test_schedule_free_evaluates_and_loads_its_evaluation_weights(tmp_path):
    transformation = optax.chain(optax.clip(1.0), SCHEDULE_FREE)
    for _ in range(2):
        loop = regression_loop(
            transformation, output_dir=tmp_path, eval_tasks=EvalTask([BATCH], [])
        )
        loop.run(2)
    weights, state = plain_run(transformation, n_steps=4)
    expected = optax.contrib.schedule_free_eval_params(state[1], weights)
    assert_trees_close(leaves(loop.model.weights), weights, atol=1e-5)
    assert loop.run_evals()["eval/loss"] == pytest.approx(float(plain_loss(expected)), rel=1e-5)
    (model := regressor()).init_from_file(tmp_path, averaged=True)
    assert_trees_close(leaves(model.weights), expected, atol=1e-5)


def test_schedule_free_for_some_weights_under_pruning():
    parts = optax.partition(
        {"free": SCHEDULE_FREE, "plain": optax.sgd(0.1)}, ["free"] + ["plain"] * 3
    )
    (loop := regression_loop(Prune(parts, 0.5, 2, 2))).run(3)
    ours, evaluated = leaves(loop.model.weights), leaves(loop.eval_model.weights)
    assert_trees_close(evaluated[1:], ours[1:])
    np.testing.assert_array_equal(evaluated[0] != ours[0], ours[0] != 0)


def test_a_schedule_free_run_that_was_saved_without_evaluation_weights_goes_on(tmp_path):
    regression_loop(SCHEDULE_FREE, output_dir=tmp_path).run(2)
    record = read_record(tmp_path / "model.safetensors")
    record.trees.update({name: x[:-1] for name, x in record.trees.items() if "/slots/" in name})
    write_record(tmp_path / "model.safetensors", record)
    (loop := regression_loop(SCHEDULE_FREE, output_dir=tmp_path)).run(1)
    weights, state = plain_run(SCHEDULE_FREE)
    expected = optax.contrib.schedule_free_eval_params(state, weights)
    assert_trees_close(leaves(loop.eval_model.weights), expected, atol=1e-5)


def test_lookahead_trains_its_fast_weights_and_evaluates_its_slow_ones():
    transformation = optax.lookahead(optax.sgd(0.1), 2, 0.5)
    pair = optax.LookaheadParams.init_synced(FIRST)
    state = transformation.init(pair)
    for _ in range(3):
        updates, state = transformation.update(gradients(pair.fast), state, pair)
        pair = optax.apply_updates(pair, updates)
    (loop := regression_loop(transformation)).run(3)
    assert_trees_close(leaves(loop.model.weights), pair.fast, atol=1e-5)
    assert_trees_close(leaves(loop.eval_model.weights), pair.slow, atol=1e-5)


def test_a_finished_run_of_nested_contrib_optimizers_predicts_with_evaluation_weights(tmp_path):
    gin.parse_config("""
        train.model = @Dense()
        Dense.n_units = 2
        train.loss_fn = @L2Loss
        train.steps = 3
        train.eval_steps = 1
        train.optimizer = @FromOptax()
        FromOptax.transformation = 'contrib.schedule_free'
        FromOptax.options = {'base_optimizer': @inner/FromOptax(), 'learning_rate': 0.1}
        inner/FromOptax.transformation = 'sgd'
        inner/FromOptax.options = {'learning_rate': 0.1}
    """)
    with pytest.warns(UserWarning, match="will lack train.inputs"):
        loop = supervised.train(tmp_path, inputs=data.Inputs(lambda _: [BATCH]))
    found = stackwise.load(tmp_path).model.weights
    assert_trees_close(found, loop.eval_model.weights, atol=1e-6)
    assert not np.allclose(found[0], loop.model.weights[0], atol=1e-4)


def stateless(update):
    return optax.GradientTransformationExtraArgs(lambda _: (), update)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FromOptax("contrib.moun"), "no function 'contrib.moun'.*'contrib.muon'"),
        (lambda: optax.contrib.dpsgd(0.1, 1.0, 1.0, key=0, momentum=0.9), "gradient per example"),
        (lambda: stateless(lambda g, s, w: ([x[0] for x in g], s)), "gradient per example"),
        (lambda: stateless(lambda g, s, w, *, fisher: (g, s)), "(?s)it can have value.*'fisher'"),
        (lambda: Graft(SGD(), SCHEDULE_FREE), "without `Graft`"),
        (lambda: optax.flatten(SCHEDULE_FREE), "Put it outside"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(make, message):
    with pytest.raises(ValueError, match=message):
        trained(make())


def test_a_hessian_through_reversible_layers_is_refused():
    block = tl.ReversibleSerial(tl.ReversibleHalfResidual(tl.Dense(4)))
    model = tl.Serial(tl.Dup(), block, tl.Add(), tl.Dense(2))
    with pytest.raises(NotImplementedError, match=r"second derivatives, but .*Reversible"):
        trained(optax.contrib.sophia(0.1), model=model)
