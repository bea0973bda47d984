"""LSH attention without projections, against NumPy and against the layer that has them."""

import contextlib
import pickle
from functools import partial

import gin
import jax
import numpy as np
import pytest
from helpers import assert_trees_close, with_random_weights
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from stackwise import fastmath, shapes
from stackwise import layers as tl

X, Y = np.random.default_rng(0).standard_normal((2, 2, 8, 4), np.float32)
QK, V = np.random.default_rng(1).standard_normal((2, 4, 8, 3), np.float32)
MASK = np.arange(8) < np.array([[8], [1]])
KEY = np.array([0, 5], np.uint32)
IS_EARLIER = np.tri(8, dtype=bool)


def ready(layer, inputs=X):
    return with_random_weights(layer, inputs, scale=0.5)


def in_steps(layer, inputs, cuts):
    parts = zip(*(np.split(x, cuts, axis=1) for x in jax.tree.leaves(inputs)), strict=True)
    return np.concatenate([layer(part if part[1:] else part[0]) for part in parts], axis=1)


def attention(is_seen, is_lsh, values=V):
    keys = QK / np.sqrt(np.mean(QK**2, -1, keepdims=True) + 1e-6) if is_lsh else QK
    scores = QK @ keys.swapaxes(1, 2) / np.sqrt(3) - 1e5 * is_lsh * np.eye(8)
    return softmax(np.where(is_seen, scores, -1e9), axis=-1) @ values


def test_one_chunk_is_full_attention_with_normalized_keys_and_values_of_any_depth(on_numpy):
    inputs = QK, V[..., :2], MASK
    layer = ready(tl.PureLSHSelfAttention(masked=True, n_parallel_heads=3), inputs)
    is_seen = np.repeat(MASK, 2, axis=0)[:, None]
    assert_allclose(layer(inputs), attention(is_seen, True, V[..., :2]), atol=1e-5)
    assert [x.shape for x in layer.state] == [(4, 8), (4, 2)]


@pytest.mark.parametrize("mode", ["train", "predict"])
def test_it_is_lsh_attention_between_the_projections(mode, on_numpy):
    options = {"causal": True, "masked": True, "chunk_len": 2, "n_hashes": 2, "mode": mode}
    options |= {"attention_dropout": 0.3, "predict_mem_len": 12, "n_chunks_before": 0}
    whole = ready(tl.LSHSelfAttention(2, 3, 3, **options), (X, MASK))
    w_q, w_v, w_o = whole.weights
    inputs = *((X[:, None] @ w).reshape(4, 8, 3) for w in (w_q, w_v)), MASK
    core = ready(tl.PureLSHSelfAttention(2, **options), inputs)
    outputs = (core(inputs, rng=KEY).reshape(2, 2, 8, 3) @ w_o).sum(1)
    assert_allclose(outputs, whole((X, MASK), rng=KEY), atol=1e-5)


@pytest.mark.parametrize("std_length", [None, 7, 8])
@pytest.mark.parametrize(("causal", "masked"), [(False, False), (True, False), (True, True)])
def test_mixed_attention_is_plain_up_to_its_length(std_length, causal, masked, on_numpy):
    inputs = (QK, V, MASK)[: 2 + masked]
    options = {"attention_dropout": 0.5, "force_no_dropout": True}
    layer = ready(tl.MixedLSHSelfAttention(2, 3, 3, causal, masked, std_length, **options), inputs)
    is_seen = (IS_EARLIER | (not causal)) & np.repeat(MASK | (not masked), 2, axis=0)[:, None]
    assert_allclose(layer(inputs), attention(is_seen, std_length != 8), atol=1e-5)
    assert (layer.weights, layer.state[1]) == ((), ((), ()))


@pytest.mark.parametrize(("cuts", "n_plain"), [(range(1, 8), 4), ([3, 5], 3), ([6, 7], 0)])
def test_mixed_attention_remembers_across_its_length(cuts, n_plain, on_numpy):
    layer = tl.MixedLSHSelfAttention(2, causal=True, masked=True, std_length=4, predict_mem_len=8)
    steps = in_steps(ready(layer, (QK, V, MASK)).with_mode("predict"), (QK, V, MASK), cuts)
    is_seen = IS_EARLIER & np.repeat(MASK, 2, axis=0)[:, None]
    assert_allclose(steps[:, :n_plain], attention(is_seen, False)[:, :n_plain], atol=1e-5)
    assert_allclose(steps[:, n_plain:], attention(is_seen, True)[:, n_plain:], atol=1e-5)


def test_the_wrapper_averages_two_rotated_projections(on_numpy):
    layer = ready(tl.PureLSHSelfAttentionWrapper(2, 2, 2, bias=False, rotary_position_emb=True))
    w_q, w_k, w_v, w_o = jax.tree.leaves(layer.weights)
    heads = [tl.SplitIntoHeads(2)(x) for x in (tl.rotate(X @ (w_q + w_k) / 2), X @ w_v)]
    expected = tl.MergeHeads(2)(tl.PureLSHSelfAttention()(tuple(heads))) @ w_o
    assert_allclose(layer(X), expected, atol=1e-5)


MIXED = partial(tl.MixedLSHSelfAttention, std_length=8)


@pytest.mark.parametrize("cuts", [[5, 6], range(1, 8)], ids=["prompt", "tokens"])
@pytest.mark.parametrize(
    "options",
    [
        {"rotary_position_emb": True},
        {"rotary_position_emb": True, "num_weights": 2, "pure_lsh_implementation": MIXED},
        {"weights_format": "sparse", "sparsity": 2},
    ],
)
def test_the_wrapper_predicts_as_on_the_whole_sequence(options, cuts, on_numpy):
    make = partial(tl.PureLSHSelfAttentionWrapper, 2, 2, 2, True, predict_mem_len=8, **options)
    layer = pickle.loads(pickle.dumps(ready(make(mode="eval"))))
    for predicting in (layer.with_mode("predict"), ready(make(mode="predict"), X[:, :1])):
        assert_allclose(in_steps(predicting, X, cuts), layer(X), atol=1e-5)


def reversible(**options):
    attention = tl.PureLSHSelfAttentionWrapper(
        2, 2, 2, True, attention_dropout=0.3, chunk_len=2, n_parallel_heads=None, **options
    )
    return tl.ReversibleSerial(tl.ReversibleHalfResidual(attention_layer=attention))


@contextlib.contextmanager
def hashing_otherwise(monkeypatch):
    """Stands for rounding errors that tip the hashes of recomputed inputs."""
    with monkeypatch.context() as patch:
        patch.setattr(tl.attention.lsh, "hash_vecs", lambda x, *rest: tl.hash_vecs(x**2, *rest))
        yield


@pytest.mark.parametrize("core", [tl.PureLSHSelfAttention, tl.MixedLSHSelfAttention])
def test_reversing_repeats_the_buckets_and_the_dropout(core, on_numpy, monkeypatch):
    model = reversible(pure_lsh_implementation=core, weights_format="sparse", sparsity=2)
    ready(model, (X[:1, :4], Y[:1, :4]))
    outputs, new_state = model.pure_fn((X, Y), model.weights, model.state, KEY)
    with hashing_otherwise(monkeypatch):
        assert_allclose(model.reverse(outputs, new_state=new_state, rng=KEY), (X, Y), atol=1e-5)
        assert not np.allclose(model.reverse(outputs, rng=KEY), (X, Y), atol=0.01)


@pytest.mark.parametrize("kind", [tl.PureLSHSelfAttention, tl.MixedLSHSelfAttention])
def test_a_core_repeats_a_call_from_its_new_state(kind, on_numpy, monkeypatch):
    layer = ready(kind(2, chunk_len=2), (QK, V))
    outputs, state, gradient = layer.forward_and_or_backward((QK, V), layer.state, KEY)
    assert (gradient, jax.tree.leaves(layer.state)[0].any()) == (None, False)
    with hashing_otherwise(monkeypatch):
        again, *rest = layer.forward_and_or_backward((QK, V), state, KEY, update_state=False)
    assert_array_equal(again, outputs)
    assert rest == [None, None]


def test_reversible_gradients_are_those_of_plain_autodiff(monkeypatch):
    model = ready(reversible(weights_format="sparse", sparsity=2, num_weights=2), (X, Y))

    def gradients():
        def loss(weights, y):
            return jax.numpy.sin(model.pure_fn((X, y), weights, model.state, KEY)[0][0]).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(model.weights, Y)

    found = gradients()
    monkeypatch.setattr(tl.ReversibleLayer, "has_backward", False)
    assert_trees_close(found, gradients(), atol=1e-4)


def test_bindings_of_the_pure_layer_reach_it_inside_the_mixed_one(on_numpy):
    layer = tl.MixedLSHSelfAttention  # Using it registers the research layers.
    gin.bind_parameter("PureLSHSelfAttention.n_hashes", 3)
    _, ((buckets, _), _) = layer().init(shapes.signature((QK, V)))
    assert buckets.shape == (4, 24)


def test_the_gradient_of_a_permutation_is_its_inverse():
    order, x = np.array([2, 0, 3, 1]), X[0, :2]
    inverse = np.argsort(order)
    keys, inverse_keys = np.tile(inverse, (2, 1)), np.tile(order, (2, 1))
    for permute in (
        lambda x: tl.permute_via_gather(x, order, inverse, axis=1),
        lambda x: tl.permute_via_sort(x, keys, inverse_keys, axis=1),
    ):
        y, pull_back = fastmath.vjp(permute, x)
        assert_array_equal(y, x[:, order])
        assert_array_equal(pull_back(y)[0], x)


class Overriding(tl.PureLSHSelfAttention):
    def forward_unbatched(self, *inputs, **arguments):
        pass


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda: tl.PureLSHSelfAttentionWrapper(weights_format="heads"), "'model' or 'sparse'"),
        (lambda: tl.PureLSHSelfAttentionWrapper(num_weights=1), "2 or 3"),
        (lambda: tl.PureLSHSelfAttentionWrapper(weights_format="sparse", sparsity=5), "divide"),
        (lambda: tl.PureLSHSelfAttention(4, masked=True)((QK, V, MASK)), "4 heads"),
        (lambda: ready(tl.MixedLSHSelfAttention(), X), "Wrapper"),
        (lambda: Overriding()((QK, V)), "overrides `forward_unbatched`"),
    ],
)
def test_mistakes_are_named(action, reason, on_numpy):
    with pytest.raises((ValueError, tl.LayerError), match=reason):
        action()
