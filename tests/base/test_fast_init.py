import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models, optimizers, shapes
from stackwise import layers as tl
from stackwise.base.equality import StructureIds

IDS = shapes.ShapeDtype((2, 4), np.int32)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jax.numpy.bfloat16])
def test_numpy_draws_the_numbers_of_jax(dtype):
    random, key = fastmath.random, jax.random.PRNGKey(5)
    with fastmath.use_backend("numpy"):
        assert_array_equal(random.split(key, 3), jax.random.split(key, 3))
        assert_array_equal(random.fold_in(key, 2**31 + 7), jax.random.fold_in(key, 2**31 + 7))
        assert_array_equal(
            random.randint(key, (99,), -3, 10**6), jax.random.randint(key, (99,), -3, 10**6)
        )
        shape = (3, 20_000)  # Several chunks.
        assert_array_equal(random.uniform(key, shape, dtype), jax.random.uniform(key, shape, dtype))


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: models.TransformerLM(5, 4, 4, 2, 2, max_len=4),
        lambda: tl.Serial(
            tl.Embedding(5, 4, use_bfloat16=True),
            tl.Dense(4, tl.ScaledInitializer(-1, -2, 1.0, "fan_in", "truncated_normal")),
            tl.Dense(
                4, tl.OrthogonalInitializer(), lambda shape, key: jax.random.normal(key, shape)
            ),
            tl.LSTM(3),
        ),
    ],
)
def test_the_host_draws_the_weights_that_the_device_would(make_model):
    key = fastmath.random.get_prng(1)
    on_host = make_model().init(IDS, key)
    fastmath.set_optimizations(False)
    on_device = make_model().init(IDS, key)
    assert shapes.signature(on_host) == shapes.signature(on_device)
    for a, b in zip(jax.tree.leaves(on_host), jax.tree.leaves(on_device), strict=True):
        assert isinstance(a, jax.Array)
        assert_allclose(np.float32(a), np.float32(b), rtol=1e-5, atol=1e-6)


def test_a_new_model_and_its_slots_compile_nothing_and_equal_blocks_are_traced_once(monkeypatch):
    def count(n_layers):
        traces = []
        monkeypatch.setattr(jax, "eval_shape", lambda *a: traces.append(a) or eval_shape(*a))
        weights, _ = models.TransformerLM(11, 14, 22, n_layers, 2, max_len=13).init(IDS)
        optimizers.Adam().tree_init(weights)
        return len(traces)

    eval_shape, events = jax.eval_shape, []
    optimizers.Adam()

    def listen(event, *args, **kwargs):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert count(2) == count(6)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert "/jax/core/compile/jaxpr_trace_duration" in events
    assert "/jax/core/compile/backend_compile_duration" not in events


def test_only_pure_layers_with_equal_settings_and_shapes_are_equal():
    class Mine(tl.Dense):
        def forward(self, x):
            return super().forward(x)

    def dense(depth, make=tl.Dense):
        layer = make(2)
        layer.init(shapes.ShapeDtype((1, depth)))
        return layer

    kind_of = StructureIds().of
    assert kind_of(dense(3)) == kind_of(dense(3)) != kind_of(dense(4))
    assert kind_of(tl.LeakyRelu(0.1)) == kind_of(tl.LeakyRelu(0.1)) != kind_of(tl.LeakyRelu(0.2))
    assert kind_of(tl.Dropout(0.1)) != kind_of(tl.Dropout(0.1, mode="eval"))
    assert kind_of(dense(3, Mine)) is kind_of(tl.Serial(tl.Fn("Mine", lambda x: x))) is None
