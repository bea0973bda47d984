"""Trains the same models on JAX and on TensorFlow, and runs them forward on NumPy."""

import functools
import itertools

import gin
import numpy as np
import pytest
from helpers import losses_of, make_loop
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models, optimizers, shapes
from stackwise import layers as tl
from stackwise.supervised import training

TENSORFLOW = "tensorflow-numpy"
N_CLASSES = 7


def mlp():
    return tl.Serial(tl.Dense(16), tl.Relu(), tl.Dropout(0.2), tl.Dense(N_CLASSES))


def convolutional_net():
    return tl.Serial(
        tl.Conv(4, (3, 3), padding="SAME"),
        tl.BatchNorm(),
        tl.Relu(),
        tl.MaxPool((2, 2), (2, 2)),
        tl.Conv(4, (2, 2), strides=(2, 1)),
        tl.AvgPool((2, 2), padding="SAME"),
        tl.Flatten(),
        tl.Dense(N_CLASSES),
    )


def lstm():
    return tl.Serial(tl.ShiftRight(), tl.Embedding(N_CLASSES, 8), tl.LSTM(12), tl.Dense(N_CLASSES))


def transformer():
    return models.TransformerLM(N_CLASSES, 16, 32, n_layers=2, n_heads=2, max_len=8, dropout=0.1)


def skipping_stack():
    blocks = [tl.Residual(tl.LayerNorm(), tl.Dense(8), tl.Gelu(), tl.Dropout(0.1)) for _ in "abc"]
    stack = tl.SkippingSerial(blocks, skip_fraction=0.8, skipping_warmup_steps=5)
    return tl.Serial(tl.Embedding(N_CLASSES, 8), stack, tl.Dense(N_CLASSES))


def reformer():
    lsh = functools.partial(tl.LSHSelfAttention, chunk_len=2, n_buckets=2, n_hashes=2)
    return models.ReformerLM(N_CLASSES, 8, 8, 4, 4, 1, 2, max_len=8, attention_type=lsh)


def chunked_gru():
    return tl.Serial(tl.Embedding(N_CLASSES, 8), tl.Chunk(tl.GRU(8), 2), tl.Dense(N_CLASSES))


def batches(make_model, start=0):
    """Yields 64-bit arrays, as users' generators do."""
    shape = {mlp: (8, 5), convolutional_net: (8, 8, 8, 2)}.get(make_model)
    for seed in itertools.count(start):
        generator = np.random.default_rng(seed)
        if shape:
            x = generator.standard_normal(shape)
            y = x.reshape(8, -1)[:, :5].argmax(-1)
        else:
            x = y = (generator.integers(N_CLASSES, size=(4, 1)) + np.arange(6)) % N_CLASSES
        yield x, y, np.ones(y.shape)


def loop_for(make_model, model=None, start=0, optimizer=optimizers.Adam, **options):
    model, stream = model or make_model(), batches(make_model, start)
    return make_loop(model, stream, optimizer=optimizer(0.01), random_seed=3, **options)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize(
    "make_model",
    [
        mlp,
        *slow(skipping_stack, convolutional_net, lstm, transformer, reformer, chunked_gru),
    ],
)
def test_losses_match_those_of_jax(make_model, tmp_path):
    tf = pytest.importorskip("tensorflow")
    first = make_model()
    first.init(shapes.signature(next(batches(make_model))[0]))
    first.save_to_file(tmp_path / "model.safetensors")
    losses, evaluations = {}, {}
    for name in ("jax", TENSORFLOW):
        with fastmath.use_backend(name):
            model = make_model()
            model.init_from_file(tmp_path)
            evaluation = training.EvalTask(batches(make_model, 99), [tl.WeightedCategoryAccuracy()])
            loop = loop_for(make_model, model, eval_tasks=evaluation)
            losses[name], evaluations[name] = losses_of(loop, 20), loop.run_evals()
    assert all(isinstance(w, tf.Tensor) for w in fastmath.tree_leaves(model.weights))
    assert np.mean(losses[TENSORFLOW][-5:]) < np.mean(losses[TENSORFLOW][:5])
    assert_allclose(losses[TENSORFLOW], losses["jax"], rtol=0, atol=1e-4)
    assert evaluations[TENSORFLOW] == pytest.approx(evaluations["jax"], abs=1e-4)


@pytest.mark.parametrize("make_model", [mlp, lstm, convolutional_net, transformer, skipping_stack])
def test_numpy_runs_what_jax_saved(make_model, tmp_path):
    x, model = next(batches(make_model))[0], make_model()
    model.init(shapes.signature(x))
    model.save_to_file(tmp_path / "model.safetensors")
    with fastmath.use_backend("numpy"):
        twin = make_model()
        twin.init_from_file(tmp_path)
        y = twin.with_mode("eval")(x)
        assert twin(x).shape == y.shape
    assert isinstance(y, np.ndarray)
    assert_allclose(y, tl.Accelerate(model.with_mode("eval"))(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("optimizer", [optimizers.Adam, *slow(optimizers.Adafactor)])
def test_a_run_moves_between_backends_with_its_slots(optimizer, tmp_path):
    pytest.importorskip("tensorflow")
    expected, losses = losses_of(loop_for(mlp, optimizer=optimizer), 9), []
    for name in (TENSORFLOW, "jax", TENSORFLOW):
        with fastmath.use_backend(name):
            loop = loop_for(mlp, start=len(losses), optimizer=optimizer, output_dir=tmp_path)
            losses += losses_of(loop, 3)
    assert loop.step == 9
    assert_allclose(losses, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("reader", ["jax", "numpy"])
def test_others_read_what_tensorflow_saved(reader, tmp_path, on_tensorflow):
    def make_model():
        return tl.Serial(tl.Dense(3, use_bfloat16=True), tl.BatchNorm(axis=0))

    x, model = next(batches(mlp))[0], make_model()
    model.init(shapes.signature(x))
    model(x)
    model.save_to_file(tmp_path / "model.safetensors")
    with fastmath.use_backend(reader):
        loaded = make_model().init_from_file(tmp_path)
    saved = model.weights, model.state
    assert shapes.signature(loaded) == shapes.signature(saved)
    fastmath.nested_map_multiarg(assert_array_equal, loaded, saved)


def test_gin_chooses_tensorflow():
    tf = pytest.importorskip("tensorflow")
    gin.parse_config("backend.name = 'tensorflow-numpy'")
    loop = loop_for(mlp)
    loop.run(2)
    assert fastmath.is_backend(fastmath.Backend.TFNP)
    assert isinstance(loop.eval_model(next(batches(mlp))[0]), tf.Tensor)
