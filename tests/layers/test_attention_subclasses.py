"""Attention that users write for one head, on the base class and on the library's own layers."""

from functools import partial

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, assert_trees_equal, with_random_weights
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.fastmath import numpy as jnp

X, Y = np.random.default_rng(0).standard_normal((2, 3, 8, 4), np.float32)
MASK = np.arange(8) < np.array([[8], [5], [1]])
KEY = np.array([0, 5], np.uint32)


def ready(layer, inputs=X):
    return with_random_weights(layer, inputs, scale=0.5)


def in_steps(layer, inputs, cuts):
    parts = zip(*(np.split(x, cuts, axis=1) for x in jax.tree.leaves(inputs)), strict=True)
    return np.concatenate([layer(part if part[1:] else part[0]) for part in parts], axis=1)


class Gated(tl.EfficientAttentionBase):
    """Draws a gate from the key in its state, and reads the gate from there in the second pass."""

    def create_weights_unbatched(self, input_signature, rng):
        return (fastmath.random.normal(rng, (input_signature[0].shape[-1],) * 2),)

    def create_state_unbatched(self, input_signature, rng):
        return jnp.zeros(input_signature[0].shape[0], np.float32), rng

    def forward_unbatched(self, x, mask=True, *, weights, state, rng, update_state):
        gate, key = state
        if update_state:
            key, gate_key = fastmath.random.split(key)
            gate = fastmath.random.uniform(gate_key, x.shape[:1])
        return jnp.tanh(x @ weights[0]) * (gate * mask)[:, None], (gate, key)


class Summing(tl.EfficientAttentionBase):
    """Adds up all that it remembers."""

    def __init__(self, mode="predict", size=4, n_to_drop=2):
        super().__init__(1, 1, None, mode == "predict", size, n_to_drop)
        self.mode = mode

    def create_weights_unbatched(self, input_signature, rng):
        return ()

    def forward_unbatched(self, x, *, state, **unused):
        return jnp.cumsum(x, 0), state

    def _incremental_forward_unbatched(self, x, *, q_start, q_len, state, **unused):
        return fastmath.dynamic_slice_in_dim(jnp.cumsum(x, 0), q_start, q_len, 0), state


def doubling(kind, *methods):
    def doubled(name):
        def method(self, *inputs, **arguments):
            y, state = getattr(kind, name)(self, *inputs, **arguments)
            return 2 * y, state

        return method

    return type("Doubled", (kind,), {name: doubled(name) for name in methods})


@pytest.mark.parametrize(
    "options", [{}, {"n_parallel_heads": 1}, {"n_parallel_heads": 4}, {"use_python_loop": True}]
)
def test_the_output_is_the_sum_of_the_heads_however_they_run(options, on_numpy):
    layer = Gated(2, n_in=2, **options)
    (w,), (_, keys) = layer.init(shapes.signature((X, MASK)))
    assert (len(np.unique(w, axis=0)), len(np.unique(keys, axis=0))) == (2, 6)
    outputs = layer((X, MASK))
    gates = layer.state[0].reshape(3, 2, 8, 1) * MASK[:, None, :, None]
    assert_allclose(outputs, (np.tanh(X[:, None] @ w) * gates).sum(1), atol=1e-5)
    assert not np.allclose(layer((X, MASK)), outputs)


def test_inputs_of_other_sizes_leave_the_state_as_it_is(on_numpy):
    layer = ready(Gated(2))
    state = layer.state
    for x in (X[:2], X[:, :4], X.reshape(6, 4, 4)):
        assert layer(x).shape == x.shape
        assert_trees_equal(layer.state, state)


def gradients(model, inputs):
    def loss(weights, x):
        outputs, _ = model.pure_fn((x, *inputs[1:]), weights, model.state, KEY)
        return sum(jnp.sum(jnp.sin(y)) for y in outputs[:2])

    return jax.jit(jax.grad(loss, (0, 1)))(model.weights, inputs[0])


def test_gradients_are_those_of_plain_autodiff_in_reversible_blocks_too(monkeypatch):
    layers = Gated(2, n_in=2, n_parallel_heads=1), Gated(1, use_python_loop=True)
    half = tl.ReversibleHalfResidual(tl.Dense(4), attention_layer=layers[0])
    model = tl.Serial(layers[1], tl.Dup(), tl.ReversibleSerial(half))
    ready(model, (X[:1, :4], MASK[:1, :4]))
    found = gradients(model, (X[:2], MASK[:2]))
    monkeypatch.setattr(tl.ReversibleLayer, "has_backward", False)
    monkeypatch.setattr(tl.EfficientAttentionBase, "has_backward", False)
    assert_trees_close(found, gradients(model, (X[:2], MASK[:2])), atol=1e-4)


def test_the_reverse_pass_reads_the_choices_in_the_new_state(on_numpy):
    model = ready(tl.ReversibleHalfResidual(attention_layer=Gated(2)), (X, Y))
    outputs, new_state = model.pure_fn((X, Y), model.weights, model.state, KEY)
    assert_allclose(model.reverse(outputs), (X, Y), atol=1e-5)
    assert_allclose(model.reverse(outputs, (), new_state, new_state), (X, Y), atol=1e-5)
    with pytest.raises(ValueError, match="more than once"):
        tl.ReversibleSerial(model, model).reverse(outputs)


class OwnGradient(tl.SelfAttention):
    def forward_and_or_backward(self, *arguments, **options):
        y, state, *gradients = super().forward_and_or_backward(*arguments, **options)
        return None if y is None else y + 1, state, *jax.tree.map(lambda x: 3 * x, gradients)


class Tripled(doubling(tl.SelfAttention, "forward_unbatched")):
    def forward(self, inputs):
        return 1.5 * super().forward(inputs)


@pytest.mark.parametrize("is_reversible", [False, True])
@pytest.mark.parametrize(("kind", "scale", "shift"), [(OwnGradient, 1, 1), (Tripled, 3, 0)])
def test_overrides_for_the_whole_layer_reach_outputs_and_gradients(
    kind, scale, shift, is_reversible
):
    def results(kind, is_reversible):
        layer = ready(kind(1, 2, 2))
        model = tl.ReversibleHalfResidual(attention_layer=layer) if is_reversible else layer

        def total(x):
            outputs = model((0 * X, x))[0] if is_reversible else model(x)
            return outputs.sum(), outputs

        return jax.jit(jax.grad(total, has_aux=True))(X)

    gradient, outputs = results(tl.SelfAttention, False)
    expected = 3 * gradient, scale * outputs + shift
    assert_trees_close(results(kind, is_reversible), expected, atol=1e-4)


def test_a_full_memory_drops_the_oldest_and_a_long_first_call_keeps_the_last(on_numpy):
    def sums_from(*starts):
        return np.stack([X[:, start : i + 1].sum(1) for i, start in enumerate(starts)], axis=1)

    steps = in_steps(ready(Summing()), X, [1, 3, 5, 6])
    assert_allclose(steps, sums_from(0, 0, 0, 2, 2, 2, 4, 4), atol=1e-5)
    view = ready(Summing("train")).with_mode("predict")
    assert_allclose(in_steps(view, X, [5, 6, 7]), sums_from(0, 0, 0, 0, 0, 3, 3, 5), atol=1e-5)
    with pytest.raises(tl.LayerError, match="Only the first call"):
        view(X)
    with pytest.raises(tl.LayerError, match="batch size changed"):
        view(X[:1, :1])


DROPOUT = {"attention_dropout": 0.3, "output_dropout": 0.3}
CAUSAL = {"causal": True, "masked": True, "bias": True}
CHUNKED = partial(dict, chunk_len=2, n_chunks_before=1, **CAUSAL)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize(
    ("kind", "options", "inputs"),
    [
        (tl.SelfAttention, CHUNKED(share_qk=True), (X, MASK)),
        (tl.LSHSelfAttention, CHUNKED(n_hashes=2, max_length_for_buckets=12), (X, MASK)),
        (tl.EncDecAttention, {"exact": True}, (X[:, :3], Y, MASK)),
        (tl.EncDecAttention, {"exact": False}, (X[:, :3], Y, MASK)),
    ],
)
def test_super_gives_the_numbers_of_the_librarys_layer(kind, options, inputs, mode, on_numpy):
    kinds = kind, doubling(kind, "forward_unbatched")
    stock, doubled = (each(2, 3, 5, **DROPOUT, **options) for each in kinds)
    expected, found = (each.init(shapes.signature(inputs), KEY) for each in (stock, doubled))
    assert_trees_equal(found[0], expected[0])
    assert shapes.signature(found[1]) == shapes.signature(expected[1])
    stock, doubled = (each.with_mode(mode)(inputs, rng=KEY) for each in (stock, doubled))
    assert_allclose(doubled, 2 * stock, atol=1e-5)


@pytest.mark.parametrize("cuts", [[5, 6], range(1, 8)], ids=["prompt", "tokens"])
@pytest.mark.parametrize(
    ("kind", "options", "method"),
    [
        (tl.SelfAttention, CHUNKED(), "forward_unbatched"),
        (tl.SelfAttention, CHUNKED(), "_incremental_forward_unbatched"),
        (tl.LSHSelfAttention, CHUNKED(predict_mem_len=6), "_incremental_forward_unbatched"),
    ],
)
def test_overrides_count_in_predict_mode(kind, options, method, cuts, on_numpy):
    stock, doubled = (
        in_steps(ready(each(2, 3, 5, **options), (X, MASK)).with_mode("predict"), (X, MASK), cuts)
        for each in (kind, doubling(kind, method))
    )
    assert_allclose(doubled, 2 * stock, atol=1e-5)


def test_overrides_read_the_arguments_with_no_dropout_outside_training():
    arguments = CHUNKED(n_heads=3, d_qk=4, d_v=5, n_chunks_after=2, mode="train", **DROPOUT)
    hashing = {"n_hashes": 2, "n_buckets": 6, "max_length_for_buckets": 9}
    for kind, more in ((tl.SelfAttention, {}), (tl.LSHSelfAttention, hashing)):
        given = arguments | more | {"share_qk": True}
        layer = kind(**given)
        assert {name: getattr(layer, f"_{name}") for name in given} == given
        view = layer.with_mode("eval")
        assert (view._mode, view._attention_dropout, view._output_dropout) == ("eval", 0, 0)


def test_a_method_that_is_assigned_counts_too(on_numpy):
    layer = tl.SelfAttention(2, 3, 5)
    create = layer.create_weights_unbatched
    layer.create_weights_unbatched = lambda *given: tuple(0 * w + 1 for w in create(*given))
    weights, _ = layer.init(shapes.signature(X))
    assert_trees_equal(weights, [np.ones((2, *x)) for x in [(4, 3), (4, 3), (4, 5), (5, 4)]])
    layer.forward_unbatched = lambda x, state, **unused: (x, state)
    assert_array_equal(layer(X), 2 * X)


@pytest.mark.parametrize("mode", ["train", "predict"])
def test_the_buckets_are_those_of_hash_vectors(mode, on_numpy):
    class ByLength(tl.LSHSelfAttention):
        def hash_vectors(self, vecs, rng, mask=None):
            return np.sum(vecs**2, axis=-1) > 2

    layer = ready(ByLength(1, 3, 5, causal=True, chunk_len=2, predict_mem_len=8, mode=mode))
    layer(X)
    buckets, *_ = layer.state[2] if mode == "predict" else layer.state
    assert_array_equal(buckets, np.sum((X @ layer.weights[0][0]) ** 2, axis=-1) > 2)


def test_hash_vectors_keeps_rounds_and_padding_apart(on_numpy):
    buckets = tl.LSHSelfAttention(n_hashes=2, n_buckets=4).hash_vectors(X[0], KEY, MASK[1])
    expected = np.where(MASK[1], tl.hash_vecs(X[0], 4, 2, KEY)[0], 4) + np.array([[0], [5]])
    assert_array_equal(buckets, expected.ravel())


def test_lsh_hashes_with_the_key_of_a_state_that_a_subclass_made(on_numpy):
    class Seeded(tl.LSHSelfAttention):
        def create_state_unbatched(self, input_signature, rng):
            return super().create_state_unbatched(input_signature, KEY)

    layer = ready(Seeded(1, 3, 5, chunk_len=2))
    layer(X)
    key, hash_key = fastmath.random.split(KEY)
    expected = layer.hash_vectors(X[1] @ layer.weights[0][0], hash_key), key
    assert_trees_equal([x[1] for x in layer.state], expected)


class Stateless(Gated):
    def __init__(self):
        super().__init__(1)
        self.mode = "train"

    def forward_unbatched(self, x, **unused):
        return x


DoubledLSH = doubling(tl.LSHSelfAttention, "forward_unbatched")


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda: Gated(4, n_parallel_heads=3), "must divide n_heads"),
        (lambda: Gated(1, incremental=True), "pass predict_mem_len"),
        (lambda: Summing(n_to_drop=5), "predict_drop_len"),
        (lambda: ready(tl.EfficientAttentionBase(1)), "define `create_weights_unbatched`"),
        (lambda: ready(Stateless())(X), "and its new state"),
        (lambda: ready(Stateless()).with_mode("predict")(X), "To continue a sequence"),
        (lambda: ready(Gated(1, 1, 1, True, 4, 2))(X), "define `_incremental_forward_unbatched`"),
        (lambda: ready(DoubledLSH(causal=True)).with_mode("predict")(X), "needs an override"),
    ],
)
def test_mistakes_are_named(action, reason, on_numpy):
    with pytest.raises((ValueError, tl.LayerError), match=reason):
        action()
