import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from stackwise import config, data, shapes
from stackwise import layers as tl
from stackwise.distributed import FullyShard
from stackwise.optimizers import (
    SGD,
    Accumulate,
    Adam,
    AdamW,
    Graft,
    Momentum,
    MovingAverage,
    Partition,
    Prune,
)
from stackwise.supervised import EvalTask, Loop, TrainTask, train

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((16, 4), np.float32), RNG.standard_normal((16, 2), np.float32)
SHARES = RNG.random((16, 2), np.float32) * (np.arange(16) % 4 > 0)[:, None]  # One part has none.
BATCH = (X, Y, SHARES)
FIRST = [RNG.standard_normal(shape, np.float32) for shape in [(4, 8), (8,), (8, 2), (2,)]]


def make_model():
    model = tl.Serial(tl.Dense(8), tl.Tanh(), tl.Dense(2))
    weights, _ = model.init(shapes.signature(X))
    model.weights = jax.tree.unflatten(jax.tree.structure(weights), FIRST)
    return model


def make_loop(optimizer, schedule=None, loss=None, model=None, **options):
    task = TrainTask([BATCH], loss or tl.L2Loss(), optimizer, schedule)
    return Loop(model or make_model(), task, random_seed=0, **options)


def leaves(model):
    return jax.device_get(jax.tree.leaves(model.weights))


def trained(optimizer, n_steps=3, **options):
    loop = make_loop(optimizer, **options)
    loop.run(n_steps)
    return leaves(loop.model)


def plain_loss(w):
    errors = jax.numpy.tanh(X @ w[0] + w[1]) @ w[2] + w[3] - Y
    return (SHARES * errors**2).sum() / SHARES.sum()


gradients = jax.jit(jax.grad(plain_loss))


def history_under(transformation, n_steps=3):
    history, state = [FIRST], transformation.init(FIRST)
    for _ in range(n_steps):
        updates, state = transformation.update(gradients(history[-1]), state, history[-1])
        history.append(optax.apply_updates(history[-1], updates))
    return history


def assert_close(found, expected, atol=2e-6):
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, atol=atol)


def test_accumulation_takes_the_steps_of_the_whole_batch(devices):
    found = trained(Accumulate(SGD(), 4), schedule=lambda step: 0.1 * step, **devices)
    assert_close(found, history_under(optax.sgd(lambda count: 0.1 * (count + 1)))[-1])


SUM = tl.Serial(tl.Fn("Squares", lambda a, b: (a - b) ** 2), tl.WeightedSum())
OTHER_WEIGHTS = tl.Serial(tl.Parallel([], [], tl.Fn("Flip", lambda w: 1 - w)), tl.SmoothL1Loss())


@pytest.mark.parametrize(
    "loss",
    [SUM, tl.Serial(tl.Branch(tl.L2Loss(), OTHER_WEIGHTS), tl.Add())],
    ids=["sum", "two means"],
)
def test_accumulation_is_exact_for_sums_and_for_several_means(loss):
    assert_close(trained(Accumulate(SGD(), 4), loss=loss), trained(SGD(), loss=loss))


@pytest.mark.parametrize("options", [{}, {"n_devices": 4, "parallelism": "per_device"}])
def test_accumulation_goes_with_scanned_blocks_and_a_fused_loss(options, monkeypatch):
    monkeypatch.setattr("stackwise.rewriting.repeats.MIN_BLOCKS", 2)
    monkeypatch.setattr("stackwise.rewriting.fused_loss.MIN_LOGITS", 1)

    def weights(optimizer):
        model = tl.Serial([[tl.Dense(4), tl.Tanh()] for _ in range(3)], tl.Dense(2))
        task = TrainTask(
            [(X, Y.argmax(1), SHARES[:, 0])], tl.WeightedCategoryCrossEntropy(), optimizer
        )
        Loop(model, task, random_seed=0, **options).run(2)
        return leaves(model)

    assert_close(weights(Accumulate(Momentum(0.1), 2)), weights(Momentum(0.1)))


@pytest.mark.parametrize("globally", [False, True])
def test_grafting(globally, devices):
    w, adam = FIRST, optax.adamw(0.1, weight_decay=0.01)
    state = adam.init(w)
    for _ in range(3):
        g = gradients(w)
        d, state = adam.update(g, state, w)
        m_norms, d_norms = (np.array([np.linalg.norm(x) for x in xs]) for xs in (g, d))
        ratios = (
            np.full(4, np.linalg.norm(m_norms) / np.linalg.norm(d_norms))
            if globally
            else m_norms / d_norms
        )
        w = [x + 0.05 * ratio * step for x, ratio, step in zip(w, ratios, d, strict=True)]
    assert_close(trained(Graft(SGD(0.05), AdamW(0.1), globally=globally), **devices), w, 1e-5)


def test_a_zero_direction_gives_a_zero_step():
    assert_equal(trained(Graft(SGD(0.1), optax.set_to_zero())), FIRST)


def test_parts_have_their_own_optimizers_schedules_and_norms(devices):
    parts = {"*Dense_2": (SGD(), lambda step: 0.1 * step), "*": AdamW(0.02, weight_decay=0.0)}
    reference = optax.partition(
        {"a": optax.adam(0.02), "b": optax.sgd(lambda i: 0.1 * (i + 1))}, list("aabb")
    )
    *_, before, after = history_under(reference)
    loop = make_loop(Partition(parts), **devices)
    loop.run(3)
    assert_close(leaves(loop.model), after)
    norm = np.linalg.norm(np.concatenate([np.ravel(g) for g in gradients(before)[2:]]))
    assert loop.metrics["train/part0/gradients_l2"] == pytest.approx(norm, rel=1e-5)
    assert loop.metrics["train/part0/learning_rate"] == pytest.approx(0.3)


def test_tasks_own_their_weights(devices):
    tasks = [TrainTask([BATCH], tl.L2Loss(), Partition({x: Momentum(0.1)})) for x in ("0", "2")]
    loop = Loop(make_model(), tasks, **devices)
    loop.run(1)
    first = leaves(loop.model)
    loop.run(1)
    assert list(map(np.array_equal, FIRST, first)) == [False, False, True, True]
    assert list(map(np.array_equal, first, leaves(loop.model))) == [True, True, False, False]
    assert [len(jax.tree.leaves(task.optimizer.slots)) for task in tasks] == [2, 2]


def test_the_average_is_evaluated_and_saved(devices, tmp_path):
    history = history_under(optax.sgd(0.1))[1:]
    expected = [
        np.average(each, axis=0, weights=[0.25, 0.5, 1]) for each in zip(*history, strict=True)
    ]
    options = {"eval_tasks": EvalTask([BATCH], []), "output_dir": tmp_path, **devices}
    loop = make_loop(MovingAverage(SGD(0.1), 0.5), **options)
    loop.run(3)
    assert_close(leaves(loop.model), history[-1])
    assert_close(leaves(loop.eval_model), expected)
    assert loop.run_evals()["eval/loss"] == pytest.approx(float(plain_loss(expected)), rel=1e-5)
    (model := make_model()).init_from_file(tmp_path, averaged=True)
    assert_close(leaves(model), expected)


def test_pruning(devices):
    loop = make_loop(Prune(SGD(0.1), 0.75, 2, 7, every=2, targets={"*Dense_2": 0.5}), **devices)
    w, masks = FIRST, [np.ones(x.shape, bool) for x in FIRST]
    for step in range(1, 10):
        w = [np.array(x - 0.1 * g) * m for x, g, m in zip(w, gradients(w), masks, strict=True)]
        for i, target in ((0, 0.75), (2, 0.5)) if step in (2, 4, 6, 7) else ():
            n_zeros = round(target * (1 - (1 - (step - 2) / 5) ** 3) * w[i].size)
            masks[i].flat[np.argsort(np.abs(w[i]), axis=None)[:n_zeros]] = False
            w[i] *= masks[i]
        loop.run(1)
        assert_close(leaves(loop.model), w)
    assert [np.mean(x == 0) for x in leaves(loop.model)] == [0.75, 0, 0.5, 0]
    assert loop.metrics["train/sparsity"] == pytest.approx(32 / 48)


@pytest.mark.slow
@pytest.mark.parametrize(
    "transformation",
    [
        optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(optax.linear_schedule(0.1, 0, 5))),
        optax.MultiSteps(optax.noisy_sgd(0.1, key=0), 2).gradient_transformation(),
    ],
    ids=["chain", "keys"],
)
def test_optax_resumes_and_is_sharded(transformation, devices, tmp_path):
    for _ in range(2):
        loop = make_loop(transformation, output_dir=tmp_path, sharding=FullyShard(), **devices)
        loop.run(2)
    assert_close(leaves(loop.model), history_under(transformation, 4)[-1], 1e-5)
    matrices = [x for x in jax.tree.leaves(loop.tasks[0].optimizer.slots) if x.ndim == 2]
    assert {x.addressable_shards[0].data.size * loop.n_devices // x.size for x in matrices} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("prunes_last", [False, True])
def test_all_together_across_a_resume(prunes_last, devices, tmp_path):
    def run(n_parts, n_steps, **options):
        wrappers = [lambda x: Prune(x, 0.5, 1, 5, every=2), lambda x: MovingAverage(x, 0.8)]
        optimizer = Graft(SGD(0.1), Adam(0.1))
        optimizer = Accumulate(optimizer, n_parts) if n_parts > 1 else optimizer
        for wrap in wrappers[:: -1 if prunes_last else 1]:
            optimizer = wrap(optimizer)
        loop = make_loop(optimizer, **options)
        loop.run(n_steps)
        return leaves(loop.model) + leaves(loop.eval_model)

    options = {"sharding": FullyShard(), **devices}
    run(2, 3, output_dir=tmp_path, **options)
    resumed = run(2, 4, output_dir=tmp_path, **options)
    assert_equal(resumed, run(2, 7, **options))
    assert_close(resumed, run(1, 7), 1e-5)
    assert np.mean(resumed[0] == 0) == 0.5
    assert_array_equal(resumed[0] == 0, resumed[4] == 0)


def test_no_task_trains_what_another_averages():
    tasks = [TrainTask([BATCH], tl.L2Loss(), x) for x in (SGD(), MovingAverage(SGD()))]
    with pytest.raises(ValueError, match="averages or prunes weights that another trains"):
        Loop(make_model(), tasks)


def test_weights_that_are_unfrozen_later_are_averaged():
    model = tl.freeze(make_model(), "0")
    loop = make_loop(Partition({"0": MovingAverage(SGD(0.1), 0.5), "*": SGD()}), model=model)
    tl.unfreeze(model)
    first, second = (loop.run(1) or leaves(model)[0] for _ in range(2))
    assert_allclose(leaves(loop.eval_model)[0], (first + 2 * second) / 3, atol=1e-6)


def test_optax_refuses_other_weights_until_that_is_undone():
    loop = make_loop(optax.adam(0.1))
    loop.run(1)
    tl.freeze(loop.model, "0")
    for _ in range(2):
        with pytest.raises(ValueError, match="optax optimizer cannot follow"):
            loop.run(1)
    tl.unfreeze(loop.model)
    loop.run(2)
    assert_close(leaves(loop.model), history_under(optax.adam(0.1))[-1], 1e-5)


def test_pruning_leaves_the_vectors_of_an_ensemble_whole():
    model = tl.Ensemble(lambda: tl.Dense(2), 2)
    make_loop(Prune(SGD(), 0.5, 0, 1), loss=tl.PerMember(tl.L2Loss()), model=model).run(1)
    assert [np.mean(x == 0) for x in leaves(model)] == [0.5, 0]


def test_from_gin():
    config.load_config(
        bindings="""
        train.optimizer = @Accumulate()
        Accumulate.n = 2
        Accumulate.optimizer = @Partition()
        Partition.parts = {'0': @FromOptax(), '*': (@SGD(), @scaled_by_batch_size())}
        FromOptax.transformation = 'sgd'
        FromOptax.options = {'learning_rate': 0.1}
        scaled_by_batch_size.schedule = @constant()
        scaled_by_batch_size.batch_size = 16
        constant.value = 1.6
        train.steps = @steps_in_epochs()
        steps_in_epochs.epochs = 1.5
        steps_in_epochs.n_examples = 32
        steps_in_epochs.batch_size = 16
        """.replace("        ", "").splitlines()
    )
    loop = train(None, make_model(), tl.L2Loss(), data.Inputs(lambda _: [BATCH]))
    assert_close(leaves(loop.model), history_under(optax.sgd(0.1))[-1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Accumulate(SGD(), 3), "cannot split 16 rows into n=3"),
        (lambda: Accumulate(SGD, 2), "must be an instance of Optimizer"),
        (lambda: Partition({"*Conv*": SGD()}), "picks no layer"),
        (lambda: Partition({"*": SGD(), "0": SGD()}), "narrower selectors first"),
        (lambda: Partition({"*": Accumulate(SGD(), 2)}), "around the `Partition`"),
        (lambda: Graft(SGD(), MovingAverage(SGD())), "Put `MovingAverage` around it"),
        (lambda: Graft(Prune(SGD(), 0.5, 1, 2), SGD()), "Put `Prune` around it"),
        (lambda: Prune(SGD(), 90, 1, 2), "from 0 up to 1"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained(make())
