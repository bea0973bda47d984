import functools
import itertools
import json
import signal
import struct

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tensorboardX.proto.event_pb2 import Event

from stackwise import fastmath, optimizers, shapes
from stackwise import layers as tl
from stackwise.checkpoints import CheckpointError, formats
from stackwise.checkpoints.record import read_record
from stackwise.supervised import EarlyStopping, EvalTask, Loop, TrainTask, callbacks

X = np.random.default_rng(0).standard_normal((16, 4), np.float32)
BATCH = (X, (X[:, 0] > 0).astype(np.int32), np.ones(16, np.float32))


def make_model(width=8):
    return tl.Serial(
        tl.Dense(width), tl.BatchNorm(axis=0, momentum=0.5), tl.Dropout(0.5), tl.Dense(2)
    )


def make_task(batches=None, optimizer=None, **options):
    batches = itertools.repeat(BATCH) if batches is None else batches
    loss = tl.WeightedCategoryCrossEntropy()
    return TrainTask(batches, loss, optimizer or optimizers.Adam(0.05), **options)


def make_loop(model=None, task=None, **options):
    options.setdefault("eval_tasks", EvalTask([BATCH], [tl.Accuracy()]))
    return Loop(model or make_model(), task or make_task(), **{"random_seed": 7, **options})


def assert_same_trees(a, b):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert_array_equal(x, y)


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def saved_step(path):
    return read_record(path).header["step"]


class Hooks(callbacks.TrainingStepCallback):
    def __init__(self, **hooks):
        super().__init__()
        for name, hook in hooks.items():
            setattr(self, name, lambda *args, hook=hook: hook(self.loop, *args))


def test_a_run_learns_and_fills_its_folder(tmp_path, capsys):
    loop = make_loop(task=make_task(n_steps_per_checkpoint=20), output_dir=tmp_path)
    loop.run(45)
    rows = logged(tmp_path)
    assert [row["step"] for row in rows] == [1, 20, 40]
    assert rows[-1]["eval/loss"] < 0.2 < rows[0]["eval/loss"]
    assert rows[-1]["eval/Accuracy"] > 0.9
    assert loop.history.get("train", "training/loss") == [
        (r["step"], r["train/loss"]) for r in rows
    ]
    assert len(loop.history.get("train", "metrics/WeightedCategoryCrossEntropy")) == 3
    assert saved_step(tmp_path / "model.safetensors") == 45
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {
        ".lock",
        ".writer",
        "config.gin",
        "eval",
        "metrics.jsonl",
        "model.safetensors",
        "train",
    }
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[:3]] == ["Using", "Compiling", "Compiling"]
    assert [line.split()[:3] for line in lines[3:]] == [
        ["step", s, "train/loss"] for s in ("1", "20", "40")
    ]


def events_in(folder):
    (path,) = folder.iterdir()
    content, values = path.read_bytes(), {}
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        values |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    return values


def test_tensorboard_gets_the_same_numbers(tmp_path):
    make_loop(output_dir=tmp_path).run(1)
    loss = events_in(tmp_path / "eval")[1, "metrics/loss"]
    assert_allclose(loss, logged(tmp_path)[0]["eval/loss"], rtol=1e-6)


def test_each_of_several_tasks_has_its_own_events(tmp_path):
    contrary = (X, 1 - BATCH[1], BATCH[2])
    tasks = [EvalTask([BATCH], []), EvalTask([contrary], [], export_prefix="contrary")]
    make_loop(task=make_task(export_prefix="only"), eval_tasks=tasks, output_dir=tmp_path).run(1)
    (row,) = logged(tmp_path)
    for folder, tag, name in [
        ("0/eval", "metrics/loss", "eval/loss"),
        ("contrary/eval", "metrics/loss", "eval/contrary/loss"),
        ("train", "training/loss", "train/loss"),
    ]:
        assert_allclose(events_in(tmp_path / folder)[1, tag], row[name], rtol=1e-6)


def test_the_training_loss_is_the_mean_since_the_last_log_point():
    losses = []
    hooks = Hooks(on_step_end=lambda loop, step: losses.append(loop.metrics["train/loss"]))
    loop = make_loop(eval_at=lambda step: step in (2, 5), callbacks=[hooks])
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
    loop = make_loop(eval_at=lambda step: False)
    (trainer,) = loop.trainers

    def run(call, run=trainer._run):
        result = run(call)
        return dict.fromkeys(result, Unreadable()) if isinstance(result, dict) else result

    monkeypatch.setattr(trainer, "_run", run)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    with jax.transfer_guard_device_to_host("disallow"):
        loop.run(1100)
    assert loop.step == 1100


def test_schedules_get_plain_steps_from_one():
    steps = []
    make_loop(task=make_task(lr_schedule=lambda step: steps.append(step) or 0.1)).run(3)
    assert [(type(step), step) for step in steps] == [(int, 1), (int, 2), (int, 3)]


def test_the_seed_decides_the_weights():
    first, again, other = (make_loop(random_seed=seed).model.weights for seed in (1, 1, 2))
    assert_same_trees(first, again)
    assert not np.allclose(first[0][0], other[0][0])


def test_layers_that_have_weights_keep_them():
    trained, assigned = tl.Dense(3), tl.Dense(3)
    weights, _ = trained.init(shapes.signature(X))
    assigned.weights = (np.eye(3, dtype=np.float32), np.zeros(3, np.float32))
    loop = make_loop(tl.Serial(trained, assigned, tl.Dense(2)))
    assert_same_trees(loop.model.weights[:2], (weights, (np.eye(3), np.zeros(3))))
    assert loop.model.weights[2][0].shape == (3, 2)


def test_a_bare_layer_trains_and_its_checkpoint_loads(tmp_path):
    loop, twin = make_loop(tl.Dense(2), output_dir=tmp_path), tl.Dense(2)
    loop.run(2)
    twin.init_from_file(tmp_path / "model.safetensors", weights_only=True)
    assert_array_equal(twin(X), loop.model(X))


@pytest.mark.parametrize("has_eval_model", [False, True])
def test_evaluation_runs_in_eval_mode_on_the_training_weights_and_state(has_eval_model):
    reference = tl.Serial(
        tl.Dense(8), tl.BatchNorm(axis=0, mode="eval"), tl.Dropout(0.5, mode="eval"), tl.Dense(2)
    )
    loop = make_loop(eval_model=reference if has_eval_model else None)
    loop.run(3)
    metrics = loop.run_evals()
    assert loop.run_evals() == metrics
    assert loop.model.state[1][2] == 3
    outputs = reference(X, weights=loop.model.weights, state=loop.model.state)
    assert_allclose(loop.eval_model(X), outputs)
    expected = tl.WeightedCategoryCrossEntropy()((outputs, *BATCH[1:]))
    assert_allclose(metrics["eval/loss"], expected, rtol=1e-5)


def test_metrics_are_averaged_over_batches_and_may_ignore_the_weights():
    batches = [(X, np.full(16, value), BATCH[2]) for value in (0, 1, 1, 1)]
    mean_target = tl.Fn("Target", lambda outputs, targets: targets.mean())
    tasks = [EvalTask(batches, [mean_target], n_eval_batches=None), EvalTask([BATCH[:2]], [])]
    assert make_loop(eval_tasks=tasks).run_evals()["eval/Target"] == 0.75


def test_a_layer_that_cannot_switch_to_eval_mode_is_reported_once():
    mode = "train"
    model = tl.Serial(tl.Dense(2), tl.Fn("Fixed", lambda x: x * (mode == "train")))
    with pytest.warns(UserWarning, match="eval_model=") as caught:
        make_loop(model, eval_at=lambda step: True).run(3)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "make_optimizer",
    [
        optimizers.SGD,
        optimizers.AdamW,
        pytest.param(optimizers.SM3, marks=pytest.mark.slow),
        pytest.param(
            functools.partial(optimizers.Adafactor, do_momentum=True, momentum_in_bfloat16=True),
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.parametrize("suffix", formats.SUFFIXES)
def test_resuming_gives_the_same_bits_as_not_stopping(
    tmp_path, monkeypatch, make_optimizer, suffix
):
    monkeypatch.setattr(formats, "default_suffix", suffix)

    def run(folder, n_steps, seed):
        task = make_task(optimizer=make_optimizer(), n_steps_per_checkpoint=4)
        loop = make_loop(task=task, output_dir=tmp_path / folder, random_seed=seed)
        loop.run(n_steps)
        return loop

    straight = run("straight", 8, 7)
    run("resumed", 4, 7)
    resumed = run("resumed", 4, None)
    assert resumed.step == 8
    for part in ("weights", "state"):
        assert_same_trees(getattr(resumed.model, part), getattr(straight.model, part))
    assert_same_trees(resumed.tasks[0].optimizer.slots, straight.tasks[0].optimizer.slots)
    assert resumed.history.get("eval", "metrics/loss") == straight.history.get(
        "eval", "metrics/loss"
    )
    assert [row["step"] for row in logged(tmp_path / "resumed")] == [1, 4, 8]


def test_log_lines_that_no_checkpoint_kept_are_dropped(tmp_path):
    make_loop(output_dir=tmp_path, eval_at=lambda step: True).run(2)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "train/loss": 9}\n{"step": 4, "tra')
    make_loop(output_dir=tmp_path, eval_at=lambda step: True).run(1)
    assert [(row["step"], "eval/loss" in row) for row in logged(tmp_path)] == [
        (step, True) for step in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": make_model(9)}, r"Serial/0.Dense_9 .*\[4,8\].*\[4,9\].*config.gin"),
        ({"task": make_task(optimizer=optimizers.Momentum())}, "with Adam, not Momentum"),
        ({"task": [make_task(), make_task()]}, r"1 task\(s\)"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(tmp_path, options, reason):
    make_loop(output_dir=tmp_path).run(1)
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(CheckpointError, match=reason):
        make_loop(output_dir=tmp_path, **options)
    assert (tmp_path / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("name", ["model.safetensors", "model.pkl.gz"])
def test_a_checkpoint_that_cannot_be_resumed_is_no_fresh_start(tmp_path, name):
    (tmp_path / name).write_bytes(b"unreadable")
    with pytest.raises(CheckpointError):
        make_loop(output_dir=tmp_path)


def test_permanent_and_best_checkpoints(tmp_path):
    values = [0, 5, 2, 3, 1.5, 4]
    batches = iter([(X, np.full(16, value, np.float32)) for value in values])
    loop = make_loop(
        task=make_task(n_steps_per_permanent_checkpoint=4),
        eval_tasks=EvalTask(batches, [tl.Fn("Score", lambda outputs, score: score.mean())]),
        output_dir=tmp_path,
        eval_at=lambda step: True,
        checkpoint_low_metric="Score",
        checkpoint_high_metric="eval/Score",
    )
    loop.run(5)
    steps = {path.stem: saved_step(path) for path in tmp_path.glob("*.safetensors")}
    assert steps == {"model": 5, "model_1": 1, "model_4": 4, "lowest_Score": 4, "highest_Score": 1}
    with pytest.raises(ValueError, match="Choose from"):
        make_loop(checkpoint_low_metric="Acuracy")


def test_tasks_share_the_model_and_own_their_slots_and_loss_weights(tmp_path):
    def run(n_steps):
        heads = [tl.Serial(tl.Dense(2), tl.WeightedCategoryCrossEntropy()) for _ in range(2)]
        tasks = [TrainTask([BATCH], head, optimizers.AdamW()) for head in heads]
        loop = make_loop(task=tasks, eval_tasks=None, output_dir=tmp_path)
        loop.run(n_steps)
        return loop

    trained, resumed = run(5), run(0)
    assert [task.optimizer.slots[0][2] for task in resumed.tasks] == [3, 2]
    assert_same_trees(*([task.loss_layer.weights for task in x.tasks] for x in (trained, resumed)))


def test_data_that_runs_out_is_explained_and_the_finished_steps_are_kept(tmp_path):
    loop = make_loop(task=make_task(iter([BATCH] * 3)), output_dir=tmp_path)
    with pytest.raises(RuntimeError, match=r"Step 3 \(task 0.*ran out.*itertools.cycle"):
        loop.run(10)
    assert loop.step == saved_step(tmp_path / "model.safetensors") == 2


@pytest.mark.parametrize(
    ("number", "default_handler", "error"),
    [
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGTERM, signal.SIG_DFL, SystemExit),
    ],
)
def test_a_signal_finishes_the_step_and_saves_it(tmp_path, number, default_handler, error):
    def press(loop, step):
        if step == 3:
            signal.raise_signal(number)

    loop = make_loop(output_dir=tmp_path, callbacks=[Hooks(on_step_begin=press)])
    previous = signal.signal(number, default_handler)
    try:
        with pytest.raises(error):
            loop.run(10)
    finally:
        assert signal.signal(number, previous) is default_handler
    assert loop.model.state[1][2] == saved_step(tmp_path / "model.safetensors") == 3
    loop.run(2)
    assert loop.step == 5


def test_a_batch_without_loss_weights_is_explained():
    with pytest.raises(tl.LayerError, match="AddLossWeights") as caught:
        make_loop(task=make_task([BATCH[:2]]))
    assert caught.value.path == "WeightedCategoryCrossEntropy"


def test_errors_in_a_loop_have_paths_from_the_models_root():
    with pytest.raises(tl.LayerError) as caught:
        make_loop(tl.Serial(tl.Dense(2), tl.Flatten(2)))
    assert caught.value.path == "Serial/1.Flatten_keep2"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ((lambda: [BATCH], tl.L2Loss(), optimizers.SGD()), "Call it"),
        ((BATCH, tl.L2Loss(), optimizers.SGD()), "is one batch"),
        (([BATCH], tl.L2Loss, optimizers.SGD()), "loss_layer must be an instance"),
        (([BATCH], tl.L2Loss(), optimizers.SGD), "optimizer must be an instance"),
        (([BATCH], tl.L2Loss(), optimizers.SGD(), 0.1), r"constant\(0.1\)"),
    ],
)
def test_a_task_explains_arguments_of_the_wrong_kind(arguments, advice):
    with pytest.raises(TypeError, match=advice):
        TrainTask(*arguments)


def test_a_callback_sees_the_metrics_and_stops_the_run(tmp_path):
    class StopAtThree(callbacks.TrainingStepCallback):
        def call_at(self, step):
            return step == 3

        def on_step_end(self, step):
            assert {"train/loss", "train/learning_rate", "eval/Accuracy"} < set(self._loop.metrics)
            self._loop.stop()

    loop = make_loop(callbacks=[StopAtThree], output_dir=tmp_path)
    loop.run(100)
    assert loop.step == saved_step(tmp_path / "model.safetensors") == 3


def test_a_callback_may_change_the_weights():
    def zero(loop, step):
        loop.model.weights = jax.tree.map(np.zeros_like, loop.model.weights)

    loop = make_loop(callbacks=[Hooks(on_step_end=zero)], eval_at=lambda step: True)
    loop.run(2)
    assert_allclose([loop.metrics["train/loss"], loop.metrics["eval/loss"]], np.log(2), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "last_step"),
    [
        ("MyLoss", {}, 6),
        ("MyLoss", {"min_delta": 0.5}, 4),
        ("MyAccuracy", {}, 3),
        ("Score", {"higher_is_better": True}, 3),
    ],
)
def test_early_stopping(name, options, last_step):
    batches = [(X, np.full(16, value)) for value in (0, 5, 4, 4.5, 3.8, 3.8, 3.9, 1, 0)]
    stopping = EarlyStopping(metric=name, patience=2, **options)
    task = EvalTask(iter(batches), [tl.Fn(name, lambda outputs, score: score.mean())])
    loop = make_loop(eval_tasks=task, eval_at=lambda step: True, callbacks=[stopping])
    loop.run(8)
    assert loop.step == last_step


def test_early_stopping_names_the_metrics_it_could_watch():
    with pytest.raises(ValueError, match="eval/Accuracy"):
        make_loop(callbacks=[functools.partial(EarlyStopping, metric="accuracy")]).run(1)


def test_summary_scalars_are_reported():
    loop = make_loop(tl.Serial(tl.SummaryScalar("input"), tl.Dense(2)))
    loop.run(1)
    assert_allclose(loop.history.get("train", "metrics/summary_input"), [(1, X.mean())], rtol=1e-5)


def test_state_that_starts_as_an_integer_resumes_as_the_fraction_it_became(tmp_path):
    class Average(tl.Layer):
        def init_weights_and_state(self, input_signature):
            self.state = 0

        def forward(self, x):
            self.state = (self.state + 1) / 2
            return x

    make_loop(tl.Serial(tl.Dense(2), Average()), output_dir=tmp_path).run(3)
    assert make_loop(tl.Serial(tl.Dense(2), Average()), output_dir=tmp_path).model.state[1] == 0.875


def test_the_loss_layer_is_evaluated_in_eval_mode_too():
    batch = (X, X, np.ones_like(X))
    task = TrainTask([batch], tl.Serial(tl.Dropout(0.5), tl.L2Loss()), optimizers.SGD())
    assert Loop(tl.Serial(), task, eval_tasks=EvalTask([batch], [])).run_evals() == {"eval/loss": 0}


def test_a_run_of_no_steps_saves_replaced_weights(tmp_path):
    loop = make_loop(tl.Dense(2), output_dir=tmp_path)
    loop.update_weights_and_state(weights=(np.zeros((4, 2)), np.ones(2)))
    loop.run(0)
    assert tl.Dense(2).init_from_file(tmp_path)[0][1].tolist() == [1, 1]


def test_early_stopping_does_not_guess():
    with pytest.raises(TypeError, match="by keyword"):
        EarlyStopping("eval/Accuracy")
    with pytest.raises(ValueError, match="higher_is_better"):
        EarlyStopping(metric="Score")


@pytest.mark.parametrize(
    ("n_steps", "reason"),
    [(5, "weights hold nan after step 5"), (7, "loss became nan at step 6"), (99, "at step 6")],
)
def test_a_diverged_run_stops_and_keeps_its_last_checkpoint(tmp_path, n_steps, reason):
    task = make_task(lr_schedule=lambda s: np.nan if s == 5 else 0.1, n_steps_per_checkpoint=4)
    loop = make_loop(task=task, output_dir=tmp_path)
    with pytest.raises(FloatingPointError, match=reason):
        loop.run(n_steps)
    assert loop.step == min(n_steps, 8)
    assert saved_step(tmp_path / "model.safetensors") == 4


def test_a_list_is_evaluated_from_its_start_each_time():
    batches = [(X, np.full(16, value)) for value in range(5)]
    mean_target = tl.Fn("Target", lambda outputs, targets: targets.mean())
    loop = make_loop(eval_tasks=EvalTask(batches, [mean_target], n_eval_batches=2))
    assert loop.run_evals() == loop.run_evals() == {"eval/Target": 0.5}


def test_targets_that_name_no_category_get_a_warning_unless_they_are_masked():
    targets = BATCH[1] + 1
    make_loop(task=make_task([(X, targets, targets < 2)]))
    with pytest.warns(UserWarning, match="target 2, .* categories 0 to 1"):
        make_loop(task=make_task([(X, targets, BATCH[2])]))
