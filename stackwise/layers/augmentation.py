"""Layers that vary images `[batch, height, width, channels]`, inside the compiled step.

The random ones draw anew for each image, and outside training they change nothing. `MixUp` and
`CutMix` also change the labels, so they belong in `TrainTask(augmentation=...)`, not in the model.
"""

from functools import partial

import numpy

from stackwise.base import Fn, Layer, PureLayer
from stackwise.base.modes import Mode, checked_mode
from stackwise.base.traits import STOCK
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath import random
from stackwise.fastmath.types import Array, Key, Shape
from stackwise.validation import require_size, require_sizes

__all__ = ["CutMix", "MixUp", "RandomCrop", "RandomFlip", "Resize"]

_N_QUANTILES = 1024


@configurable("trax.layers")
class RandomFlip(Layer):
    """In training, mirrors half of the images: left to right, or with `vertical` top to bottom."""

    traits = STOCK

    def __init__(self, *, vertical: bool = False, mode: Mode = "train") -> None:
        super().__init__()
        self._axis = 1 if vertical else 2
        self.mode = checked_mode(mode)

    def forward(self, images: Array) -> Array:
        batch, *_ = _image_shape(images)
        if self.mode != "train":
            return images
        flips = random.bernoulli(self.rng, 0.5, (batch, 1, 1, 1))
        return np.where(flips, np.flip(images, self._axis), images)


@configurable("trax.layers")
class RandomCrop(Layer):
    """In training, pads each image with zeros, and cuts a random window of its old size from that.

    So it moves by up to `padding` pixels along each axis.
    """

    traits = STOCK

    def __init__(self, padding: int = 4, *, mode: Mode = "train") -> None:
        super().__init__()
        self._padding = require_size("padding", padding)
        self.mode = checked_mode(mode)

    def forward(self, images: Array) -> Array:
        batch, height, width, _ = _image_shape(images)
        if self.mode != "train":
            return images
        margins = self._padding, self._padding
        padded = np.pad(images, [(0, 0), margins, margins, (0, 0)])
        top, left = random.randint(self.rng, (2, batch, 1, 1, 1), 0, sum(margins) + 1)
        rows = np.take_along_axis(padded, top + np.arange(height)[:, None, None], axis=1)
        return np.take_along_axis(rows, left + np.arange(width)[:, None], axis=2)


@configurable("trax.layers")
def Resize(size: tuple[int, int]) -> PureLayer:
    """Resizes images bilinearly to `(height, width)`, as floats. Shrinking does not alias."""
    if len(require_sizes("size", size)) != 2:
        raise ArgumentError(f"size must be (height, width); got {size!r}.")
    return Fn("Resize", partial(_resize, size=tuple(size)), traits=STOCK)


def _resize(images: Array, size: Shape) -> Array:
    _, height, width, _ = _image_shape(images)
    images = np.einsum("bhwc,yh->bywc", _floats(images), _interpolation(height, size[0]))
    return np.einsum("bywc,xw->byxc", images, _interpolation(width, size[1]))


def _interpolation(old: int, new: int) -> numpy.ndarray:
    """Returns weights `[new, old]`: a triangle about each new pixel, as wide as the larger kind."""
    centres = (numpy.arange(new)[:, None] + 0.5) * old / new
    distances = numpy.abs(numpy.arange(old) + 0.5 - centres) / max(1, old / new)
    weights = numpy.maximum(0, 1 - distances)
    return numpy.asarray(weights / weights.sum(axis=1, keepdims=True), numpy.float32)


class _Mixing(Layer):
    """Mixes each image with another of its batch. A subclass says how much of which pixel."""

    traits = STOCK

    def __init__(self, alpha: float, n_in: int, mode: Mode) -> None:
        from scipy.special import betaincinv  # SciPy is slow to import.

        if not alpha > 0:
            raise ArgumentError(f"alpha must be above 0; got {alpha!r}.")
        if n_in < 2:
            raise ArgumentError(
                f"n_in counts the images and their labels, so is at least 2: {n_in}."
            )
        super().__init__(n_in, n_in)
        levels = (numpy.arange(_N_QUANTILES) + 0.5) / _N_QUANTILES
        self._beta_quantiles = betaincinv(alpha, alpha, levels).astype(numpy.float32)
        self.mode = checked_mode(mode)

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        images, *labels = inputs
        batch, height, width, _ = _image_shape(images)
        if any(np.shape(x)[:1] != (batch,) for x in labels):
            shapes = [np.shape(x) for x in labels]
            raise ValueError(f"Give targets and weights for each of {batch} images; got {shapes}.")
        if self.mode != "train":
            return inputs
        partner_key, share_key, mask_key, label_key = random.split(self.rng, 4)
        partners = np.argsort(random.uniform(partner_key, (batch,)))
        draws = random.randint(share_key, (batch, 1, 1, 1), 0, _N_QUANTILES)
        mask = self._mask(np.take(self._beta_quantiles, draws), height, width, mask_key)
        images = _floats(images)
        mixed = (1 - mask) * images + mask * np.take(images, partners, axis=0)
        takes_label = random.bernoulli(label_key, np.mean(mask, axis=(1, 2, 3)))
        sources = np.where(takes_label, partners, np.arange(batch))
        return mixed.astype(images.dtype), *(np.take(x, sources, axis=0) for x in labels)

    def _mask(self, shares: Array, height: int, width: int, key: Key) -> Array:
        """Returns the partner's part in each pixel, given its share `[batch, 1, 1, 1]` in all."""
        raise NotImplementedError


@configurable("trax.layers")
class MixUp(_Mixing):
    """In training, maps `(images, targets, weights)` to a batch of blended images.

    Each becomes `(1 - s) * image + s * partner`, with `s` from `Beta(alpha, alpha)` and a random
    partner from the batch. With probability `s` it takes the partner's target and weight. So ids
    stay ids, and any loss is on average `(1 - s) * loss(target) + s * loss(partner's target)`.

    `n_in` is the number of the batch's items, so 2 without weights. All but the images go together.
    """

    traits = STOCK

    def __init__(self, alpha: float = 0.2, *, n_in: int = 3, mode: Mode = "train") -> None:
        super().__init__(alpha, n_in, mode)

    def _mask(self, shares: Array, height: int, width: int, key: Key) -> Array:
        return shares


@configurable("trax.layers")
class CutMix(_Mixing):
    """Like `MixUp`, but pastes in a box of the partner, with `s` of the area and a random centre.

    The image's edges may cut the box; the target goes by the area that is left.
    """

    traits = STOCK

    def __init__(self, alpha: float = 1.0, *, n_in: int = 3, mode: Mode = "train") -> None:
        super().__init__(alpha, n_in, mode)

    def _mask(self, shares: Array, height: int, width: int, key: Key) -> Array:
        y, x = random.uniform(key, (2, *shares.shape))
        reach = np.sqrt(shares) / 2
        in_rows = np.abs(_pixel_centres(height)[:, None, None] - y) < reach
        in_columns = np.abs(_pixel_centres(width)[:, None] - x) < reach
        return (in_rows & in_columns).astype(np.float32)


def _pixel_centres(n_pixels: int) -> Array:
    return (np.arange(n_pixels, dtype=np.float32) + 0.5) / n_pixels


def _floats(images: Array) -> Array:
    return np.asarray(images).astype(np.promote_types(np.result_type(images), np.float32))


def _image_shape(images: Array) -> Shape:
    if len(images.shape) != 4:
        raise ValueError(
            f"Expected images [batch, height, width, channels], but got {images.shape}. For a "
            "single channel, add its axis with `x[..., None]`."
        )
    return tuple(images.shape)
