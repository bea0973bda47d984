import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import layers as tl
from stackwise import shapes

X = np.zeros(1, np.float32)
KEYS = jax.random.split(jax.random.PRNGKey(0), 4000)


class AddOne(tl.Layer):
    """Adds its weight, 1, and counts its runs."""

    def init_weights_and_state(self, input_signature):
        self.weights, self.state = np.float32(1), np.int32(0)

    def forward(self, x):
        self.state = self.state + 1
        return x + self.weights


def stack(n_layers=4, **options):
    model = tl.SkippingSerial([AddOne() for _ in range(n_layers)], **options)
    model.init(shapes.signature(X))
    return model


@pytest.mark.parametrize(
    ("warmup", "step", "low"), [(0, 0, 0), (100, 0, 4), (100, 25, 3), (100, 60, 1.6), (100, 500, 0)]
)
def test_each_layer_runs_as_often_as_the_formula_says(warmup, step, low):
    model = stack(skip_fraction=0.5, skipping_warmup_steps=warmup)
    state = (np.int32(step), model.state[1])
    y, (steps, runs) = jax.vmap(lambda key: model.pure_fn(X, model.weights, state, key))(KEYS)
    high = 4 / 0.5
    expected = [min(1, (high - i) / (high - low)) for i in range(4)]
    assert_allclose(np.mean(runs, axis=1), expected, atol=0.025)
    assert_array_equal(runs, np.arange(4)[:, None] < y[:, 0])  # Always the first ones.
    assert_array_equal(steps, step + 1)


@pytest.mark.parametrize("options", [{"mode": "eval"}, {"mode": "predict"}, {"skip_fraction": 0}])
def test_every_layer_runs(options, backend):
    model = stack(**{"skip_fraction": 1.0, "skipping_warmup_steps": 0, **options})
    assert [model(X, rng=np.asarray(key))[0] for key in KEYS[:20]] == [4] * 20
    assert model.state[0] == (0 if "mode" in options else 20)


def test_a_skipped_layer_is_not_computed_and_gets_no_gradient():
    calls = []
    spy = tl.Fn("Spy", lambda x: (jax.debug.callback(lambda: calls.append(1)), x)[1])
    layers = [tl.Serial(spy, AddOne()) for _ in range(4)]
    model = tl.SkippingSerial(layers, skip_fraction=1.0, skipping_warmup_steps=0)
    weights, state = model.init(shapes.signature(X))
    run = jax.jit(jax.value_and_grad(lambda w, key: model.pure_fn(X, w, state, key)[0][0]))
    depths = set()
    for key in KEYS[:20]:
        calls.clear()
        depth, grads = run(weights, key)
        jax.effects_barrier()
        assert len(calls) == depth
        assert jax.tree.leaves(grads) == [i < depth for i in range(4)]
        depths.add(int(depth))
    assert depths == {1, 2, 3, 4}


def test_all_devices_make_the_same_draw():
    model = stack(8, skip_fraction=1.0, skipping_warmup_steps=0)
    run = jax.pmap(
        lambda key: model.pure_fn(X, model.weights, model.state, key)[0][0],
        axis_name="batch",
        devices=jax.devices("cpu"),
    )
    depths = np.array([run(np.asarray(keys)) for keys in KEYS[:40].reshape(10, 4, 2)])
    assert (depths == depths[:, :1]).all()
    assert len(set(depths[:, 0])) > 3


def test_items_below_pass_through(backend):
    model = stack(skip_fraction=1.0, skipping_warmup_steps=0)
    assert model((X, "below"))[1] == "below"


@pytest.mark.parametrize("layer", [tl.Dense(2), tl.Dup(), tl.ArgMax()], ids=str)
def test_a_sublayer_that_changes_the_stack_is_refused_at_init(layer):
    with pytest.raises(tl.LayerError, match="cannot be skipped") as caught:
        tl.SkippingSerial(tl.Relu(), layer, mode="eval").init(shapes.signature(X))
    assert caught.value.path == f"SkippingSerial/1.{layer.name}"


def test_float64_inputs_do_not_count_as_a_change():
    model = tl.SkippingSerial(tl.Dense(1))
    model.init(shapes.signature(np.zeros(1)))
    assert model(np.zeros(1)).dtype == jnp.float32


@pytest.mark.parametrize(
    "options", [{"skip_fraction": 1.5}, {"skip_fraction": -0.1}, {"skipping_warmup_steps": -1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tl.SkippingSerial(**options)
