"""What must hold for any tree of combinators."""

import pickle

import jax
import numpy as np
import pytest
from helpers import assert_trees_close
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from stackwise import fastmath, shapes
from stackwise import layers as tl

WIDTH = 3
X = np.random.default_rng(0).standard_normal((4, 2, WIDTH), np.float32)
KEY = np.array([1, 2], np.uint32)
TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}

# Each maps one array of X's shape to another, and is smooth, for the sake of finite differences.
LEAVES = {
    "dense": lambda: tl.Dense(WIDTH),
    "wide": lambda: tl.Serial(tl.Dense(5), tl.Tanh(), tl.Dense(WIDTH, use_bias=False)),
    "sigmoid": tl.Sigmoid,
    "layer norm": lambda: tl.LayerNorm(epsilon=0.5),
    "batch norm": lambda: tl.BatchNorm(axis=(0, 1), epsilon=0.5, momentum=0.5),
    "dropout": lambda: tl.Dropout(0.3),
    "gru": lambda: tl.GRU(WIDTH),
}
COMBINATORS = {
    "serial": tl.Serial,
    "residual": lambda a, b: tl.Residual(a, shortcut=b),
    "branch": lambda a, b: tl.Serial(tl.Branch(a, b), tl.Concatenate(), tl.Dense(WIDTH)),
    "parallel": lambda a, b: tl.Serial(tl.Dup(), tl.Parallel(a, b), tl.Swap(), tl.SubtractTop()),
    "select": lambda a, b: tl.Serial(tl.Select([0, 0]), a, tl.Select([1, 0]), b, tl.Multiply()),
    "shared": lambda a, b: tl.Serial(a, b, a),
    "remat": lambda a, b: tl.Serial(tl.Remat(a), b),
    "skipping": lambda a, b: tl.SkippingSerial(a, b, skip_fraction=0.7, skipping_warmup_steps=0),
    "reversible": lambda a, b: tl.Serial(
        tl.Dup(),
        tl.ReversibleSerial(
            tl.ReversibleHalfResidual(a), tl.ReversibleSwap(), tl.ReversibleHalfResidual(b)
        ),
        tl.Add(),
    ),
}
recipes = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: st.tuples(st.sampled_from(list(COMBINATORS)), inner, inner),
    max_leaves=5,
)


def build(recipe):
    if isinstance(recipe, str):
        return LEAVES[recipe]()
    name, *parts = recipe
    return COMBINATORS[name](*map(build, parts))


def check_tree(recipe, path):
    model = build(recipe)
    weights, state = model.init(shapes.signature(X), rng=KEY)
    eager = model.pure_fn(X, weights, state, KEY)
    assert_trees_close(jax.jit(model.pure_fn)(X, weights, state, KEY), eager, **TOLERANCES)
    with fastmath.use_backend("numpy"):
        assert_trees_close(
            model.pure_fn(X, *jax.device_get((weights, state)), KEY), eager, **TOLERANCES
        )
    assert model.output_signature(shapes.signature(X)) == shapes.signature(eager[0])
    check_gradient(model, weights, state)

    model(X)  # Moves the state away from its first values.
    model.save_to_file(path)
    loaded = build(recipe)
    loaded.init_from_file(path)
    with fastmath.use_backend("numpy"):  # It has nothing to compile.
        expected, *twins = (
            each.pure_fn(X, *jax.device_get((each.weights, each.state)), KEY)
            for each in (model, loaded, pickle.loads(pickle.dumps(model)))
        )
    for results in twins:
        jax.tree.map(assert_array_equal, results, expected)


def check_gradient(model, weights, state):
    """Compares one directional derivative with a central difference in float64, on NumPy."""
    rng = np.random.default_rng(1)
    direction = jax.tree.map(lambda x: rng.standard_normal(x.shape), (X, weights))
    mix = rng.standard_normal(X.shape)

    def value(x, weights):
        return (model.pure_fn(x, weights, state, KEY)[0] * mix).sum()

    def moved(distance):
        point = jax.tree.map(lambda x, d: np.asarray(x) + distance * d, (X, weights), direction)
        with fastmath.use_backend("numpy"):
            return value(*point)

    gradient = jax.jit(jax.grad(value, (0, 1)))(X, weights)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert slope == pytest.approx((moved(1e-3) - moved(-1e-3)) / 2e-3, rel=5e-3, abs=5e-3)


@settings(max_examples=6)
@given(recipe=recipes)
def test_a_few_random_trees(tmp_path_factory, recipe):
    check_tree(recipe, tmp_path_factory.getbasetemp() / "tree.safetensors")


@settings(max_examples=60)
@given(recipe=recipes)
def test_many_random_trees(tmp_path_factory, recipe):
    check_tree(recipe, tmp_path_factory.getbasetemp() / "tree.safetensors")
