import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_trees_close
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import layers as tl
from stackwise import optimizers, shapes

RNG = np.random.default_rng(0)
WEIGHTS = (RNG.standard_normal((3, 4), np.float32), RNG.standard_normal(4, np.float32))
GRADS = [
    jax.tree.map(lambda w: RNG.standard_normal(w.shape, np.float32), WEIGHTS) for _ in range(6)
]
ALL = ["SGD", "Momentum", "RMSProp", "Adam", "AdamW", "Adafactor", "SM3"]
KEY = np.zeros(2, np.uint32)


def descend(optimizer, weights, all_grads, first_step=0):
    slots, params = optimizer.tree_init(weights)
    for step, grads in enumerate(all_grads, first_step):
        weights, slots, _ = optimizer.tree_update(step, grads, weights, slots, params)
    return weights


@pytest.mark.parametrize("first_step", [0, 1])
@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({}, optax.adamw(1e-3, weight_decay=0.01)),
        (
            {"learning_rate": 0.1, "weight_decay": 0.3, "b2": 0.9, "clip_grad_norm": 1.0},
            optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, b2=0.9, weight_decay=0.3)),
        ),
    ],
)
def test_adamw_matches_optax(options, reference, first_step, backend):
    expected, state = WEIGHTS, reference.init(WEIGHTS)
    for grads in GRADS:
        updates, state = reference.update(grads, state, expected)
        expected = optax.apply_updates(expected, updates)
    weights = descend(optimizers.AdamW(**options), WEIGHTS, GRADS, first_step)
    assert_trees_close(weights, expected, atol=1e-6)


@pytest.mark.parametrize(("n_steps", "left"), [(0, 0.9**4), (2, 0.9 * 0.95)])
def test_adafactor_weight_decay_fades_or_stays(n_steps, left):
    optimizer = optimizers.Adafactor(weight_decay_rate=0.1, weight_decay_n_steps=n_steps)
    with jax.debug_nans(True):
        weights = descend(optimizer, jnp.ones((2, 2)), [jnp.zeros((2, 2))] * 4)
    assert_allclose(weights, left, rtol=1e-6)


@pytest.mark.parametrize("name", ALL)
def test_every_optimizer_handles_scalars_zeros_and_bfloat16(name):
    weights = (jnp.float32(1), jnp.ones((2, 2)), jnp.ones(2, jnp.bfloat16))
    grads = (jnp.float32(1), jnp.zeros((2, 2)), jnp.ones(2, jnp.bfloat16))
    scalar, unmoved, low = descend(getattr(optimizers, name)(0.1), weights, [grads] * 2)
    assert scalar.shape == ()
    assert 0 < scalar < 1
    assert_allclose(unmoved, 1, atol=0.01)
    assert low.dtype == jnp.bfloat16
    assert (low < 1).all()


def test_gradients_are_matched_to_weights_by_key():
    weights = descend(optimizers.SGD(1.0), {"b": 0.0, "a": 0.0}, [{"a": 1.0, "b": 2.0}])
    assert weights == {"b": -2, "a": -1}


def test_clip_grads():
    grads = (np.array([3.0]), np.array([4.0]))
    assert_allclose(optimizers.base.clip_grads(grads, 1.0), [[0.6], [0.8]], rtol=1e-6)
    assert_allclose(optimizers.base.clip_grads(grads, 10.0), grads)


def test_slots_are_not_stored_from_under_jit():
    optimizer = optimizers.Adam()
    slots, params = optimizer.tree_init(WEIGHTS)
    jax.jit(optimizer.tree_update)(0, GRADS[0], WEIGHTS, slots, params)
    assert optimizer.slots is slots


def test_a_schedule_in_place_of_a_rate_is_explained():
    with pytest.raises(ValueError, match="lr_schedule="):
        optimizers.Adam(lambda step: 0.1)


class Quadratic(tl.Layer):
    """Its weights are a dict that is not in sorted order."""

    def init_weights_and_state(self, input_signature):
        self.weights = {"z": jnp.ones(3), "a": jnp.ones(())}

    def forward(self, x):
        self.n_traces = getattr(self, "n_traces", 0) + 1
        return jnp.sum((self.weights["z"] - x) ** 2) + self.weights["a"] ** 2


def trainer_for(optimizer):
    model = Quadratic()
    model.init(shapes.ShapeDtype((3,)))
    return model, optimizers.Trainer(model, optimizer)


def test_a_step_follows_the_gradient_and_reports_it():
    model, trainer = trainer_for(optimizers.SGD(0.5))
    loss, metrics = trainer.one_step(np.zeros(3, np.float32), KEY, learning_rate=0.1)
    assert (loss, metrics["gradients_l2"], metrics["weights_l2"]) == (4, 4, 2)
    assert_allclose(model.weights["z"], 0.8)


@pytest.mark.parametrize("name", ALL)
def test_the_step_compiles_once_and_lent_arrays_stay_valid(name):
    model, trainer = trainer_for(getattr(optimizers, name)())
    held = []
    for step, rate in enumerate([0, 0.1, None, np.float64(0.2)]):
        held.append((model.weights["z"], np.array(model.weights["z"])))
        trainer.one_step(np.zeros(3, np.float32), KEY, step, rate)
    assert model.n_traces == 1
    for array, values in held:
        assert_array_equal(array, values)


def test_each_step_has_its_own_key():
    model = tl.RandomUniform()
    trainer = optimizers.Trainer(model, optimizers.SGD())
    first, second, again = (trainer.one_step((), KEY, step)[0] for step in (1, 2, 1))
    assert first == again != second


@pytest.mark.parametrize(("loss", "reason"), [(tl.Dup(), "leaves"), (tl.Relu(), "one number")])
def test_a_loss_that_is_no_scalar_is_refused(loss, reason):
    with pytest.raises(ValueError, match=reason):
        optimizers.Trainer(loss, optimizers.SGD()).one_step(np.ones(2), KEY)


def test_a_second_trainer_finds_the_slots_in_the_order_of_the_weights():
    model, trainer = trainer_for(optimizers.Momentum())
    trainer.one_step(np.zeros(3, np.float32), KEY)
    optimizers.Trainer(model, trainer.optimizer).one_step(np.zeros(3, np.float32), KEY)
    assert [(name, w.shape) for name, w in model.weights.items()] == [("z", (3,)), ("a", ())]


@pytest.mark.parametrize("result", [lambda w: w, lambda w: ({"m": w}, w)])
def test_an_update_that_returns_something_else_is_told_what_to_return(result):
    class Mine(optimizers.SGD):
        def update(self, step, grads, weights, slots, opt_params):
            return result(weights)

    with pytest.raises(TypeError, match=r"Mine.update must return `\(new weights, new slots\)`"):
        descend(Mine(), WEIGHTS, GRADS)
