"""Plain functions for categorical and Gaussian distributions."""

import math

import numpy

from stackwise import fastmath
from stackwise.fastmath import numpy as np
from stackwise.fastmath.sampling import draw_ids
from stackwise.fastmath.types import Array, DType


def one_hot(x: Array, n_categories: int, dtype: DType = numpy.float32) -> Array:
    """Maps ids `[...]` to `[..., n_categories]`; an id out of range gives all zeros."""
    return (np.asarray(x)[..., None] == np.arange(n_categories)).astype(dtype)


def log_softmax(x: Array, axis: int = -1) -> Array:
    """Computes `x - log(sum(exp(x)))` along `axis`."""
    return x - fastmath.logsumexp(x, axis=axis, keepdims=True)


def logsoftmax_sample(log_probs: Array, temperature: float = 1.0) -> Array:
    """Draws ids `[...]` from `softmax(log_probs / temperature)`; temperature 0 takes the argmax.

    It runs on the host, with NumPy's global generator.
    """
    log_probs = numpy.asarray(log_probs)
    # One draw per log-probability, so that a seed gives the same ids as in Trax.
    uniform = numpy.random.uniform(1e-300, 1.0, log_probs.shape)
    with fastmath.use_backend("numpy"):
        return draw_ids(log_probs, uniform, temperature)


def log_gaussian_pdf(x: Array, mu: Array, sigma: Array) -> Array:
    """Returns the log-density at `x[..., d]` of a Gaussian with covariance `sigma[..., d, d]`."""
    offset = x - mu
    distance = np.sum(offset * np.linalg.solve(sigma, offset[..., None])[..., 0], axis=-1)
    _, log_determinant = np.linalg.slogdet(sigma)
    return -0.5 * (offset.shape[-1] * math.log(2 * math.pi) + log_determinant + distance)


def log_gaussian_diag_pdf(x: Array, mu: Array, diag_sigma: Array) -> Array:
    """Returns the log-density at `x[..., d]` of a Gaussian with variances `diag_sigma[..., d]`."""
    terms = math.log(2 * math.pi) + np.log(diag_sigma) + (x - mu) ** 2 / diag_sigma
    return -0.5 * np.sum(terms, axis=-1)


def multigaussian_loss(preds: Array, targets: Array, ngauss: int = 1) -> Array:
    """Returns the negative log-likelihood `[batch]` of `targets[batch, d]` under a mixture.

    `preds[batch, ngauss * (2 * d + 1)]` holds the logits of the `ngauss` components, then their
    means, then numbers `s` that give their variances `s**2 + 1e-6`.
    """
    d = targets.shape[-1]
    if preds.shape[-1] != ngauss * (2 * d + 1):
        raise ValueError(
            f"{ngauss} Gaussian(s) in {d} dimensions need {ngauss * (2 * d + 1)} numbers per "
            f"example; got {preds.shape[-1]}."
        )
    means_and_scales = np.reshape(preds[..., ngauss:], (*preds.shape[:-1], 2, ngauss, d))
    means, scales = means_and_scales[..., 0, :, :], means_and_scales[..., 1, :, :]
    log_densities = log_gaussian_diag_pdf(targets[..., None, :], means, scales**2 + 1e-6)
    return -fastmath.logsumexp(log_softmax(preds[..., :ngauss]) + log_densities, axis=-1)
