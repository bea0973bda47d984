"""One small regression, both as a `Loop` and in plain JAX."""

import jax
import numpy as np
import optax
from helpers import leaves, make_loop

from stackwise import layers as tl
from stackwise import shapes

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((16, 4), np.float32), RNG.standard_normal((16, 2), np.float32)
SHARES = RNG.random((16, 2), np.float32) * (np.arange(16) % 4 > 0)[:, None]  # One part has none.
BATCH = (X, Y, SHARES)
FIRST = [RNG.standard_normal(shape, np.float32) for shape in [(4, 8), (8,), (8, 2), (2,)]]


def regressor():
    model = tl.Serial(tl.Dense(8), tl.Tanh(), tl.Dense(2))
    weights, _ = model.init(shapes.signature(X))
    model.weights = jax.tree.unflatten(jax.tree.structure(weights), FIRST)
    return model


def regression_loop(optimizer, model=None, loss=None, **options):
    return make_loop(model or regressor(), [BATCH], loss or tl.L2Loss(), optimizer, **options)


def trained(optimizer, n_steps=3, **options):
    """Returns the weights after some steps."""
    loop = regression_loop(optimizer, **options)
    loop.run(n_steps)
    return leaves(loop.model.weights)


def plain_loss(w):
    errors = jax.numpy.tanh(X @ w[0] + w[1]) @ w[2] + w[3] - Y
    return (SHARES * errors**2).sum() / SHARES.sum()


gradients = jax.jit(jax.grad(plain_loss))


def history_under(transformation, n_steps=3):
    """Returns the first weights and those after each step, as JAX and optax alone give them."""
    history, state = [FIRST], transformation.init(FIRST)
    for _ in range(n_steps):
        updates, state = transformation.update(gradients(history[-1]), state, history[-1])
        history.append(optax.apply_updates(history[-1], updates))
    return history
