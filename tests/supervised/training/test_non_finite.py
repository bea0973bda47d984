"""What a `Loop` does about NaN and infinity."""

import jax
import numpy as np
import pytest
from helpers import BATCH, X, evaluated_loop, fitting, make_loop, saved_step
from numpy.testing import assert_equal

from stackwise import layers as tl
from stackwise import optimizers
from stackwise.fastmath import numpy as jnp

BAD_BATCH = (X * np.float32("nan"), *BATCH[1:])


def loop_on(batches, layers=(), **options):
    model = tl.Serial(tl.Dense(3), tl.BatchNorm(axis=0), layers, tl.Dense(2))
    optimizer = optimizers.Momentum(0.1)
    return make_loop(model, batches, optimizer=optimizer, sample_batch=BATCH, **options)


@pytest.mark.parametrize(
    ("n_steps", "reason"),
    [(5, "weights hold nan after step 5"), (7, "loss became nan at step 6"), (99, "at step 6")],
)
def test_a_diverged_run_stops_and_keeps_its_last_checkpoint(tmp_path, n_steps, reason):
    loop = evaluated_loop(
        lr_schedule=lambda step: np.nan if step == 5 else 0.1,
        n_steps_per_checkpoint=4,
        output_dir=tmp_path,
    )
    with pytest.raises(FloatingPointError, match=reason):
        loop.run(n_steps)
    assert loop.step == min(n_steps, 8)
    assert saved_step(tmp_path) == 4


def test_infinite_weights_never_replace_a_checkpoint(tmp_path):
    loop = loop_on([BATCH], output_dir=tmp_path)
    loop.run(2)
    loop.tasks[0].optimizer.opt_params["learning_rate"] = np.float32(1e38)
    loop.model.sublayers[-1].weights = jax.tree.map(lambda w: w * -1e4, loop.model.weights[-1])
    with pytest.raises(FloatingPointError, match="weights hold inf after step 3"):
        loop.run(1)
    assert saved_step(tmp_path) == 2


@pytest.mark.full_compilation
@pytest.mark.parametrize("n_devices", [1, 2])
def test_skipped_steps_change_nothing_and_are_counted(n_devices, capsys):
    options = fitting({"on_non_finite": "skip", "n_devices": n_devices})
    loop = loop_on([BATCH, BAD_BATCH, BAD_BATCH, BATCH], eval_at=lambda s: s == 4, **options)
    clean = loop_on([BATCH], eval_at=lambda step: step == 2, **options)
    loop.run(4)
    clean.run(2)

    def results(loop):
        loss = loop.history.get("train", "training/loss")[0][1]
        return jax.device_get(
            (loop.model.weights, loop.model.state, loop.tasks[0].optimizer.slots, loss)
        )

    assert_equal(results(loop), results(clean))
    assert loop.history.get("train", "metrics/skipped_steps") == [(4, 2)]
    assert capsys.readouterr().out.count("Skipped step 2, where the loss became nan.") == 1


def log():
    return tl.Fn("Log", lambda x: jnp.log(x))


def root():
    return tl.Fn("Root", lambda x: jnp.sqrt(x * 0))


@pytest.mark.parametrize(
    ("layers", "batches", "message"),
    [
        (log, [BATCH], r"loss became nan at step 1\. The first nan comes from Serial/2\.Log\."),
        (lambda: tl.Remat(tl.Residual(log())), [BATCH], r"comes from Serial/2\.Remat/.*\.Log\."),
        (
            lambda: tl.Fn("Blow", lambda x: jnp.exp(1e3 * x)),
            [BATCH],
            r"first inf comes from Serial/2\.Blow\. The first nan comes from Serial/3\.Dense_2",
        ),
        (root, [BATCH], r"gradients became nan.* in the gradient of Serial/2\.Root\."),
        (list, [BATCH, BAD_BATCH], r"at step 2\. The batch holds nan\. No checkpoint"),
    ],
)
def test_debugging_names_the_first_layer(layers, batches, message):
    loop = loop_on(batches, layers(), on_non_finite="debug")
    with pytest.raises(FloatingPointError, match=message) as caught:
        loop.run(3)
    assert "'debug'" not in str(caught.value)
    assert all(np.isfinite(w).all() for w in jax.tree.leaves(loop.model.weights))
