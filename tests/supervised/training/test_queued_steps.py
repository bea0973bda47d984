"""Several steps go to the device together, and nobody can tell."""

import itertools
import pickle
import threading

import jax
import numpy as np
import pytest
from helpers import Hooks, assert_trees_close, make_loop
from numpy.testing import assert_array_equal

from stackwise import fastmath, optimizers
from stackwise import layers as tl
from stackwise.supervised import EvalTask

X = np.random.default_rng(0).standard_normal((100, 8, 4), np.float32)


def batches(look=lambda step: None):
    """Refills one buffer, as generators may."""
    x = np.empty_like(X[0])
    for step in itertools.count():
        look(step)
        x[...] = X[step % 100]
        yield x, (x[:, 0] > 0).astype(np.int32)


def small_loop(stream=None, layers=(), **options):
    model = tl.Serial(tl.Dense(4, use_bias=False), tl.BatchNorm(axis=0), layers, tl.Dense(2))
    return make_loop(
        model,
        stream or batches(),
        tl.CategoryCrossEntropy(),
        optimizers.Momentum(),
        lr_schedule=lambda step: 0.1 if step < 10 else 1 / step,
        n_steps_per_checkpoint=37,
        **options,
    )


def test_steps_are_dispatched_together(monkeypatch):
    def collect(**options):
        results = optimizers.Trainer.collect(trainer, **options)
        sizes.extend(len(each.steps) for each in results)
        return results

    loop, sizes = small_loop(), []
    (trainer,) = loop.trainers
    monkeypatch.setattr(trainer, "collect", collect)
    loop.run(80)
    trainer.collect()
    assert sizes == [1, 32, 4, 32, 5, 6]


def test_callbacks_data_and_evaluations_see_what_they_would_one_step_at_a_time():
    def meddle(loop, step):
        optimizer = loop.tasks[0].optimizer
        if step == 5:
            seen.append(loop.metrics["train/loss"])
        elif step == 11:
            loop.model.sublayers[0].weights = np.eye(4, dtype=np.float32)
        elif step == 17:
            optimizer.opt_params["mass"] = np.float32(0.5)
        elif step == 23:
            seen.append(optimizer.slots)
        elif step == 29:
            seen.append(jax.jit(lambda x: loop.eval_model(x))(X[0]))
        elif step == 41:
            seen.append(pickle.loads(pickle.dumps(loop.model)).weights)
        elif step == 47:
            reader = threading.Thread(target=lambda: seen.append(loop.model.state))
            reader.start()
            reader.join()
        elif step == 60:
            loop.stop()

    def run():
        stream = batches(lambda step: step == 53 and seen.append(loop.model.weights))
        meddler = Hooks(on_step_end=meddle)
        loop = small_loop(stream, callbacks=[meddler], eval_tasks=EvalTask(batches(), []))
        loop.run(100)
        losses = [
            loop.history.get(*key) for key in [("train", "training/loss"), ("eval", "metrics/loss")]
        ]
        return loop.step, loop.model.weights, losses, next(stream)[0]

    seen = []
    fast, seen = (run(), seen), []
    fastmath.set_optimizations(False)
    assert_trees_close(fast, (run(), seen), rtol=1e-4, atol=1e-6)
    assert len(seen) == 6


@pytest.mark.full_compilation
def test_the_bits_do_not_depend_on_how_steps_are_grouped():
    together, singly = small_loop(layers=tl.Dropout(0.3)), small_loop(layers=tl.Dropout(0.3))
    together.run(40)
    for _ in range(40):
        singly.run(1)
    assert_array_equal(together.model.weights[0], singly.model.weights[0])


@pytest.mark.full_compilation
def test_queued_steps_are_kept_when_the_data_is_interrupted():
    def interrupt(step):
        if step == 7 and not has_raised:
            has_raised.append(True)
            raise KeyboardInterrupt

    class Stream:
        steps, inner = itertools.count(), batches()

        def __next__(self):
            interrupt(next(self.steps))
            return next(self.inner)

    has_raised, loop, straight = [], small_loop(Stream()), small_loop()
    with pytest.raises(KeyboardInterrupt):
        loop.run(20)
    assert loop.step == loop.model.state[1][2] == 6
    loop.run(2)
    straight.run(8)
    assert_array_equal(loop.model(X[0]), straight.model(X[0]))


def test_a_bad_batch_fails_at_its_own_step():
    good = itertools.islice(batches(), 6)
    loop = small_loop(itertools.chain(good, [(X[0, :, :3], np.ones(8, np.int32))]))
    with pytest.raises(tl.LayerError, match="last axis"):
        loop.run(20)
    assert loop.step == loop.model.state[1][2] == 5


def test_state_that_changes_its_layout_takes_single_steps():
    loop = small_loop(
        layers=[tl.Fn("Image", lambda x: x[None]), tl.SummaryImage("x", 1), tl.Sum(0)]
    )
    loop.run(3)
    assert loop.model.state[1][2] == 3
    assert list(loop.model.state[3]) == ["summary_x0"]


@pytest.mark.parametrize("is_optimized", [False, True])
def test_each_compilation_is_logged_with_its_shapes(capsys, is_optimized):
    fastmath.set_optimizations(is_optimized)
    data = [(np.ones((2, n), np.int32),) * 2 for n in (8, 16, 8, 16)]
    traced = []
    model = tl.Serial(tl.Embedding(3, 3), tl.Fn("Count", lambda x: (traced.append(x.shape), x)[1]))
    loop = make_loop(model, data, tl.CategoryCrossEntropy())
    traced.clear()
    loop.run(8)
    assert traced == [(2, 16, 3), (2, 8, 3)]
    assert [line for line in capsys.readouterr().out.splitlines() if "Compiling" in line] == [
        f"Compiling the training step for (int32[2,{n}], int32[2,{n}])." for n in (16, 8)
    ]


def test_bfloat16_keeps_float32_weights_and_follows_float32():
    loops = [
        small_loop(precision=p, eval_tasks=EvalTask(batches(), [])) for p in ("float32", "bfloat16")
    ]
    for loop in loops:
        loop.run(37)
    assert {str(w.dtype) for w in jax.tree.leaves(loops[1].model.weights)} == {"float32"}
    assert 0 < abs(loops[0].metrics["train/loss"] - loops[1].metrics["train/loss"]) < 0.01
    with pytest.raises(ValueError, match="'float32' or 'bfloat16'"):
        small_loop(precision="float16")


def test_a_step_that_prints_does_not_wait():
    def note(x):
        jax.debug.callback(lambda: calls.append(True))
        return x

    def look(step):
        jax.effects_barrier()
        assert len(calls) == max(0, step - 1)

    calls = []
    small_loop(batches(look), tl.Fn("Note", note)).run(5)


def test_training_works_with_jit_disabled(monkeypatch):
    compiled = small_loop()
    monkeypatch.setattr(fastmath.settings, "_jit_is_disabled", True)
    plain = small_loop()
    for loop in (compiled, plain):
        loop.run(2)
    assert_trees_close(compiled.model.weights, plain.model.weights, rtol=1e-4, atol=1e-6)
