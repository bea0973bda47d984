import collections
import functools
import re
from unittest import mock

import gin
import jax
import numpy as np
import pytest
from helpers import assert_trees_close, leaves, losses_of, make_loop
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import config, fastmath, models, optimizers, shapes
from stackwise import layers as tl
from stackwise.distributed import FullyShard, Shard, TensorParallel
from stackwise.fastmath import numpy as jnp
from stackwise.fastmath.backends import active
from stackwise.supervised import EvalTask, decoding, from_gin, trainer_lib

pytestmark = pytest.mark.usefixtures("all_devices")

RNG = np.random.default_rng(0)
IDS = RNG.integers(0, 16, (20, 8, 6), np.int32)
TEXT = [(ids, ids, RNG.random(ids.shape, np.float32)) for ids in IDS]
X = RNG.standard_normal((8, 4), np.float32)
BATCH = (X, (X[:, 0] > 0).astype(np.int32), np.ones(8, np.float32))


def transformer(n_layers=1):
    return models.TransformerLM(16, 8, 16, n_layers, n_heads=2, max_len=8, dropout=0.1)


def text_loop(model, optimizer=None, **options):
    optimizer = optimizer or optimizers.Adam(0.01)
    return make_loop(model, TEXT, optimizer=optimizer, sample_batch=TEXT[0], **options)


@functools.cache
def losses_on_one_device():
    return losses_of(text_loop(transformer(), n_devices=1), 20)


def bytes_per_device(arrays):
    totals = collections.Counter()
    for array in arrays:
        totals.update({s.device.id: s.data.nbytes for s in array.addressable_shards})
    return totals


@pytest.mark.parametrize(
    "options",
    [
        {"n_devices": 2},
        {},
        {"n_devices": 2, "sharding": FullyShard()},
        {"sharding": FullyShard()},
        {"mesh": {"batch": 1, "model": 2}, "sharding": TensorParallel()},
        {"mesh": {"model": 4}, "sharding": TensorParallel()},
        {"mesh": {"model": 2}, "sharding": [TensorParallel(), FullyShard()]},
    ],
    ids=["data-2", "data-4", "full-2", "full-4", "tensor-2", "tensor-4", "both-4"],
)
def test_any_layout_gives_the_losses_of_one_device(options, caplog):
    loop = text_loop(transformer(), **options)
    first, expected = losses_of(loop, 1), losses_on_one_device()
    with jax.log_compiles():
        assert_allclose(first + losses_of(loop, 19), expected, rtol=0, atol=1e-5)
    assert "_once" not in caplog.text
    assert {len(w.devices()) for w in jax.tree.leaves(loop.model.weights)} == {loop.n_devices}


def test_scanned_blocks_and_a_fused_loss_can_be_sharded(monkeypatch):
    monkeypatch.setattr("stackwise.rewriting.repeats.MIN_BLOCKS", 2)
    monkeypatch.setattr("stackwise.rewriting.fused_loss.MIN_LOGITS", 1)
    options = {"eval_tasks": EvalTask(TEXT, []), "optimizer": optimizers.Adafactor(0.01)}
    sharded = text_loop(transformer(2), sharding=FullyShard(), **options)
    found = losses_of(sharded, 5)
    assert_allclose(found, losses_of(text_loop(transformer(2), n_devices=1, **options), 5), 1e-5)
    assert not any(w.is_fully_replicated for w in jax.tree.leaves(sharded.model.weights))


def test_the_default_is_every_device_and_the_log_says_so(capsys):
    assert make_loop(tl.Dense(2), [BATCH]).n_devices == 4
    assert capsys.readouterr().out == (
        "Using 4 devices (cpu, ids [0, 1, 2, 3]) as the mesh batch=4, with parallelism='global', "
        "since no layer uses a collective.\n"
    )


def test_full_sharding_holds_a_quarter_and_is_never_whole_on_a_device(tmp_path):
    known, seen = {id(x): x for x in jax.live_arrays()}, []

    def note_memory():
        # An array's shards are live arrays too, so each buffer is counted once.
        new = [x for x in jax.live_arrays() if id(x) not in known and x.size > 100]
        on_first = [s.data for x in new for s in x.addressable_shards if s.device.id == 0]
        seen.append(sum({x.unsafe_buffer_pointer(): x.nbytes for x in on_first}.values()))

    class Probe(tl.Layer):
        def forward(self, x):
            return x

        def init_weights_and_state(self, _):
            note_memory()

    def build():
        model = tl.Serial([[tl.Dense(64), Probe()] for _ in range(4)], tl.Dense(4))
        return make_loop(model, [BATCH], sharding=FullyShard(), output_dir=tmp_path)

    loop = build()
    note_memory()
    weights = sum(w.nbytes for w in jax.tree.leaves(loop.model.weights))
    assert 0.2 < max(seen[:-1]) / weights <= 0.26
    assert seen[-1] <= 0.26 * 3 * weights
    loop.run(2)
    for each in (loop, build()):
        arrays = jax.tree.leaves((each.model.weights, each.tasks[0].optimizer.slots))
        assert (each.step, bytes_per_device(arrays)) == (
            2,
            dict.fromkeys(range(4), 3 * weights / 4),
        )


def test_tensor_parallel_pairs_columns_with_rows():
    loop = text_loop(transformer(), mesh={"model": 2}, sharding=TensorParallel)
    denses = tl.find_layers(loop.model, tl.Dense).values()
    columns, rows = jax.P(None, "model"), jax.P("model")
    expected = [columns, columns, columns, rows, columns, rows, columns]
    assert [dense.weights[0].sharding.spec for dense in denses] == expected


def test_a_checkpoint_opens_on_any_other_mesh(tmp_path):
    def build(**options):
        model = tl.Serial(tl.Dense(8), tl.BatchNorm(axis=0), tl.Dropout(0.5), tl.Dense(2))
        return make_loop(model, [BATCH], optimizer=optimizers.Momentum(0.1), **options)

    straight = losses_of(build(n_devices=1), 6)
    rule = Shard("*Dense_8", (None, "model"))
    layouts = [
        {"sharding": FullyShard()},
        {"n_devices": 1},
        {"mesh": {"model": 2}, "sharding": rule},
    ]
    parts = [losses_of(build(output_dir=tmp_path, **options), 2) for options in layouts]
    assert_allclose(np.ravel(parts), straight, atol=1e-5)


def test_a_sharded_model_can_be_called_and_moved_back_to_one_device():
    model = text_loop(transformer(), sharding=FullyShard()).eval_model
    logits, ids = (
        model(IDS[0, :1]),
        decoding.generate(model, IDS[0, :1, :2], max_new_tokens=3, seed=0),
    )
    text_loop(model, n_devices=1)
    assert {len(w.devices()) for w in jax.tree.leaves(model.weights)} == {1}
    assert_allclose(model(IDS[0, :1]), logits, atol=1e-5)
    assert_array_equal(decoding.generate(model, IDS[0, :1, :2], max_new_tokens=3, seed=0), ids)


def test_gin_chooses_the_mesh_and_the_rules(tmp_path):
    model = models.MLP((8, 2))
    model.init(shapes.signature(X))
    model.save_to_file(tmp_path / "first.safetensors")
    config.load_config(
        bindings=[
            "train.mesh = {'model': 2}",
            "train.sharding = [@TensorParallel(), @FullyShard()]",
        ]
    )
    loop = trainer_lib.train(
        None,
        models.MLP((8, 2)),
        inputs=gin.get_configurable("make_inputs")(lambda _: [BATCH]),
        init_checkpoint=tmp_path / "first.safetensors",
        steps=0,
    )
    first = jax.tree.leaves(loop.model.weights)[0]
    assert first.sharding.spec == jax.P("batch", "model")
    assert_array_equal(first, jax.tree.leaves(model.weights)[0])


def rows(batch, part):
    return tuple(x[part] for x in batch)


def test_a_batch_that_does_not_divide():
    six = [rows(BATCH, slice(6))]
    with pytest.raises(ValueError, match="batch of 6 does not divide among 4 devices"):
        make_loop(tl.Dense(2), six, n_devices=4)
    with pytest.warns(UserWarning, match="batch of 6 does not divide among the 4 devices.* uses 3"):
        assert make_loop(tl.Dense(2), six).n_devices == 3
    with pytest.raises(ValueError, match="batch of 6 does not divide among 4 devices"):
        make_loop(tl.Dense(2), [BATCH, *six], sample_batch=BATCH, n_devices=4).run(2)
    with pytest.warns(UserWarning, match="partly idle"):
        found = losses_of(make_loop(tl.Dense(2), [BATCH, *six], sample_batch=BATCH), 4)
    assert_allclose(
        found,
        losses_of(make_loop(tl.Dense(2), [BATCH, *six], sample_batch=BATCH, n_devices=1), 4),
        1e-6,
    )


@pytest.mark.parametrize("options", [{"n_devices": 1}, {}, {"parallelism": "per_device"}])
def test_metrics_are_exact_whatever_the_batches(options):
    rng = np.random.default_rng(1)
    x, y, w = (
        rng.standard_normal((15, 3, 4), np.float32),
        rng.integers(0, 2, (15, 3)),
        rng.random((15, 3)),
    )
    w[:2] = 0
    batches = [rows((x, y, w), part) for part in (slice(8), slice(8, 15))]
    metrics = {
        "weighted": tl.WeightedCategoryAccuracy(),
        "plain": tl.CategoryAccuracy(),
        "sequences": tl.MaskedSequenceAccuracy(),
        "own": tl.Fn("Own", lambda scores: jnp.mean(scores)),
    }
    task = EvalTask(batches, list(metrics.values()), list(metrics), n_eval_batches=None)
    loop = make_loop(tl.Dense(2), batches, eval_tasks=task, **options)
    scores = x @ np.asarray(loop.model.weights[0]) + np.asarray(loop.model.weights[1])
    hits = scores.argmax(-1) == y
    entropy = np.logaddexp.reduce(scores, -1) - np.take_along_axis(scores, y[..., None], -1)[..., 0]
    expected = {
        "eval/loss": np.average(entropy, weights=w),
        "eval/weighted": np.average(hits, weights=w),
        "eval/plain": hits.mean(),
        "eval/sequences": (hits | (w == 0)).all(-1).mean(),
        "eval/own": scores.mean(),
    }
    assert loop.run_evals() == pytest.approx(expected, abs=1e-6)


def centred_by_collective():
    return tl.Fn("Centre", lambda x: x - fastmath.pmean(jnp.mean(x, 0), "batch"))


@pytest.mark.parametrize("n_devices", [1, 4])
def test_collectives_choose_per_device_and_give_the_right_gradients(n_devices, capsys):
    def build(centre, **options):
        model = tl.Serial(tl.Dense(3), centre, tl.Tanh(), tl.Dense(2))
        return make_loop(
            model,
            [BATCH],
            optimizer=optimizers.SGD(0.5),
            eval_tasks=EvalTask([BATCH], []),
            **options,
        )

    loop = build(centred_by_collective(), n_devices=n_devices)
    assert "'per_device', since Serial/1.Centre uses a collective" in capsys.readouterr().out
    reference = build(tl.Fn("Centre", lambda x: x - jnp.mean(x, 0)), n_devices=1)
    assert_allclose(losses_of(loop, 5), losses_of(reference, 5), atol=1e-6)
    assert loop.run_evals() == pytest.approx(reference.run_evals(), abs=1e-6)


def test_shapes_may_depend_on_the_number_of_devices():
    gather = tl.Fn("Gather", lambda x: jax.lax.all_gather(x, "batch", axis=1, tiled=True))
    loop = make_loop(tl.Serial(gather, tl.Dense(2)), [BATCH])
    loop.run(1)
    assert loop.model.weights[1][0].shape == (16, 2)


def test_a_trainer_takes_devices_and_collectives():
    def trained(centre, n_devices):
        model = tl.Serial(tl.Dense(2), centre, tl.WeightedCategoryCrossEntropy())
        model.init(shapes.signature(BATCH), rng=fastmath.random.get_prng(0))
        trainer = optimizers.Trainer(model, optimizers.SGD(0.5), n_devices)
        return [trainer.one_step(BATCH, fastmath.random.get_prng(0), i)[0] for i in range(3)]

    expected = trained(tl.Fn("Centre", lambda x: x - jnp.mean(x, 0)), 1)
    assert_allclose(trained(centred_by_collective(), 2), expected, atol=1e-6)


class Spy(tl.Layer):
    """Keeps what every device saw."""

    def init_weights_and_state(self, signature):
        self.state = {"seen": jnp.zeros((4, *signature.shape)), "n_calls": jnp.zeros((), int)}

    def forward(self, x):
        self.state = {"seen": fastmath.all_gather(x, "batch"), "n_calls": self.state["n_calls"] + 1}
        return x


def test_devices_skip_the_same_layers_and_drop_different_units():
    skipped, dropped = Spy(), Spy()
    counters = [tl.Fn("Count", lambda x: x + 1) for _ in range(6)]
    skipping = tl.SkippingSerial(*counters, skip_fraction=1.0, skipping_warmup_steps=0)
    model = tl.Serial(skipping, skipped, tl.Dropout(0.5), dropped, tl.Dense(2))
    loop, depths = make_loop(model, [(np.ones((8, 32), np.float32), *BATCH[1:])]), set()
    for _ in range(10):
        loop.run(1)
        (depth,) = np.unique(skipped.state["seen"])
        depths.add(depth)
        assert len(np.unique(np.asarray(dropped.state["seen"]) == 0, axis=0)) == 4
    assert (len(depths) > 2, dropped.state["n_calls"]) == (True, 10)


def test_state_is_averaged_per_device():
    model = tl.Serial(tl.BatchNorm(axis=0, momentum=0.0), tl.Dense(2))
    make_loop(model, [BATCH], parallelism="per_device").run(1)
    assert_allclose(model.state[0][1].ravel(), X.reshape(4, 2, 4).var(1).mean(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_devices": 5}, "does not fit the 4 device"),
        ({"n_devices": 2, "mesh": {"batch": 4}}, "Give only one"),
        ({"parallelism": "data"}, "must be one of"),
        ({"sharding": "fsdp"}, "sharding must be rules"),
        ({"sharding": TensorParallel()}, r"mesh=\{'model': 2\}"),
        ({"sharding": FullyShard("*Conv*")}, "picks no layer"),
        ({"sharding": Shard(tl.Dense, ["batch"])}, r"Serial/0.Dense_2: axis 1 of \[4, 2\].* 4 dev"),
        ({"parallelism": "global"}, "need parallelism='per_device'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError, tl.LayerError), match=message):
        make_loop(tl.Serial(tl.Dense(2), centred_by_collective()), [BATCH], **options)


def test_shipped_configs_divide_by_four(tmp_path):
    (table := tmp_path / "a.csv").write_text("x,label\n" + "1,a\n2,b\n" * 10)
    for name in config.shipped_configs():
        gin.clear_config()
        config.load_config(name, bindings=[f"DATA = '{table}'"] if name == "table" else [])
        sizes = re.findall(r"(?m)^\w+\.batch_size = (\d+)", gin.config_str())
        (size,) = sizes or [len(next(from_gin.configured("inputs")().train_stream(4))[0])]
        assert int(size) % 4 == 0


@pytest.mark.parametrize(("n_heads", "n_rows"), [(2, 4), (1, 3)], ids=["even", "uneven"])
def test_cudnn_gets_whole_heads_under_tensor_parallelism(n_heads, n_rows, monkeypatch):
    """XLA's attention stands in for cuDNN's, which cannot be divided within a head."""
    monkeypatch.setattr("stackwise.fastmath.kernels.cudnn._IMPLEMENTATION", "xla")
    monkeypatch.setattr("stackwise.fastmath.kernels.cudnn._cudnn_takes", lambda *shapes: True)
    spy = mock.Mock(wraps=jax.nn.dot_product_attention)
    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    batch = tuple(x[: 8 if n_heads == 2 else 6] for x in TEXT[0])

    def changes(**options):
        model = tl.Serial(tl.Embedding(16, 16), tl.Residual(tl.CausalAttention(16, n_heads)))
        loop = make_loop(model, [batch], None, optimizers.SGD(1.0), precision="bfloat16", **options)
        before = leaves(model.weights)
        spy.reset_mock()
        loop.run(1)
        return [new - old for new, old in zip(leaves(model.weights), before, strict=True)]

    expected = changes(n_devices=1)
    monkeypatch.setattr(active(), "default_device", lambda: "gpu")
    assert_trees_close(changes(mesh={"model": 2}, sharding=TensorParallel()), expected, atol=3e-3)
    assert {call.args[0].shape for call in spy.call_args_list} == {(n_rows, 6, 1, 16 // n_heads)}
