"""Chunked and LSH attention, and the positions for long sequences, against plain NumPy."""

import contextlib

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, with_random_weights
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from stackwise import fastmath, shapes
from stackwise import layers as tl

X, Y = np.random.default_rng(0).standard_normal((2, 3, 11, 6), np.float32)
MASK = np.arange(11) < np.array([[11], [7], [1]])
KEY, OTHER_KEY = np.array([[0, 5], [0, 6]], np.uint32)
QUERY, SOURCE = np.indices((11, 11))


def ready(layer, inputs=X):
    return with_random_weights(layer, inputs, scale=0.5)


def reference(weights, x, times_seen, source=None):
    """Full attention, in which a query counts each key `times_seen[example, head, query, key]`."""
    matrices, biases = [w for w in weights if w.ndim == 3], [w for w in weights if w.ndim == 2]
    *inward, outward = matrices
    inputs = [x] + [x if source is None else source] * (len(inward) - 1)
    projected = [np.float64(y[:, None]) @ w for y, w in zip(inputs, inward, strict=True)]
    for y, bias in zip(projected, biases, strict=False):
        y += bias[:, None]
    q, k, v = projected[0], projected[-2], projected[-1]
    shares_qk = len(inward) == 2
    k = k / np.sqrt(np.mean(k**2, -1, keepdims=True) + 1e-6) if shares_qk else k
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    scores = scores - 1e5 * np.eye(x.shape[1]) if shares_qk else scores
    shares = softmax(np.where(times_seen, scores, -1e9), axis=-1) * times_seen
    return (shares / np.maximum(shares.sum(-1, keepdims=True), 1e-30) @ v @ outward).sum(1)


def in_steps(layer, inputs, cuts):
    parts = zip(*(np.split(x, cuts, axis=1) for x in jax.tree.leaves(inputs)), strict=True)
    return np.concatenate([layer(part if part[1:] else part[0]) for part in parts], axis=1)


CHUNKS_BACK = QUERY // 3 - SOURCE // 3


@pytest.mark.parametrize(
    ("options", "is_seen"),
    [
        ({"bias": True}, True),
        ({"share_qk": True, "causal": True, "bias": True}, QUERY >= SOURCE),
        ({"chunk_len": 3, "n_parallel_heads": 4}, CHUNKS_BACK == 0),
        ({"chunk_len": 3, "n_chunks_before": 1, "n_chunks_after": 1}, CHUNKS_BACK % 4 != 2),
        (
            {"chunk_len": 3, "n_chunks_before": 1, "n_chunks_after": 1, "causal": True},
            (QUERY >= SOURCE) & (CHUNKS_BACK <= 1),
        ),
        ({"chunk_len": 3, "n_chunks_before": 5, "causal": True}, QUERY >= SOURCE),
    ],
)
def test_self_attention_sees_its_window_without_the_padding(options, is_seen, backend):
    layer = ready(tl.SelfAttention(2, 4, 5, masked=True, **options), (X, MASK))
    expected = reference(layer.weights, X, is_seen & MASK[:, None, None])
    outputs, _ = fastmath.jit(layer.pure_fn)((X, MASK), layer.weights, layer.state, KEY)
    assert_allclose(outputs, expected, atol=1e-4)


@pytest.mark.parametrize(("n_hashes", "causal"), [(1, False), (3, True)])
def test_lsh_attention_sees_its_neighbours_in_the_order_of_buckets(n_hashes, causal, backend):
    options = {"chunk_len": 3, "n_hashes": n_hashes, "n_buckets": [2, 2], "bias": True}
    layer = ready(tl.LSHSelfAttention(2, 4, 5, causal=causal, masked=True, **options), (X, MASK))
    outputs, (buckets, _) = fastmath.jit(layer.pure_fn)((X, MASK), layer.weights, layer.state, KEY)
    times_seen = np.zeros((6, 11, 11))
    for counts, row in zip(times_seen, np.asarray(buckets), strict=True):
        chunks = np.split(np.argsort(row, stable=True) % 11, range(3, len(row), 3))
        for i, chunk in enumerate(chunks):
            np.add.at(counts, np.ix_(chunk, np.concatenate([chunks[i - 1], chunk])), 1)
    times_seen = times_seen.reshape(3, 2, 11, 11) * MASK[:, None, None]
    expected = reference(layer.weights, X, times_seen * (QUERY >= SOURCE if causal else 1))
    assert_allclose(outputs, expected, atol=1e-4)

    by_round = np.reshape(buckets, (3, 2, n_hashes, 11)) - 5 * np.arange(n_hashes)[:, None]
    assert_array_equal(by_round == 4, np.broadcast_to(~MASK[:, None, None], by_round.shape))


def test_two_vectors_share_a_bucket_as_often_as_their_angle_says(backend):
    angles = np.array([0, 0.3, 1.5, np.pi], np.float32)
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.float32([[1], [9], [2], [1]])
    buckets, n_buckets = tl.hash_vecs(vectors, [2, 2], 4000, KEY)
    assert (n_buckets, set(np.ravel(buckets).tolist())) == (4, {0, 1, 2, 3})
    assert_allclose(np.mean(buckets == buckets[:, :1], 0), (1 - angles / np.pi) ** 2, atol=0.03)


def test_lsh_hashes_anew_only_in_training(on_numpy):
    layer = ready(tl.LSHSelfAttention(2, 4, 5, chunk_len=2))
    assert not np.allclose(layer(X, rng=KEY), layer(X, rng=OTHER_KEY))
    view = layer.with_mode("eval")
    assert_array_equal(view(X, rng=KEY), view(X, rng=OTHER_KEY))
    assert_allclose(view(X[1:2]), view(X)[1:2], atol=1e-6)


def test_lsh_takes_any_shape_and_its_state_keeps_that_of_init(on_numpy):
    x = np.random.randn(8, 16, 6).astype(np.float32)
    layer = ready(tl.LSHSelfAttention(chunk_len=4, mode="eval"), np.zeros((4, 32, 6), np.float32))
    made_for_it = ready(tl.LSHSelfAttention(chunk_len=4, mode="eval"), x)
    assert_array_equal(layer(x), made_for_it(x))
    assert [item.shape for item in layer.state] == [(8, 32), (8, 2)]


def test_exact_cross_attention_depends_on_the_query(backend):
    source, mask = Y[:, :4, :5], np.arange(4) < np.array([[4], [1], [0]])
    layer = ready(tl.EncDecAttention(2, 4, 3, exact=True), (X, source, mask))
    expected = reference(layer.weights, X, mask[:, None, None], source)
    outputs, _ = fastmath.jit(layer.pure_fn)((X, source, mask), layer.weights, (), KEY)
    assert_allclose(outputs, expected, atol=1e-4)


def test_by_default_cross_attention_sums_the_values_as_trax_does_and_warns(on_numpy):
    with pytest.warns(UserWarning, match="exact=True"):
        layer = ready(tl.EncDecAttention(2, 4, 3), (X, Y, MASK))
    _, _, w_v, w_o = layer.weights
    expected = np.einsum("bl,bld,hde,hef->bf", MASK, Y, w_v, w_o)[:, None]
    assert_allclose(layer((X, Y, MASK)), np.broadcast_to(expected, X.shape), atol=1e-4)


@pytest.mark.parametrize("kind", [tl.SelfAttention, tl.LSHSelfAttention])
@pytest.mark.parametrize("dropout", ["attention_dropout", "output_dropout"])
def test_dropout_is_unbiased_and_ignores_how_heads_are_grouped(kind, dropout, on_numpy):
    options = {"chunk_len": 11, dropout: 0.2}
    layer, grouped = (ready(kind(2, 4, 5, n_parallel_heads=n, **options)) for n in (None, 2))
    assert_allclose(layer(X, rng=KEY), grouped(X, rng=KEY), atol=1e-5)
    samples = np.array([layer(X, rng=key) for key in fastmath.random.split(KEY, 200)])
    errors = np.abs(samples.mean(0) - layer.with_mode("eval")(X))
    assert errors.mean() < 0.15 * samples.std(0).mean()


@pytest.mark.parametrize("cuts", [[5, 6, 8], range(1, 11)], ids=["prompt", "tokens"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (tl.SelfAttention, {"bias": True, "predict_mem_len": 11}),
        (tl.SelfAttention, {"chunk_len": 2, "n_chunks_before": 1, "share_qk": True}),
        (tl.SelfAttention, {"chunk_len": 3, "predict_mem_len": 7, "predict_drop_len": 4}),
        (tl.LSHSelfAttention, {"chunk_len": 6, "predict_mem_len": 16}),
        (tl.LSHSelfAttention, {"chunk_len": 16, "n_hashes": 2, "predict_mem_len": 40}),
    ],
)
def test_predicting_matches_the_whole_sequence(kind, options, cuts, on_numpy):
    layer = ready(kind(2, 4, 5, causal=True, masked=True, mode="eval", **options), (X, MASK))
    steps = in_steps(layer.with_mode("predict"), (X, MASK), cuts)
    assert_allclose(steps, layer((X, MASK)), atol=1e-4)


def test_a_small_memory_forgets_the_oldest_positions(on_numpy):
    options = {"predict_mem_len": 5, "predict_drop_len": 2}
    layer = ready(tl.SelfAttention(2, 4, 5, causal=True, mode="predict", **options), X[:1, :1])
    oldest = np.array([0, 0, 0, 0, 0, 2, 2, 4, 4, 6, 6])[:, None]
    expected = reference(layer.weights, X, (QUERY >= SOURCE) & (oldest <= SOURCE))
    assert_allclose(in_steps(layer, X, [8, 9]), expected, atol=1e-4)
    assert_array_equal(layer.state[1][0], X[:, 6:])


def test_lsh_predicts_from_the_same_bucket_first_and_then_from_the_latest(backend):
    options = {"chunk_len": 2, "n_buckets": 4, "predict_mem_len": 11}
    layer = ready(tl.LSHSelfAttention(2, 4, 5, causal=True, mode="predict", **options))
    outputs, state = fastmath.jit(layer.pure_fn)(X, layer.weights, layer.state, KEY)
    is_seen = np.zeros((6, 11, 11), bool)
    for row, buckets in zip(is_seen, np.asarray(state[2][0]), strict=True):
        for i in range(11):
            row[i, sorted(range(i + 1), key=lambda j: (buckets[j] == buckets[i], j))[-4:]] = True
    assert is_seen[:, QUERY - SOURCE >= 4].any()
    assert_allclose(outputs, reference(layer.weights, X, is_seen.reshape(3, 2, 11, 11)), atol=1e-4)


def test_a_full_memory_is_an_error_or_nan():
    layer = ready(tl.SelfAttention(2, 4, 5, causal=True, mode="predict", predict_mem_len=12))
    step = jax.jit(layer.pure_fn)
    outputs, state = step(X, layer.weights, layer.state, KEY)
    assert np.isfinite(outputs).all()
    assert np.isnan(step(X, layer.weights, state, KEY)[0]).all()
    with pytest.raises(tl.LayerError, match="predict_mem_len=12"):
        layer(X, state=state)


def reversible_lsh():
    options = {"chunk_len": 2, "n_hashes": 2, "attention_dropout": 0.2, "output_dropout": 0.2}
    attention = tl.LSHSelfAttention(2, 4, 5, **options)
    half = tl.ReversibleHalfResidual(tl.LayerNorm(), attention_layer=attention)
    return tl.ReversibleSerial(half, tl.ReversibleSwap())


def test_the_reverse_pass_has_the_buckets_and_the_dropout_of_the_forward_pass(monkeypatch):
    model = ready(tl.Serial(reversible_lsh()), (X[:1, :4], Y[:1, :4]))

    def gradients():
        def loss(weights, x, y):
            outputs, state = model.pure_fn((x, y), weights, model.state, KEY)
            assert shapes.signature(state) == shapes.signature(model.state)
            return fastmath.numpy.sin(outputs[0] + outputs[1]).sum()

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1, 2)))(model.weights, X, Y))

    with monkeypatch.context() as patch:
        patch.setattr(tl.ReversibleLayer, "has_backward", False)
        stored = gradients()

    @contextlib.contextmanager
    def hashing_otherwise(*arguments, replaying=tl.reversible.blocks.replaying):
        """Stands for rounding errors that tip the hashes of the recomputed inputs."""
        with monkeypatch.context() as patch, replaying(*arguments):
            patch.setattr(tl.attention.lsh, "hash_vecs", lambda x, *rest: tl.hash_vecs(x**2, *rest))
            yield

    monkeypatch.setattr(tl.reversible.blocks, "replaying", hashing_otherwise)
    assert_trees_close(gradients(), stored, rtol=1e-3, atol=1e-3)


def test_reversing_takes_the_buckets_from_the_new_state(on_numpy, monkeypatch):
    model = ready(reversible_lsh(), (X[:1, :4], Y[:1, :4]))
    outputs, new_state = model.pure_fn((X, Y), model.weights, model.state, KEY)
    monkeypatch.setattr(tl.attention.lsh, "hash_vecs", lambda x, *rest: tl.hash_vecs(x**2, *rest))
    assert_allclose(model.reverse(outputs, new_state=new_state, rng=KEY), (X, Y), atol=1e-4)
    assert not np.allclose(model.reverse(outputs, rng=KEY), (X, Y), atol=0.1)


def test_each_use_of_a_shared_lsh_layer_is_reversed(on_numpy):
    model = ready(tl.ReversibleSerial([reversible_lsh()] * 2), (X, Y))
    outputs, new_state = model.pure_fn((X, Y), model.weights, model.state, KEY)
    assert_allclose(model.reverse(outputs, new_state=new_state, rng=KEY), (X, Y), atol=1e-4)


@pytest.mark.full_compilation
@pytest.mark.parametrize("kind", [tl.SelfAttention, tl.LSHSelfAttention])
def test_gradients_need_far_less_memory_than_a_matrix_of_scores(kind):
    x = np.zeros((1, 2**14, 4), np.float32)
    layer = ready(kind(1, 4, 4, causal=True, chunk_len=16), x)
    gradient = jax.jit(jax.grad(lambda w, x: layer.pure_fn(x, w, layer.state, KEY)[0].sum()))
    memory = gradient.lower(layer.weights, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 2**28 / 30


def test_axial_positions_fill_the_grid_row_by_row(backend):
    layer = ready(tl.AxialPositionalEncoding((4, 3), (2, 4), mode="eval"))
    rows, columns = (np.squeeze(table) for table in layer.weights)
    expected = X + np.array([[*rows[i // 3], *columns[i % 3]] for i in range(11)])
    assert_allclose(layer(X), expected, atol=1e-6)
    predicting = layer.with_mode("predict")
    assert_allclose(in_steps(predicting, X, [4, 5]), expected, atol=1e-6)
    with pytest.raises(tl.LayerError, match="beyond the 12 positions"):
        predicting(X[:, :2])


def test_sin_cos_positions_start_anywhere_only_in_training(on_numpy):
    layer = tl.SinCosPositionalEncoding(add_offset=3, start_from_zero_one_in=4)
    angles = np.arange(11)[:, None] / 10000 ** np.array([0, 1 / 3, 2 / 3])
    expected = X + np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
    assert_allclose(in_steps(layer.with_mode("predict"), X, [4, 5]), expected, atol=1e-5)
    firsts = np.array([layer(0 * X, rng=key)[0, 0] for key in fastmath.random.split(KEY, 600)])
    starts = np.round(np.arctan2(firsts[:, 0], firsts[:, 3])).astype(int)
    assert_allclose(np.bincount(starts) / 600, [0.5, 0.25, 0.25], atol=0.06)


def test_rotating_multiplies_pairs_of_features_as_complex_numbers(backend):
    angles = np.arange(11)[:, None] / 10000 ** np.array([0, 1 / 3, 2 / 3])
    expected = (X[..., :3] + 1j * X[..., 3:]) * np.exp(1j * angles)
    assert_allclose(tl.Rotate()(X), np.concatenate([expected.real, expected.imag], -1), atol=1e-5)


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda: tl.LSHSelfAttention(n_buckets=3), "even number"),
        (lambda: tl.SelfAttention(chunk_len=2, n_chunks_before=-1), "negative"),
        (
            lambda: tl.SelfAttention(mode="predict", predict_mem_len=4, predict_drop_len=5),
            "drop_len",
        ),
        (lambda: ready(tl.SelfAttention(masked=True), (X, MASK[:, None, None])), "ids != 0"),
        (lambda: ready(tl.SelfAttention(), MASK), "Embedding"),
        (lambda: ready(tl.AxialPositionalEncoding((4, 3), (2, 2)))(X), "add up"),
        (lambda: tl.rotate(X[..., :5]), "must be even"),
    ],
)
def test_mistakes_are_named(action, reason, on_numpy):
    with pytest.raises((ValueError, tl.LayerError), match=reason):
        action()
