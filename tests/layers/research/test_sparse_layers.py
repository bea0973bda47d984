"""The sparse projections and feed-forward layers, against their formulas."""

import pickle
from functools import partial

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, leaves, with_random_weights
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.errors import LayerError
from stackwise.layers.reversible.choices import recording

X = np.random.default_rng(0).standard_normal((2, 5, 4), np.float32)
KEY = np.array([0, 5], np.uint32)


@pytest.fixture
def on_numpy():
    with fastmath.use_backend("numpy"):
        yield


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("x", [X, X[:1, :1]], ids=["many rows", "one row"])
def test_factored_dense(on_numpy, x):
    layer = with_random_weights(tl.FactoredDense(2, 4, 6), x)
    gates, w, b = leaves(layer.weights)
    expected = np.einsum("bli,si,ij->blsj", x, gates, w).reshape(*x.shape[:2], 6) + b
    assert_allclose(layer(x), expected, atol=1e-5)


def test_each_modules_matrix_starts_at_the_scale_of_one_matrix(on_numpy):
    weights, _ = tl.MultiplicativeModularSparseDense(8, 256).init(shapes.ShapeDtype((1, 256)))
    assert leaves(weights)[2].std() == pytest.approx(32**-0.5, rel=0.05)


def test_prob_sparse_mixes_in_a_dense_layer_only_in_training(on_numpy):
    layer = with_random_weights(tl.SparseDenseWithOptions(6, 4, "mult", 2, prob_sparse=0.25), X)
    *_, w, b = leaves(layer.weights)

    def share_of_dense(model):
        keys = fastmath.random.split(KEY, 60)
        return np.mean([np.allclose(model(X, rng=key), X @ w + b, atol=1e-5) for key in keys])

    assert 0.6 < share_of_dense(layer) < 0.9
    assert share_of_dense(layer.with_mode("eval")) == 0


ATTENTION = {
    "conv": partial(tl.MultiplicativeConvCausalAttention, output_layer_type="multconv"),
    "shared": partial(tl.MultiplicativeConvCausalAttention, share_qk=True, v_concat_type="fixed"),
    "per position": partial(tl.ConvCausalAttention, kernel_size=3),
    "modular": tl.ModularCausalAttention,
    "multiplicative": tl.MultiplicativeCausalAttention,
    "both": tl.MultiplicativeModularCausalAttention,
    "low rank": tl.LowRankCausalAttention,
    "favor": tl.CausalFavor,
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_in_pieces_equals_the_whole_sequence(on_numpy, name):
    layer = with_random_weights(ATTENTION[name](4, n_heads=2), X, scale=0.5)
    view = pickle.loads(pickle.dumps(layer)).with_mode("predict")
    pieces = [view(piece) for piece in np.split(X, [1, 4], axis=1)]
    assert_allclose(np.concatenate(pieces, axis=1), layer(X), atol=1e-4)
    with pytest.raises(LayerError, match="batch size changed"):
        view(X[:1])


FEED_FORWARD = {
    "plain": partial(tl.SparseFF, 12, 4, 2),
    "scaled": partial(tl.SparseFF, 12, 4, 2, multiply_by_controller_output=True, ff_chunk_size=2),
    "block": partial(tl.BlockSparseFF, 12, 4),
    "switch": partial(tl.SwitchSparseFF, 12, 4),
}


def gates_and_matrices(name, weights, x):
    """Returns the gates `[..., d_ff]` of eval mode, `w1` and `w2` as matrices, and `b2`."""
    *router, w1, w2, b2 = leaves(weights)
    if len(router) == 1:
        p = softmax(x @ router[0])
    else:
        p = softmax(np.einsum("bld,dr,rge->blge", x, *router[:2]) + router[2])
        w1, w2 = w1.reshape(4, 12), w2.swapaxes(0, 1).reshape(12, 4)
    gates = (p == p.max(-1, keepdims=True)) * (p if name in ("scaled", "switch") else 1)
    gates = gates.reshape(*x.shape[:2], -1)
    return np.repeat(gates, 12 // gates.shape[-1], axis=-1), w1, w2, b2


@pytest.mark.parametrize("name", FEED_FORWARD)
def test_feed_forward_layers_follow_their_formula(on_numpy, name):
    layer = with_random_weights(FEED_FORWARD[name](), X)
    gates, w1, w2, b2 = gates_and_matrices(name, layer.weights, X)
    expected = np.maximum(X @ w1 * gates, 0) @ w2 + b2
    for mode in ("eval", "predict"):
        assert_allclose(layer.with_mode(mode)(X), expected, atol=1e-5)
        assert_allclose(layer.with_mode(mode)(X[:, :1]), expected[:, :1], atol=1e-5)


@pytest.mark.parametrize("name", FEED_FORWARD)
def test_a_predicted_token_reads_only_its_units(on_numpy, name):
    x = X[:1, :1]
    layer = with_random_weights(FEED_FORWARD[name](mode="predict"), x)
    expected = layer(x)
    is_off = gates_and_matrices(name, layer.weights, x)[0][0, 0] == 0
    (*router, w1, w2, b2), structure = jax.tree.flatten(layer.weights)
    rows_off = is_off if w2.ndim == 2 else is_off.reshape(3, 4).T
    w1 = np.where(is_off.reshape(w1.shape[1:]), np.nan, w1)
    w2 = np.where(rows_off[..., None], np.nan, w2)
    layer.weights = jax.tree.unflatten(structure, [*router, w1, w2, b2])
    assert_array_equal(layer(x), expected)


@pytest.mark.full_compilation
def test_a_compiled_token_copies_neither_matrix():
    x = np.ones((1, 1, 128), np.float32)
    layer = with_random_weights(tl.SparseFF(2048, 64, 4, mode="predict"), x)
    step = jax.jit(layer.pure_fn).lower(x, layer.weights, layer.state, KEY).compile()
    assert step.memory_analysis().temp_size_in_bytes < 128 * 2048 * 4 / 8


def test_training_makes_a_hard_choice_in_quant_prob_of_the_calls(on_numpy):
    layer = with_random_weights(tl.SparseFF(12, 4, 2, temperature=0.0, quant_prob=0.25), X)
    hard, keys = layer.with_mode("eval")(X), fastmath.random.split(KEY, 60)
    assert 0.1 < np.mean([np.allclose(layer(X, rng=key), hard, atol=1e-5) for key in keys]) < 0.4


def test_noise_of_temperature_one_draws_from_the_controllers_distribution(on_numpy):
    x = np.repeat(X[:1, :1], 4000, axis=1)
    layer = with_random_weights(tl.SparseFF(4, 4, 2, temperature=1.0), x, scale=0.7)
    m1, m2, mb, *_ = leaves(layer.weights)
    layer(x, rng=KEY)
    shares = np.bincount(leaves(layer.state)[-1][:, 0], minlength=4) / 4000
    assert_allclose(shares, softmax(x[0, 0] @ m1 @ m2[:, 0] + mb[0]), atol=0.03)


def test_bfloat16_and_kernel_scaling(on_numpy):
    def weights(**options):
        layer = tl.SparseFF(12, 4, 2, mode="predict", **options)
        layer.init(shapes.signature(X), KEY)
        assert layer(X).dtype == layer(X[:1, :1]).dtype == np.float32
        return leaves(layer.weights)

    assert [w.itemsize for w in weights(big_weights_in_bfloat16=True)] == [4, 4, 4, 2, 2, 4]
    assert [w.itemsize for w in weights(use_bfloat16=True)] == [2] * 6
    assert_allclose(weights(kernel_scaling=True)[4], 2 * weights()[4])


def gradients(model, x):
    def loss(weights):
        return sum((y**2).sum() for y in model.pure_fn(x, weights, model.state, KEY)[0])

    return jax.jit(jax.grad(loss))(model.weights)


@pytest.mark.parametrize("chunk_size", [0, 5])
def test_a_backward_pass_repeats_a_choice_that_rounding_would_tip(chunk_size):
    """The controller reads only a feature that the second half's large sum rounds away."""

    def halves(half, swap):
        sparse = tl.SparseFF(12, 4, 2, 0.0, 1.0, ff_chunk_size=chunk_size)
        return [half(sparse), swap(), half(tl.Fn("Far", lambda a: 0 * a + far))]

    far, x = np.array([64, 0, 0, 0], np.float32), X * np.array([1e-7, 1, 1, 1], np.float32)
    plain_half = lambda layer: tl.Serial(tl.Select([1, 0, 1]), layer, tl.Add())  # noqa: E731
    plain = tl.Serial(halves(plain_half, tl.Swap))
    reversible = tl.ReversibleSerial(halves(tl.ReversibleHalfResidual, tl.ReversibleSwap))
    for model in (plain, reversible):
        with_random_weights(model, (x[:1], x[:1]))  # For another size than that of the call.
        (m1, m2, mb, *others), structure = jax.tree.flatten(model.weights)
        m1 = m1 * np.array([[1e3], [0], [0], [0]], np.float32)
        model.weights = jax.tree.unflatten(structure, [m1, m2, 0 * mb, *others])
    found, expected = (leaves(gradients(model, (X, x)))[3:] for model in (reversible, plain))
    assert_trees_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_shared_layer_repeats_no_choice_of_its_other_use(on_numpy):
    half = tl.ReversibleHalfResidual(tl.SparseFF(12, 4, 2))
    model = with_random_weights(tl.ReversibleSerial(half, tl.ReversibleSwap(), half), (X, -X))
    with recording():
        outputs, state = model.pure_fn((X, -X), model.weights, model.state, KEY)
    inputs = model.reverse(outputs, model.weights, model.state, state, KEY)
    assert_trees_close(inputs, (X, -X), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tl.FactoredDense(4, 4, 6), "do not divide into 4"),
        (lambda: tl.LocallyConvDense(2, 2, "eval", kernel_size=2), "must be odd"),
        (lambda: tl.SparseDenseWithOptions(4, None, "mult", 2), "needs d_input"),
        (lambda: tl.SparseDenseWithOptions(4, 4, "lowrank", 2), "needs d_lowrank"),
        (lambda: tl.SparseDenseWithOptions(4, 4, "multi", 2), "must be 'mult'"),
        (lambda: tl.SparseDenseWithOptions(4, 4, "local", 2, use_bias=False), "has a bias"),
        (lambda: tl.SparseDenseWithOptions(4, 4, "einsum", 2, use_bfloat16=True), "no bfloat16"),
        (lambda: tl.SparseFF(10, 4), "must divide d_ff"),
        (lambda: tl.SwitchSparseFF(10, 4), "must divide d_ff"),
        (lambda: tl.MultiplicativeConvCausalAttention(4, v_concat_type="x"), "v_concat_type"),
        (lambda: tl.MultiplicativeConvCausalAttention(4, output_layer_type="x"), "output_layer"),
        (lambda: tl.AttentionQKV(4, q_sparsity="none"), "q_sparsity must be"),
    ],
)
def test_mistakes_are_named(make, reason):
    with pytest.raises(ValueError, match=reason):
        make()
