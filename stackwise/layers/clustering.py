"""Online k-means, as in the Routing Transformer."""

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import kernels
from stackwise.fastmath import numpy as np
from stackwise.fastmath.collectives import summed_over_devices
from stackwise.fastmath.types import Array, Tree
from stackwise.layers.metrics.weighting import ratio
from stackwise.validation import require_size


@configurable("trax.layers")
class KMeans(Layer):
    """Clusters each head's vectors, from `(x, mask)` to `(distances, commitment loss)`.

    `x` is `[batch, length, heads, depth]`, and is first normalised to mean 0 and variance 1 along
    the depth. `mask` is `[batch, length]`, and false for padding, which never counts.

    - The distances are the *squared* Euclidean ones, `[batch, length, heads, n_clusters]`, and 0
      for padding.
    - The loss is the mean of `(x - its nearest centroid)**2` over all numbers. Follow the layer
      with `Parallel([], AuxiliaryLoss(...))` to train on it.
    - The centroids are the state, `[heads, n_clusters, depth]`. After computing the outputs,
      training moves each centroid that has points to `decay * centroid + (1 - decay) * mean`, with
      the mean of its points on all devices.
    """

    traits = STOCK.replace(state="fixed")

    def __init__(self, n_clusters: int, decay: float = 0.999, *, mode: Mode = "train") -> None:
        super().__init__(2, 2, f"KMeans_{n_clusters}")
        if not 0 <= decay <= 1:
            raise ArgumentError(f"decay must lie between 0 and 1; got {decay}.")
        self._n_clusters = require_size("n_clusters", n_clusters)
        self._decay, self.mode = decay, checked_mode(mode)

    def forward(self, inputs: Tree) -> Tree:
        _require_shapes(*inputs)
        (x, mask), centroids = inputs, self.state
        is_real = (mask != 0)[:, :, None, None]
        x = _normalised(np.where(is_real, x, 0.0))
        products = np.einsum("blhd,hkd->blhk", x, centroids)
        squares = np.sum(x * x, axis=-1, keepdims=True) + np.sum(centroids * centroids, axis=-1)
        distances = np.where(is_real, np.maximum(squares - 2 * products, 0.0), 0.0)
        is_nearest = np.argmin(distances, axis=-1)[..., None] == np.arange(self._n_clusters)
        members = (is_nearest & is_real).astype(np.float32)
        counts = summed_over_devices(np.sum(members, axis=(0, 1)))[..., None]
        loss = ratio(summed_over_devices(np.sum(members * distances)), np.sum(counts) * x.shape[-1])
        if self.mode == "train":
            sums = np.einsum("blhk,blhd->hkd", members, fastmath.stop_gradient(x))
            means = ratio(summed_over_devices(sums), counts)
            moved = self._decay * centroids + (1 - self._decay) * means
            self.state = np.where(counts > 0, moved, centroids)
        return distances, loss

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        _require_shapes(*input_signature)
        *_, n_heads, depth = input_signature[0].shape
        self.state = _normalised(
            fastmath.random.normal(self.rng, (n_heads, self._n_clusters, depth))
        )


def _normalised(x: Array) -> Array:
    """Gives each vector along the last axis mean 0 and variance 1."""
    return kernels.layer_norm(x, 1.0, 0.0, 1e-6, True)


def _require_shapes(x: Array, mask: Array) -> None:
    if len(x.shape) != 4 or tuple(mask.shape) != tuple(x.shape[:2]):
        raise ValueError(
            "Expected x [batch, length, heads, depth] and a mask [batch, length]; got "
            f"{x.shape} and {mask.shape}."
        )
