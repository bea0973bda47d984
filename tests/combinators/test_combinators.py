"""What the recorded cases leave out."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from stackwise import layers as tl
from stackwise import shapes

X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize("combinator", [tl.Serial, tl.Parallel, tl.Branch, tl.Residual])
def test_sublayers_may_be_given_by_keyword(combinator):
    layers = [tl.Dense(3), tl.Relu()]
    assert str(combinator(sublayers=layers)) == str(combinator(*layers))
    with pytest.raises(TypeError, match="not both"):
        combinator(*layers, sublayers=layers)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: tl.Serial(tl.Relu), r"Call it, as in `Relu\(\)`"),
        (lambda: tl.Parallel(tl.Relu()), "at least two"),
        (lambda: tl.Parallel([], tl.RandomUniform()), "takes none"),
        (lambda: tl.Select([2], n_in=2), "below n_in=2"),
        (lambda: tl.Scan(tl.Dense(3)), "n_carry=0"),
        (lambda: tl.Cond(tl.Dup(), tl.Relu()), "one output"),
        (lambda: tl.Cond(tl.Relu(), tl.Add()), r"same \(n_in, n_out\)"),
        (lambda: tl.SerialWithSideOutputs([tl.Dup()], [1, 1]), "2 entries for 1"),
    ],
)
def test_mistakes_are_named_when_a_combinator_is_made(make, advice):
    with pytest.raises(ValueError, match=advice):
        make()


def test_parallel_does_not_drop_surplus_inputs():
    with pytest.raises(tl.LayerError, match=r"takes 2 input\(s\), but got 3"):
        tl.Parallel([], [])((X, X, X))


def test_cond_updates_only_the_branch_that_runs(backend):
    true, false = tl.BatchNorm(axis=0), tl.BatchNorm(axis=0)
    model = tl.Cond(tl.Serial(), true, false)
    model.init(shapes.signature((True, X)))
    for condition in (True, False, True):
        model((condition, X))
    assert (true.state[2], false.state[2]) == (2, 1)


def test_cond_refuses_branches_of_different_shapes_at_init():
    with pytest.raises(tl.LayerError, match=r"`true` gives float32\[4,2\]"):
        tl.Cond(tl.Serial(), tl.Dense(2)).init(shapes.signature((True, X)))


@pytest.mark.parametrize("wrap", [lambda x: tl.Chunk(x, 2), lambda x: tl.Scan(x, n_carry=0)])
def test_new_weights_take_effect_after_a_first_call(wrap):
    dense = tl.Dense(2)
    model = wrap(dense)
    model.init(shapes.signature(X))
    model(X)
    dense.weights = jax.tree.map(lambda w: w + 1, dense.weights)
    assert_allclose(model(X), X @ dense.weights[0] + dense.weights[1], rtol=1e-5)


def test_chunk_can_refuse_a_batch_that_does_not_divide():
    with pytest.raises(tl.LayerError, match="4 is no multiple of the chunk size 3"):
        tl.Chunk(tl.Relu(), 3, pass_unchunkable=False)(X)


def test_bidirectional_runs_its_second_half_backwards():
    model = tl.Bidirectional(tl.Fn("Cumulate", lambda x: x.cumsum(1)))
    assert model(np.array([[[1], [2], [4]]])).tolist() == [[[1, 7], [3, 6], [7, 4]]]


def test_bidirectional_has_separate_weights():
    weights, _ = tl.Bidirectional(tl.Dense(2, use_bias=False)).init(shapes.signature(X))
    forward, backward = jax.tree.leaves(weights)
    assert not np.allclose(forward, backward)


def test_side_outputs_go_below_the_inputs_of_later_layers():
    step = tl.Fn("Step", lambda x, carry: (f"{x}+{carry}", f"new {carry}"), n_out=2)
    model = tl.SerialWithSideOutputs([step, step])
    assert model(("x", "a", "b")) == ("x+a+b", "new a", "new b")
