import importlib
import inspect
import pickle
import pkgutil

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.errors import TracedStateError
from tests.helpers import X, assert_trees_close, assert_trees_equal, initialised, small_classifier


@pytest.fixture
def on_numpy():
    with fastmath.use_backend("numpy"):
        yield


def shapes_by_name(layer):
    return {name.partition("/")[2]: w.shape for name, w in layer.named_weights().items()}


def test_every_built_in_layer_names_its_weights():
    for package in ("stackwise.layers", "stackwise.models"):
        for module in pkgutil.walk_packages(
            importlib.import_module(package).__path__, f"{package}."
        ):
            importlib.import_module(module.name)
    classes = [tl.Layer]
    for cls in classes:
        classes += [x for x in cls.__subclasses__() if x.__module__.startswith("stackwise.")]
    inits = {cls: vars(cls).get("init_weights_and_state") for cls in classes[1:]}
    makers = [cls for cls, f in inits.items() if f and "self.weights = " in inspect.getsource(f)]
    assert len(makers) > 25
    unnamed = {cls.__name__ for cls in makers if not cls.weight_names}
    assert unnamed == {"Weights", "EfficientAttentionBase"}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: tl.Dense(2, use_bias=False), {"kernel": (4, 2)}),
        (lambda: tl.BatchNorm(0, center=False), {"scale": (1, 4)}),
        (lambda: tl.BatchNorm(0, scale=False), {"bias": (1, 4)}),
        (lambda: tl.Accelerate(tl.LayerNorm()), {"scale": (4,), "bias": (4,)}),
        (lambda: tl.with_quantized(tl.Dense(2, use_bias=False)),
         {"int8_kernel": (4, 2), "int8_scales": (2,)}),
        (lambda: tl.LoRA(tl.Dense(2, use_bias=False), 3),
         {"0.Dense_2/kernel": (4, 2), "1.Adapter/0.Dense_3/kernel": (4, 3),
          "1.Adapter/1.Dense_2/kernel": (3, 2)}),
        (lambda: tl.SelfAttention(2, 3, 5, share_qk=True, bias=True),
         {"query/kernel": (2, 4, 3), "value/kernel": (2, 4, 5), "output/kernel": (2, 5, 4),
          "query/bias": (2, 3), "value/bias": (2, 5)}),
    ],
)  # fmt: skip
def test_names_follow_a_layers_options(make, expected, on_numpy):
    found = shapes_by_name(initialised(make(), X[None]))
    assert list(found) == list(expected)
    assert all(found[name][-1] == shape[-1] for name, shape in expected.items())


@pytest.mark.parametrize("norm", [tl.LayerNorm, tl.BatchNorm, tl.FilterResponseNorm])
def test_the_scale_scales_and_the_bias_shifts(norm, on_numpy):
    x = X.reshape(2, 2, 4, 4)
    layer = initialised(norm(), x)
    before, weights = layer(x), layer.named_weights()
    weights.update({"scale": 2 * weights["scale"], "bias": weights["bias"] + 3})
    assert_allclose(layer(x), 2 * before + 3, atol=1e-5)


class Custom(tl.Layer):
    def __init__(self, weights, names=()):
        super().__init__()
        self.weights, self.weight_names = weights, names


@pytest.mark.parametrize(
    ("weights", "names", "expected"),
    [
        (X, (), ["weights"]),
        ((X, None, [X]), (), ["0", "2/0"]),
        ({"b": X, "a": {"bias": X}}, (), ["b", "a/bias"]),
        ((X, X), ["gain"], ["gain", "1"]),
    ],
)
def test_a_users_layer_has_its_own_names_or_default_ones(weights, names, expected, on_numpy):
    layer = Custom(weights, names)
    assert list(shapes_by_name(layer)) == expected
    layer.named_weights()[expected[-1]] = X + 1
    assert_array_equal(fastmath.tree_leaves(layer.weights)[-1], X + 1)
    assert jax.tree.structure(layer.weights) == jax.tree.structure(weights)


@pytest.mark.parametrize("names", ["ab", ("a", "a")])
def test_names_that_cannot_be_meant_are_refused(names):
    with pytest.raises(ValueError, match="weight_names of Custom must be a tuple of different"):
        Custom((X, X), names).named_weights()


def test_a_shared_layer_appears_once_and_views_share_the_arrays(on_numpy):
    shared = tl.Dense(4)
    model = initialised(tl.Serial(shared, tl.Dropout(0.5), shared), X)
    weights = model.named_weights()
    assert list(weights) == ["Serial/0.Dense_4/kernel", "Serial/0.Dense_4/bias"]
    view = model.with_mode("predict")
    view.named_weights().update({"0/kernel": 2 * np.eye(4), "*/bias": [0, 0, 0, 0]})
    assert_allclose(view(X), 4 * X)
    assert weights["*/kernel"] is shared.weights[0]
    assert [w.dtype for w in weights.values()] == [np.float32] * 2


def test_an_ensemble_has_the_names_of_a_member():
    ensemble = tl.Ensemble(lambda: [tl.Relu(), tl.Dense(2)], 3)
    model = initialised(tl.Serial(ensemble), X)
    assert shapes_by_name(model) == {
        "0.Ensemble_3/Serial/1.Dense_2/kernel": (3, 4, 2),
        "0.Ensemble_3/Serial/1.Dense_2/bias": (3, 2),
    }
    model.named_weights()["*/bias"] = np.ones((3, 2))
    assert_array_equal(ensemble.weights[1][1], 1)
    assert tl.freeze(model, "*/kernel").summary().n_trainable == 6


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("1/bias", np.ones(1), ValueError, r"is float32\[2\], so it cannot take float64\[1\]"),
        ("1/bias", np.ones(2, complex), ValueError, "cannot take complex"),
        ("1/int8_kernel", np.ones((3, 2)), ValueError, r"is int8\[3,2\]"),
        ("Serial/1.Dense_2/bais", 0, KeyError, "nearest name is Serial/1.Dense_2/bias"),
        ("*/bias", 0, KeyError, "fits 2 arrays"),
    ],
)
def test_a_wrong_assignment_changes_nothing(name, value, error, message, on_numpy):
    model = tl.with_quantized(initialised(tl.Serial(tl.Dense(3), tl.Dense(2)), X))
    before = model.weights
    with pytest.raises(error, match=message):
        model.named_weights().update({"0/bias": np.ones(3), name: value})
    assert_trees_equal(model.weights, before)


def test_an_assigned_array_is_not_the_callers():
    layer, bias = initialised(tl.Dense(2), X), np.ones(2, np.float32)
    layer.named_weights()["bias"] = bias
    bias += 1
    assert_array_equal(layer.weights[1], 1)
    with pytest.raises(ValueError, match="cannot be assigned under jit"):
        jax.jit(lambda b: layer.named_weights().update({"bias": b}))(bias)


def test_arrays_are_picked_only_when_all_are_there(on_numpy):
    model = tl.Serial(initialised(tl.Dense(4), X), tl.Dense(2))
    with pytest.raises(ValueError, match="Call `init` first"):
        model.named_weights()
    with pytest.raises(ValueError, match="only after `init`"):
        tl.freeze(model, "*/bias")
    with pytest.raises(ValueError, match="picks no layer and no array"):
        tl.freeze(initialised(model, X), ["*/bias", "*/scale"])
    assert model.as_function()[1]["frozen"] == {}


def test_frozen_arrays_stay_so_in_pickles_copies_and_views(on_numpy):
    model = tl.freeze(initialised(small_classifier(), X), ["*/bias", "1"])
    tl.unfreeze(model, "1/scale")
    replaced = tl.with_replaced(model, "2", tl.Relu)
    for each in (pickle.loads(pickle.dumps(model)), replaced, model.with_mode("eval")):
        assert list(each.as_function()[1]["frozen"]) == list(model.named_weights("*/bias"))


# The pure function


def test_the_pure_function_trains_with_optax_and_is_written_back():
    model = tl.freeze(initialised(small_classifier(), X), "3/bias")
    (apply, first), optimizer, key = model.as_function(), optax.sgd(0.5), jax.random.key(1)

    @jax.jit
    def step(variables):
        def loss(weights):
            y, state = apply(variables | {"weights": weights}, X, key)
            return (y**2).mean(), state

        grads, state = jax.grad(loss, has_aux=True)(weights := variables["weights"])
        updates, _ = optimizer.update(grads, optimizer.init(weights))
        return variables | {"weights": optax.apply_updates(weights, updates), "state": state}

    def nested_loss(weights):
        y, state = model.pure_fn(X, weights, model.state, key)
        return (y**2).mean(), state

    grads, state = jax.device_get(jax.jit(jax.grad(nested_loss, has_aux=True))(model.weights))
    *expected, _ = jax.tree.leaves(
        jax.tree.map(lambda w, g: np.asarray(w) - 0.5 * g, model.weights, grads)
    )
    model.assign_variables(step(first))
    assert_trees_close(model.weights, [*expected, *first["frozen"].values()], atol=1e-6)
    assert_trees_close(model.state, state, atol=1e-6)


def test_the_pure_function_maps_over_weights_and_never_reads_the_models():
    shared = tl.Dense(4, use_bias=False)
    model = initialised(tl.Serial(shared, shared), X)
    apply, variables = model.as_function()
    model.named_weights()["0/kernel"] = np.zeros((4, 4))
    stacked = jax.tree.map(lambda w: np.stack([np.eye(4), 3 * np.eye(4)]), variables)
    y, _ = jax.jit(jax.vmap(apply, (0, None)))(stacked, X)
    assert_allclose(y, [X, 9 * X], rtol=1e-6)
    with pytest.raises(ValueError, match=r"kernel must be float32\[4,4\]"):
        apply(stacked, X)


def test_variables_that_do_not_fit_change_nothing():
    model = initialised(small_classifier(), X)
    before, (_, variables) = (model.weights, model.state), model.as_function()
    variables = jax.tree.map(lambda x: np.asarray(x) + 1, variables)
    stacked_state = jax.tree.map(lambda x: x[None], variables["state"])
    for wrong, error, message in [
        (variables["weights"], TypeError, "must be a dict of 'weights', 'frozen' and 'state'"),
        (variables | {"weights": {}}, ValueError, "Dense_8/bias is missing"),
        (variables | {"frozen": variables["weights"]}, ValueError, "given twice"),
        (variables | {"state": stacked_state}, ValueError, "state of Serial/1.BatchNorm"),
    ]:
        with pytest.raises(error, match=message):
            model.assign_variables(wrong)
    with pytest.raises(TracedStateError):
        fastmath.abstract_eval(model.assign_variables)(shapes.signature(variables))
    assert_trees_equal((model.weights, model.state), before)
