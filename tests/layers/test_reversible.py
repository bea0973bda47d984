import jax
import numpy as np
import pytest
from helpers import assert_trees_close

from stackwise import fastmath, shapes
from stackwise import layers as tl

A, B = np.random.default_rng(0).standard_normal((2, 4, 3, 6), np.float32)
MASK = np.ones((4, 1, 1, 3), bool)
KEY = np.array([0, 5], np.uint32)


def block(*layers, **options):
    return [tl.ReversibleHalfResidual(*layers, **options), tl.ReversibleSwap()]


def with_everything():
    """Has dropout, state, a shared layer, nesting, and integers and booleans on the stack."""
    shared = tl.Dense(6)
    times_ids = tl.Fn("TimesIds", lambda x, mask, ids: x * ids[:, None, None])
    return tl.ReversibleSerial(
        block(shared, tl.Tanh(), tl.Dropout(0.3)),
        block(tl.LayerNorm(), attention_layer=tl.Attention(6, 2, dropout=0.3)),
        tl.ReversibleSerial(block(tl.BatchNorm(axis=(0, 1)), shared, times_ids)),
        tl.ReversibleSelect([0, 1, 2, 3, 0]),
        tl.ReversibleConcatenatePair(),
        tl.ReversibleReshape((4, 3), (12,)),
    )


INPUTS = (A, B, MASK, np.arange(4, dtype=np.int32))


def test_gradients_equal_those_of_stored_activations(monkeypatch):
    model = with_everything()
    weights, state = model.init(shapes.signature(INPUTS))

    def gradients():
        def loss(weights, a, b):
            outputs, _ = model.pure_fn((a, b, *INPUTS[2:]), weights, state, KEY)
            return sum(fastmath.numpy.sin(outputs[i] + i).sum() for i in (0, 1, 4))

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1, 2)))(weights, A, B))

    recomputed = gradients()
    monkeypatch.setattr(tl.ReversibleLayer, "has_backward", False)
    assert_trees_close(recomputed, gradients(), rtol=1e-3, atol=1e-3)


def test_reverse_undoes_forward_and_leaves_the_state_alone(backend):
    model = with_everything()
    model.init(shapes.signature(INPUTS))
    assert_trees_close(model.reverse(model(INPUTS, rng=KEY), rng=KEY), INPUTS, atol=1e-4)
    (norm,) = tl.find_layers(model, tl.BatchNorm).values()
    assert norm.state[2] == 1


def test_what_is_stored_for_gradients_does_not_grow_with_depth():
    def n_stored_activations(depth):
        model = tl.ReversibleSerial([block(tl.Dense(6), tl.Tanh()) for _ in range(depth)])
        weights, state = model.init(shapes.signature((A, B)))
        _, pull_back = jax.vjp(lambda w: model.pure_fn((A, B), w, state, KEY)[0], weights)
        return sum(np.size(x) == A.size for x in jax.tree.leaves(pull_back))

    assert 0 < n_stored_activations(6) == n_stored_activations(2) <= 4


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tl.ReversibleSerial(tl.Dense(2)), "Dense_2 is not"),
        (lambda: tl.ReversibleSelect([0], n_in=2), "each of the 2 inputs"),
    ],
)
def test_what_cannot_be_reversed_is_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        make()
