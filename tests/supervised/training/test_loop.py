import jax
import numpy as np
import pytest
from helpers import Hooks, X, assert_trees_equal, evaluated_loop, make_loop
from numpy.testing import assert_allclose

from stackwise import fastmath, shapes
from stackwise import layers as tl


def test_the_training_loss_is_the_mean_since_the_last_log_point():
    losses = []
    hooks = Hooks(on_step_end=lambda loop, step: losses.append(loop.metrics["train/loss"]))
    loop = evaluated_loop(eval_at=lambda step: step in (2, 5), callbacks=[hooks])
    loop.run(5)
    expected = [(2, np.mean(losses[:2])), (5, np.mean(losses[2:]))]
    assert_allclose(loop.history.get("train", "training/loss"), expected)


@pytest.mark.parametrize("is_optimized", [False, True])
def test_nothing_is_read_from_the_device_between_log_points(monkeypatch, is_optimized):
    class Unreadable:
        """Stands in for a result that the device has not finished."""

        def is_ready(self):
            return False

    fastmath.set_optimizations(is_optimized)
    loop = evaluated_loop(eval_at=lambda step: False)
    (trainer,) = loop.trainers

    def run(call, run=trainer._run):
        result = run(call)
        return jax.tree.map(lambda _: Unreadable(), result) if isinstance(result, dict) else result

    monkeypatch.setattr(trainer, "_run", run)
    monkeypatch.setattr(loop, "_report_the_end", lambda step: None)  # That is a log point.
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    with jax.transfer_guard_device_to_host("disallow"):
        loop.run(1100)
    assert loop.step == 1100


def test_the_seed_decides_the_weights():
    first, again, other = (evaluated_loop(random_seed=seed).model.weights for seed in (1, 1, 2))
    assert_trees_equal(first, again)
    assert not np.allclose(first[0][0], other[0][0])


def test_layers_that_have_weights_keep_them():
    trained, assigned = tl.Dense(3), tl.Dense(3)
    weights, _ = trained.init(shapes.signature(X))
    assigned.weights = (np.eye(3, dtype=np.float32), np.zeros(3, np.float32))
    loop = evaluated_loop(tl.Serial(trained, assigned, tl.Dense(2)))
    assert_trees_equal(loop.model.weights[:2], (weights, (np.eye(3), np.zeros(3))))
    assert loop.model.weights[2][0].shape == (3, 2)


def test_errors_in_a_loop_have_paths_from_the_models_root():
    with pytest.raises(tl.LayerError) as caught:
        evaluated_loop(tl.Serial(tl.Dense(2), tl.Flatten(2)))
    assert caught.value.path == "Serial/1.Flatten_keep2"


def test_summary_scalars_are_reported():
    loop = evaluated_loop(tl.Serial(tl.SummaryScalar("input"), tl.Dense(2)))
    loop.run(1)
    assert_allclose(loop.history.get("train", "metrics/summary_input"), [(1, X.mean())], rtol=1e-5)


def test_a_run_that_ends_between_evaluations_shows_its_last_loss(capsys):
    (loop := make_loop()).run(5)
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.split() == ["step", "5", "train/loss", f"{loop.metrics['train/loss']:.4f}"]
