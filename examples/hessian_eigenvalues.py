"""Follows the top eigenvalues of the loss's Hessian during training, with a callback.

The largest is called the sharpness. Gradient descent on a quadratic diverges if that is above
`2 / learning_rate`. In a network it rises to this bound and then stays near it, while the loss goes
on falling: the "edge of stability" (Cohen et al., 2021).

Usage: python hessian_eigenvalues.py [STEPS] [LEARNING_RATE ...]
"""

import sys

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import LinearOperator, eigsh

from stackwise import layers as tl
from stackwise import models, optimizers
from stackwise.supervised import Loop, TrainTask
from stackwise.supervised.callbacks import TrainingStepCallback

steps = int(sys.argv[1]) if sys.argv[1:] else 10_000
rates = [float(rate) for rate in sys.argv[2:]] or [0.025, 0.05, 0.1]


class HessianEigenvalues(TrainingStepCallback):
    """At each evaluation, adds the `k` highest eigenvalues to the history, from `eigenvalue_1` on.

    The Hessian is that of the first task's loss on `batch`, without auxiliary losses, and by the
    weights that are not frozen. It is never stored: Lanczos's method needs only its products with
    vectors, and each of those costs a few gradients.
    """

    def __init__(self, batch, k=3):
        super().__init__()
        self._batch, self._k = batch, k
        self._compiled_product = jax.jit(self._product)

    def _loss_and_variables(self):
        return self.loop.trainers[0].model_with_loss.as_function()

    def _product(self, variables, batch, vector):
        """Returns `Hessian @ vector`, which is the derivative of the gradient along `vector`."""
        apply, _ = self._loss_and_variables()
        point, as_weights = ravel_pytree(variables["weights"])

        def loss(point):
            key = jax.random.key(0)  # Every product must see the same dropout.
            return apply(variables | {"weights": as_weights(point)}, batch, key)[0]

        return jax.jvp(jax.grad(loss), [point], [vector])[1]

    def on_evaluation(self, step, metrics):
        _, variables = self._loss_and_variables()
        n = sum(w.size for w in variables["weights"].values())
        hessian = LinearOperator(
            (n, n),
            lambda vector: np.array(self._compiled_product(variables, self._batch, vector)),
            dtype=np.float32,
        )
        start = np.random.default_rng(0).standard_normal(n, np.float32)
        values = eigsh(hessian, self._k, which="LA", v0=start, tol=1e-4, return_eigenvectors=False)
        named = {f"eigenvalue_{i}": x for i, x in enumerate(sorted(values, reverse=True), 1)}
        self.loop.log_summary(named, None, value_prefix="hessian/", log_prefix="train")


x = np.linspace(-2, 2, 64, dtype=np.float32)[:, None]
batch = x, np.sin(4 * x), np.ones_like(x)  # Every step sees all the data.
histories = {}
for rate in rates:
    loop = Loop(
        models.MLP((32, 32, 1), tl.Tanh),
        TrainTask([batch], tl.L2Loss(), optimizers.SGD(rate), n_steps_per_checkpoint=steps // 20),
        callbacks=[HessianEigenvalues(batch)],
        random_seed=0,
    )
    loop.run(steps)
    histories[rate] = loop.history

for rate, history in histories.items():
    sharpness = [value for _, value in history.get("train", "hessian/eigenvalue_1")]
    late = sharpness[len(sharpness) // 2 :]
    print(
        f"With 2 / learning rate = {2 / rate:g}, the sharpness starts at {sharpness[0]:.1f}, and "
        f"lies between {min(late):.1f} and {max(late):.1f} in the second half of the run."
    )
