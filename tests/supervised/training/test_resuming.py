import functools

import numpy as np
import optax
import pytest
from helpers import (
    BATCH,
    Hooks,
    X,
    assert_trees_equal,
    evaluated_loop,
    logged,
    make_loop,
    mean_square,
    small_classifier,
)
from numpy.testing import assert_array_equal

from stackwise import layers as tl
from stackwise import optimizers
from stackwise.checkpoints import CheckpointError, formats
from stackwise.supervised import EvalTask, Loop, TrainTask


def test_a_bare_layer_trains_and_its_checkpoint_loads(tmp_path):
    loop, twin = evaluated_loop(tl.Dense(2), output_dir=tmp_path), tl.Dense(2)
    loop.run(2)
    twin.init_from_file(tmp_path / "model.safetensors", weights_only=True)
    assert_array_equal(twin(X), loop.model(X))


def test_a_run_of_no_steps_saves_replaced_weights(tmp_path):
    loop = evaluated_loop(tl.Dense(2), output_dir=tmp_path)
    loop.update_weights_and_state(weights=(np.zeros((4, 2)), np.ones(2)))
    loop.run(0)
    assert tl.Dense(2).init_from_file(tmp_path)[0][1].tolist() == [1, 1]


@pytest.mark.full_compilation
@pytest.mark.parametrize(
    "make_optimizer",
    [
        optimizers.SGD,
        optimizers.AdamW,
        optimizers.SM3,
        functools.partial(optimizers.Adafactor, do_momentum=True, momentum_in_bfloat16=True),
    ],
)
@pytest.mark.parametrize("suffix", formats.SUFFIXES)
def test_resuming_gives_the_same_bits_as_not_stopping(
    tmp_path, monkeypatch, make_optimizer, suffix
):
    monkeypatch.setattr(formats, "default_suffix", suffix)

    def run(folder, n_steps, seed):
        options = {"optimizer": make_optimizer(), "n_steps_per_checkpoint": 4}
        loop = evaluated_loop(output_dir=tmp_path / folder, random_seed=seed, **options)
        loop.run(n_steps)
        return loop

    straight = run("straight", 8, 7)
    run("resumed", 4, 7)
    resumed = run("resumed", 4, None)
    assert resumed.step == 8
    for part in ("weights", "state"):
        assert_trees_equal(getattr(resumed.model, part), getattr(straight.model, part))
    assert_trees_equal(resumed.tasks[0].optimizer.slots, straight.tasks[0].optimizer.slots)
    assert resumed.history.get("eval", "metrics/loss") == straight.history.get(
        "eval", "metrics/loss"
    )
    assert [row["step"] for row in logged(tmp_path / "resumed")] == [1, 4, 8]


def test_state_that_starts_as_an_integer_resumes_as_the_fraction_it_became(tmp_path):
    class Average(tl.Layer):
        def init_weights_and_state(self, input_signature):
            self.state = 0

        def forward(self, x):
            self.state = (self.state + 1) / 2
            return x

    evaluated_loop(tl.Serial(tl.Dense(2), Average()), output_dir=tmp_path).run(3)
    assert (
        evaluated_loop(tl.Serial(tl.Dense(2), Average()), output_dir=tmp_path).model.state[1]
        == 0.875
    )


@pytest.mark.parametrize(
    ("width", "kinds", "reason"),
    [
        (9, [optimizers.Adam], r"Serial/0.Dense_9 .*\[4,8\].*\[4,9\].*config.gin"),
        (8, [optimizers.Momentum], "with Adam, not Momentum"),
        (8, [optimizers.Adam] * 2, r"1 task\(s\)"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(tmp_path, width, kinds, reason):
    evaluated_loop(output_dir=tmp_path).run(1)
    before = (tmp_path / "model.safetensors").read_bytes()
    tasks = [TrainTask([BATCH], tl.WeightedCategoryCrossEntropy(), kind()) for kind in kinds]
    evaluation = EvalTask([BATCH], [tl.Accuracy()])
    with pytest.raises(CheckpointError, match=reason):
        Loop(small_classifier(width), tasks, eval_tasks=evaluation, output_dir=tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("name", ["model.safetensors", "model.pkl.gz"])
def test_a_checkpoint_that_cannot_be_resumed_is_no_fresh_start(tmp_path, name):
    (tmp_path / name).write_bytes(b"unreadable")
    with pytest.raises(CheckpointError):
        evaluated_loop(output_dir=tmp_path)


@pytest.mark.parametrize("last_step", [2, 3, 4, 5])
def test_what_a_callback_froze_or_unfroze_is_so_after_resuming(tmp_path, last_step):
    def script(folder):
        changes = {2: (tl.freeze, "0"), 4: (tl.unfreeze, "1")}

        def change(loop, step):
            if step in changes:
                changes[step][0](loop.model, changes[step][1])

        model = tl.freeze(tl.Serial(tl.Dense(3), tl.Dense(3), tl.Dense(2)), "1")
        return make_loop(model, output_dir=folder, callbacks=[Hooks(on_step_end=change)])

    (whole := script(None)).run(6)
    script(tmp_path).run(last_step)
    (resumed := script(tmp_path)).run(6 - last_step)
    assert_trees_equal(resumed.model.weights, whole.model.weights)


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda n: tl.LoRA(tl.Dense(2), 2, alpha=n), "alpha / rank = 0.5, but LoRA has .* = 1"),
        (lambda n: tl.CausalAttention(4, n_heads=n), "n_heads = 1, but .* has n_heads = 2"),
    ],
)
def test_a_setting_that_changes_what_weights_mean_is_named(tmp_path, make_model, message):
    def script(n):
        return make_loop(make_model(n), [(X[None],)], mean_square(), output_dir=tmp_path)

    script(1).run(1)
    make_model(1).init_from_file(tmp_path)
    with pytest.warns(UserWarning, match=message):
        make_model(2).init_from_file(tmp_path)
    with pytest.warns(UserWarning, match=message):
        script(2)


@pytest.mark.parametrize(
    "nest",
    [
        lambda one, other: optimizers.MovingAverage(one),
        lambda one, other: optimizers.Graft(optimizers.SGD(), one),
        lambda one, other: optimizers.Partition({"0": one, "1": other}),
    ],
)
@pytest.mark.parametrize(
    "pair",
    [
        (optimizers.Momentum, optimizers.RMSProp),
        (lambda: optax.sgd(0.1, momentum=0.9), lambda: optax.rmsprop(0.1)),
    ],
)
def test_another_inner_optimizer_does_not_take_over_slots_of_the_same_shapes(tmp_path, nest, pair):
    def script(one, other):
        model = tl.Serial(tl.Dense(2), tl.Dense(2))
        return make_loop(model, optimizer=nest(one(), other()), output_dir=tmp_path)

    script(*pair).save_checkpoint()
    script(*pair)
    with pytest.raises(CheckpointError, match=r"with .*(Momentum|Trace).*, not .*(RMSProp|Rms)"):
        script(*reversed(pair))


@pytest.mark.parametrize("make_optimizer", [optimizers.SGD, optax.inject_hyperparams(optax.sgd)])
def test_a_learning_rate_that_changes_at_a_resume_takes_effect(tmp_path, make_optimizer):
    def script(rate):
        model = tl.Weights(lambda shape, key: np.ones(shape, np.float32))
        loss = tl.Fn("Itself", lambda w, x: w)  # Its gradient is 1.
        return make_loop(model, [(X,)], loss, make_optimizer(rate), output_dir=tmp_path)

    script(0.5).run(1)
    (loop := script(0.125)).run(1)
    assert loop.model.weights == 0.375
