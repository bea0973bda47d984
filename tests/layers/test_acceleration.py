import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, optimizers, shapes
from stackwise import layers as tl
from stackwise.layers import acceleration

X = np.random.default_rng(0).standard_normal((8, 3), np.float32)


def make_model():
    return tl.Serial(tl.Dense(4), tl.BatchNorm(axis=0), tl.Dropout(0.5))


def test_it_compiles_once_and_follows_the_weights_and_state():
    traces, model = [], make_model()
    fast = tl.Accelerate(tl.Serial(model, tl.Fn("Spy", lambda x: (traces.append(1), x)[1])))
    tl.Serial(fast).init(shapes.signature(X))
    traces.clear()
    assert fast(X).any()
    model.sublayers[0].weights = (np.zeros((3, 4), np.float32), np.zeros(4, np.float32))
    assert not fast(X).any()
    assert (len(traces), model.state[1][2]) == (1, 2)


def test_views_copies_and_checkpoints_are_those_of_the_layer(tmp_path):
    model, fast = make_model(), tl.Accelerate(make_model())
    model.init(shapes.signature(X))
    model.save_to_file(tmp_path / "model.safetensors")
    fast.init_from_file(tmp_path)
    assert_allclose(fast(X, rng=model.rng), model(X), atol=1e-5)
    twin = pickle.loads(pickle.dumps(fast))
    for view in (fast.with_mode("eval"), twin.with_mode("eval")):
        assert_allclose(view(X), model.with_mode("eval")(X), atol=1e-5)


@pytest.mark.skipif(fastmath.local_device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("batch_size", [8, 7])
def test_two_devices_give_the_results_of_one(batch_size):
    model, twin, x = make_model(), make_model(), X[:batch_size]
    twin.init(shapes.signature(x))
    twin.weights, twin.state = model.init(shapes.signature(x))
    fast = tl.Accelerate(twin, n_devices=2)
    for _ in range(2):
        y = fast(x, rng=model.rng)
        assert_allclose(y, model(x), atol=1e-5)
    assert_allclose(twin.state[1][0], model.state[1][0], atol=1e-6)
    assert [len(shard.data) for shard in y.addressable_shards] == [{8: 4, 7: 7}[batch_size]] * 2


def test_devices_that_do_not_exist_are_refused(backend):
    with pytest.raises(ValueError, match=f"devices on the '{backend}' backend; got 99"):
        tl.Accelerate(make_model(), n_devices=99)


@pytest.mark.skipif(fastmath.local_device_count() < 2, reason="needs two devices")
def test_jit_forward_gives_each_device_its_examples_weights_and_key():
    def forward(x, weight, state, key):
        return (x * weight, fastmath.psum(x.sum(), "batch")), (state + 1, key)

    key, states = fastmath.random.get_prng(0), acceleration.for_n_devices(3.0, 2)
    arguments, scaled = (X, np.array([1.0, 10.0]), states, key), np.vstack([X[:4], 10 * X[4:]])
    (y, total), (states, keys) = acceleration.jit_forward(forward, 2, do_mean=False)(*arguments)
    assert_allclose(y, scaled, rtol=1e-6)
    assert_allclose(total, [X.sum()] * 2, rtol=1e-5)
    assert_array_equal(states, [4, 4])
    assert_array_equal(keys, fastmath.random.split(key))
    (y, total), _ = acceleration.jit_forward(forward, 2)(*arguments)
    assert_allclose([*y, total], [*scaled.mean(0), X.sum()], rtol=1e-5)


def test_helpers_for_arrays(backend):
    assert_array_equal(acceleration.jit_forward(lambda x, *_: (x, ()), 1)(X, (), (), None)[0], X)
    assert_allclose(acceleration.mean_or_pmean(2, X, axis=0), X.mean(0), atol=1e-6)
    assert_array_equal(acceleration.reshape_by_device({"x": X}, 2)["x"], [X[:4], X[4:]])
    assert type(acceleration.reshape_by_device(X, 2, pure_np=True)) is np.ndarray
    with pytest.raises(ValueError, match=r"float32\[8,3\] among 3 devices"):
        acceleration.reshape_by_device(X, 3)
    assert acceleration.for_n_devices(X, 1) is X
    assert_array_equal(acceleration.for_n_devices([X], 3)[0], [X] * 3)
    moved = acceleration.on_accelerator(acceleration.on_cpu((X, ())))
    assert (type(moved[0]), moved[1]) == (type(fastmath.numpy.ones(1)), ())
    assert_array_equal(moved[0], X)


def test_a_trainer_has_its_model_accelerated_with_the_current_weights():
    model = tl.Serial(tl.Dense(1), tl.Mean(axis=None))
    model.init(shapes.signature(X))
    trainer = optimizers.Trainer(model, optimizers.SGD(0.1))
    before, _ = trainer.one_step(X, model.rng)
    gradient_l2_squared = 1 + np.sum(X.mean(0) ** 2)
    after = trainer.accelerated_model_with_loss(X)
    assert_allclose(after, before - 0.1 * gradient_l2_squared, atol=1e-6)
