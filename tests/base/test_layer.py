"""The rules that hold for every layer; docs/architecture.md lists them."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import initialised
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models, shapes
from stackwise import layers as tl

X = np.array([[1.0, 2.0]], np.float32)
KEY = np.array([0, 7], np.uint32)


class Scale(tl.Layer):
    def init_weights_and_state(self, input_signature):
        self.weights = jnp.float32(3.0)

    def forward(self, x):
        return x * self.weights


class Counter(tl.Layer):
    def init_weights_and_state(self, input_signature):
        self.state = jnp.int32(0)

    def forward(self, x):
        self.state = self.state + 1
        return x


class Chain(tl.Layer):
    """A user's combinator, written the way Trax's are."""

    def __init__(self, *layers):
        super().__init__()
        self._sublayers = layers

    def init_weights_and_state(self, input_signature):
        pairs = [layer.init(input_signature, use_cache=True) for layer in self.sublayers]
        for layer in self.sublayers:
            layer.output_signature(input_signature)
        self.weights, self.state = zip(*pairs, strict=True)

    def forward(self, x):
        states, keys = [], fastmath.random.split(self.rng, len(self.sublayers))
        for layer, w, s, key in zip(self.sublayers, self.weights, self.state, keys, strict=True):
            x, s = layer.pure_fn(x, w, s, key, use_cache=True)
            states.append(s)
        self.state = states
        return x


class Noise(tl.Layer):
    def forward(self, x):
        return fastmath.random.uniform(self.rng, x.shape)


def ready(layer, x=X):
    return initialised(layer, x)


def gradient(model, x=X, transform=lambda f: f):
    def total(weights):
        return model.pure_fn(x, weights, model.state, KEY)[0].sum()

    return jax.tree.leaves(jax.grad(transform(total))(model.weights))


def always():
    return tl.Serial(tl.Dup(), tl.Fn("True", lambda x: x.sum() > 0))


# Ways to use one layer twice, one after the other.
TWICE = {
    "Serial": lambda layer: tl.Serial(layer, layer),
    "user's combinator": lambda layer: Chain(layer, layer),
    "nested": lambda layer: Chain(tl.Serial(layer), Chain(tl.Serial(layer))),
    "Cond": lambda layer: tl.Serial(layer, always(), tl.Cond(tl.Serial(), layer)),
    "Cond first": lambda layer: tl.Serial(always(), tl.Cond(tl.Serial(), layer), layer),
    "Scan": lambda layer: tl.Serial(layer, tl.Scan(layer, n_carry=0, remat=True)),
}


def test_pure_fn_writes_to_no_layer():
    model = ready(tl.Serial(Scale(), Counter()))
    y, state = model.pure_fn(X, (10.0, ()), ((), 5), KEY)
    assert (y.tolist(), state) == ([[10, 20]], ((), 6))
    assert (model.weights, model.state) == ((3, ()), ((), 0))


def test_a_call_keeps_new_state_but_not_given_weights():
    model = ready(tl.Serial(Scale(), Counter()))
    assert model(X, weights=(10.0, ()), state=((), 5)).tolist() == [[10, 20]]
    assert (model.weights, model.state) == ((3, ()), ((), 6))


def test_an_exception_under_jit_leaves_no_tracer_behind():
    model = ready(tl.Serial(Scale(), Counter(), tl.Flatten()))
    with pytest.raises(tl.LayerError):
        jax.jit(model.pure_fn)(X[0], model.weights, model.state, KEY)
    assert model(X).tolist() == [[3, 6]]
    assert model.state[1] == 1


def test_two_threads_can_run_one_model():
    barrier = threading.Barrier(2, timeout=60)
    model = tl.Serial(tl.Fn("Meet", lambda x: (barrier.wait(), x)[1]), Scale())
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda w: model.pure_fn(X, ((), w), (), KEY)[0], [2.0, 5.0])
    assert [y.tolist() for y in results] == [[[2, 4]], [[5, 10]]]


@pytest.mark.parametrize("use_twice", TWICE.values(), ids=TWICE)
def test_a_shared_layer_has_one_weight_and_the_sum_of_its_gradients(use_twice):
    model = ready(use_twice(Scale()))
    assert gradient(model, transform=jax.jit) == [2 * 3 * X.sum()]


@pytest.mark.parametrize("use_twice", TWICE.values(), ids=TWICE)
def test_every_use_of_a_shared_layer_updates_its_state(use_twice):
    counter = Counter()
    model = ready(use_twice(counter))
    _, state = jax.jit(model.pure_fn)(X, model.weights, model.state, KEY)
    assert jax.tree.leaves(state) == [2]
    model(X)
    assert counter.state == 2


def test_markers_are_compared_by_value():
    scale = Scale()
    model = ready(Chain(scale, scale))
    weights = copy.deepcopy(model.weights)
    assert weights[1] == tl.GET_WEIGHTS_FROM_CACHE
    assert weights[1] is not tl.GET_WEIGHTS_FROM_CACHE
    assert model(X, weights=(2.0, weights[1])).tolist() == [[4, 8]]


def test_a_holder_may_keep_the_weights_of_unlisted_layers():
    class Holder(tl.Layer):
        def init_weights_and_state(self, input_signature):
            self.inner = Scale()
            self.weights = [self.inner.init(input_signature, use_cache=True)[0] for _ in "ab"]

        def forward(self, x):
            for weights in self.weights:
                x, _ = self.inner.pure_fn(x, weights, (), self.rng, use_cache=True)
            return x

    assert gradient(ready(Holder())) == [2 * 3 * X.sum()]


class TenfoldGradient(tl.Serial):
    has_backward = True

    def backward(self, inputs, output, grad, weights, state, new_state, rng):
        # Calls the sublayers, which works only if a binding is open again.
        _, pull_back = jax.vjp(
            lambda x, w: self.sublayers[0](x, weights=w), inputs, self.weights[0]
        )
        input_grad, weight_grad = pull_back(grad)
        return input_grad, [10 * weight_grad * (new_state[1] - state[1]), ()]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint])
def test_custom_backward_sees_the_weights_and_state_of_its_call(transform):
    model = ready(tl.Serial(Scale(), TenfoldGradient(Scale(), Counter())))

    def total(weights):
        y, state = model.pure_fn(X, weights, model.state, KEY)
        return y.sum(), state

    grads, state = jax.grad(transform(total), has_aux=True)((2.0, (5.0, ())))
    assert jax.tree.leaves(grads) == [5 * X.sum(), 10 * 2 * X.sum()]
    assert jax.tree.leaves(state) == [1]


def test_custom_backward_takes_integer_inputs_and_the_key_of_its_call():
    class Masked(tl.Layer):
        has_backward = True

        def forward(self, inputs):
            return inputs[0] * fastmath.random.uniform(self.rng)

        def backward(self, inputs, output, grad, weights, state, new_state, rng):
            return (grad * fastmath.random.uniform(rng), inputs[1]), ()

    value, slope = jax.value_and_grad(lambda x: tl.Serial(Masked(2))((x, 4), rng=KEY))(1.0)
    assert value == slope


def test_no_two_uses_share_a_key(backend):
    noise = Noise()
    model = tl.Branch(noise, noise, Noise(), tl.Serial(noise), tl.Scan(noise, n_carry=0))
    draws = np.concatenate(model(np.ones((3, 1)), rng=KEY))
    assert len(set(draws.ravel().tolist())) == draws.size == 15


def test_sublayers_do_not_get_the_keys_that_their_parent_splits():
    class Parent(tl.Serial):
        def forward(self, x):
            own = [fastmath.random.uniform(k, x.shape) for k in fastmath.random.split(self.rng, 4)]
            return jnp.stack([*own, super().forward(x)])

    assert len(set(Parent(Noise())(np.ones(1), rng=KEY).ravel().tolist())) == 5


def test_draws_repeat_until_the_key_changes():
    model = tl.Serial(Noise())
    first, before = model(X), dict(vars(model))
    assert_array_equal(model.rng, model.rng)
    assert vars(model) == before
    assert_array_equal(model(X), first)
    assert_array_equal(model(X, rng=jax.random.key(7)), model(X, rng=KEY))
    model.rng = KEY
    assert_array_equal(model(X), model(X, rng=KEY))
    assert not np.allclose(model(X), first)


def test_init_depends_only_on_its_key(backend):
    def first_weights(key):
        weights, _ = tl.Serial(tl.Dense(2), tl.Dense(2)).init(shapes.signature(X), rng=key)
        return [w.tolist() for w, _ in weights]

    a, b = first_weights(KEY)
    assert a != b
    assert first_weights(KEY) == [a, b] != first_weights(KEY + 1)


def test_under_a_trace_init_returns_values_and_stores_nothing():
    model, signature = tl.Serial(tl.Dense(2), Counter()), shapes.signature(X)
    weights, _ = jax.jit(lambda key: model.init(signature, rng=key))(KEY)
    stacked, _ = jax.vmap(lambda key: model.init(signature, rng=key))(jax.random.split(KEY, 3))
    assert stacked[0][0].shape == (3, 2, 2)
    assert (model.weights, model.state) == (((), ()), ((), ()))
    assert_allclose(weights[0][0], model.init(signature, rng=KEY)[0][0][0], rtol=1e-6)


@pytest.mark.parametrize("wrap", [tl.Serial, Chain, lambda layer: tl.Scan(layer, n_carry=0)])
def test_under_a_trace_a_call_refuses_to_store_state(wrap):
    counter = Counter()
    with pytest.raises(tl.LayerError, match="pure_fn"):
        jax.jit(ready(wrap(counter)))(X)
    assert counter.state == 0
    assert jax.jit(ready(wrap(tl.Dropout(0.0))))(X).tolist() == X.tolist()


def test_state_of_an_unlisted_layer_is_not_silently_lost():
    hidden = ready(Counter())
    model = tl.Fn("Hiding", lambda x: hidden(x))
    with pytest.raises(tl.LayerError, match="_sublayers"):
        jax.jit(model.pure_fn)(X, (), (), KEY)


def test_signatures_are_found_without_changing_the_model():
    model, signature = tl.Serial(tl.Dense(5), Counter()), shapes.signature(X)
    assert model.output_signature(signature) == shapes.ShapeDtype((1, 5))
    weights, state = model.weights_and_state_signature(signature)
    assert (weights[0][0].shape, state[1]) == ((2, 5), shapes.ShapeDtype((), np.int32))
    assert model.weights == ((), ())


def test_a_failed_init_changes_nothing():
    model = ready(tl.Serial(tl.Dense(2), tl.Flatten()))
    before = model.weights[0][0]
    with pytest.raises(tl.LayerError):
        model.init(shapes.ShapeDtype((7,)))
    assert model.weights[0][0] is before


def nested(wrap, depth, layer):
    for _ in range(depth):
        layer = wrap(layer)
    return layer


@pytest.mark.parametrize("wrap", [tl.Serial, Chain])
def test_init_traces_a_layer_once_however_deep_it_lies(wrap):
    traces = []
    ready(nested(wrap, 12, tl.Fn("Spy", lambda x: (traces.append(1), x)[1])))
    assert len(traces) == 1


@pytest.mark.parametrize("action", ["init", "call"])
@pytest.mark.parametrize("shape", ["flat", "nested"])
def test_work_is_linear_in_the_number_of_layers(action, shape):
    def n_function_calls(size):
        flat = tl.Serial([tl.Dense(2) for _ in range(size)])
        model = flat if shape == "flat" else nested(lambda x: tl.Serial(x, tl.Dense(2)), size, [])
        model, events = ready(model), []
        sys.setprofile(lambda *_: events.append(1))
        try:
            ready(model) if action == "init" else model.pure_fn(X, model.weights, model.state, KEY)
        finally:
            sys.setprofile(None)
        return len(events)

    with fastmath.use_backend("numpy"):
        assert n_function_calls(80) < 4.2 * n_function_calls(20)


def test_shapes_come_from_an_overridden_forward():
    class Doubling(tl.Serial):
        def forward(self, x):
            return jnp.tile(super().forward(x), 2)

    assert ready(tl.Serial(Doubling(tl.Dense(3)), tl.Dense(1))).weights[1][0].shape == (6, 1)


def test_subclasses_may_set_public_attributes():
    layer = Scale()
    layer.note = "kept"
    assert copy.deepcopy(layer).note == "kept"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_models_pickle_and_deep_copy(duplicate):
    ids = np.array([[1, 2, 3]]), np.array([[4, 5]])
    model = ready(models.Transformer(7, None, 4, 6, 1, 1, n_heads=2, max_len=8), ids)
    twin, expected = duplicate(model), model(ids)[0]
    model.weights = jax.tree.map(jnp.zeros_like, model.weights)
    assert_array_equal(twin(ids)[0], expected)
    assert twin.weights[5] == tl.GET_WEIGHTS_FROM_CACHE


def test_a_shallow_copy_is_not_a_shared_layer():
    scale = ready(Scale())
    twin = copy.copy(scale)
    twin.weights = 5.0
    assert tl.Serial(scale, twin).weights == (3, 5)


def test_wrongly_nested_weights_are_refused_whole():
    model = ready(tl.Serial(Scale(), tl.Serial(Scale(), Scale())))
    with pytest.raises(ValueError, match="tuple of 2 entries; got 1"):
        model.weights = (1.0, (1.0,))
    with pytest.raises(ValueError, match="tuple of 2 entries; got 0"):
        model.weights = ()
    assert model.weights == (3, (3, 3))


@pytest.mark.parametrize("f", [lambda x, y=1: x, lambda *xs: xs, lambda x, *, y: x])
def test_fn_refuses_functions_with_unclear_inputs(f):
    with pytest.raises(ValueError, match="how many inputs"):
        tl.Fn("Unclear", f)


def test_layers_are_selected_by_path_class_or_function():
    shared = tl.Dense(3)
    model = tl.Serial(tl.Select([0]), tl.Serial(shared, name="Block"), shared)
    expected = {"Serial/1.Block/0.Dense_3": shared}
    assert tl.find_layers(model, "*Block/*") == expected
    assert tl.find_layers(model, tl.Dense) == expected
    assert tl.find_layers(model, lambda path, layer: path.count("/") == 2) == expected
    assert list(tl.find_layers(model, "*.Select[0]")) == ["Serial/0.Select[0]"]


def test_a_marker_stands_for_the_weights_that_the_first_use_was_given():
    def apply(layers, x, weights):
        for layer, w in zip(layers, weights, strict=True):
            x, _ = layer.pure_fn(x, w, (), KEY, use_cache=True)
        return x

    class Recomputing(Chain):
        has_backward = True

        def backward(self, inputs, output, grad, weights, state, new_state, rng):
            return jax.vjp(lambda x, w: apply(self.sublayers, x, w), inputs, weights)[1](grad)

    scale = Scale()
    model = ready(Recomputing(scale, tl.Serial(scale)))
    assert gradient(model) == [2 * 3 * X.sum()]
    with pytest.raises(tl.LayerError, match="gradient would be lost"):
        jax.grad(lambda w: apply(model.sublayers, X, w).sum())(model.weights)


class DictCounter(tl.Layer):
    def init_weights_and_state(self, input_signature):
        self.state = {}
        self.state["n"] = jnp.int32(0)

    def forward(self, x):
        self.state["n"] += 1
        return x


@pytest.mark.parametrize("use_twice", TWICE.values(), ids=TWICE)
def test_state_may_be_edited_in_place(use_twice):
    counter = DictCounter()
    model = ready(use_twice(counter))
    for pure_fn in (model.pure_fn, jax.jit(model.pure_fn)):
        assert jax.tree.leaves(pure_fn(X, model.weights, model.state, KEY)[1]) == [2]
    assert counter.state == {"n": 0}
    model(X)
    assert counter.state == {"n": 2}


def test_state_that_cannot_leave_a_users_transformation_is_refused():
    class Rematerialised(tl.Serial):
        def forward(self, x):
            return fastmath.remat(super().forward)(x)

    class Careful(tl.Serial):
        def forward(self, x):
            (layer,) = self.sublayers
            run = fastmath.remat(lambda x, s: layer.pure_fn(x, layer.weights, s, KEY, True))
            y, layer.state = run(x, layer.state)
            return y

    assert gradient(ready(Rematerialised(Scale(), tl.Dropout()))) == [X.sum()]
    assert ready(Careful(Counter())).pure_fn(X, ((),), (jnp.int32(0),), KEY)[1] == (1,)
    with pytest.raises(tl.LayerError, match="cannot get out"):
        ready(Rematerialised(Counter())).pure_fn(X, ((),), (jnp.int32(0),), KEY)


def test_a_branch_does_not_repeat_the_draw_of_its_condition():
    model = tl.Cond(tl.Serial(Noise(), tl.Fn("Low", lambda u: u < 0.5)), tl.Serial(Noise()))
    draws = jax.vmap(lambda key: model((jnp.zeros(()),) * 2, rng=key))(jax.random.split(KEY, 100))
    assert draws.max() > 0.5


def test_init_keeps_what_a_constructor_assigned():
    class Preset(tl.Layer):
        def __init__(self):
            super().__init__()
            self.weights, self.state, self.mode = np.float32(2), np.float32(3), "train"

        def forward(self, x):
            return x * self.weights + self.state

    model = tl.Serial(Preset())
    assert model.init(shapes.ShapeDtype(())) == ((2,), (3,))
    assert model(np.float32(1)) == 5
