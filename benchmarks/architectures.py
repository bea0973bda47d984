"""The models that every contender computes: their sizes, weights, data and arithmetic.

`weights` gives the arrays in the order of their use. Kernels are `[..., inputs, outputs]`, and each
is followed by its bias. `multiplications` counts those in one example's forward matrix products.
"""

import dataclasses
import math
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

Batch: TypeAlias = tuple[np.ndarray, np.ndarray]  # Inputs, and integer labels.
Weights: TypeAlias = list[np.ndarray]

NORM_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class MLP:
    """Dense, ReLU, dense."""

    n_features: int = 64
    d_hidden: int = 64
    n_classes: int = 10

    def weights(self, rng: Generator) -> Weights:
        hidden = _affine(rng, self.n_features, self.d_hidden)
        return hidden + _affine(rng, self.d_hidden, self.n_classes)

    def batch(self, rng: Generator, size: int) -> Batch:
        return _labelled_noise(rng, (size, self.n_features), self.n_classes)

    def multiplications(self) -> int:
        return self.d_hidden * (self.n_features + self.n_classes)


@dataclasses.dataclass(frozen=True)
class ConvNet:
    """Twice a padded 3x3 convolution, ReLU and 2x2 max pooling; then dense, ReLU, dense."""

    side: int = 28
    channels: tuple[int, int, int] = (1, 16, 32)
    d_hidden: int = 128
    n_classes: int = 10

    @property
    def d_flat(self) -> int:
        return (self.side // 4) ** 2 * self.channels[-1]

    def weights(self, rng: Generator) -> Weights:
        return [
            *_affine(rng, 3, 3, *self.channels[:2]),
            *_affine(rng, 3, 3, *self.channels[1:]),
            *_affine(rng, self.d_flat, self.d_hidden),
            *_affine(rng, self.d_hidden, self.n_classes),
        ]

    def batch(self, rng: Generator, size: int) -> Batch:
        return _labelled_noise(rng, (size, self.side, self.side, self.channels[0]), self.n_classes)

    def multiplications(self) -> int:
        first, second, third = self.channels
        convolutions = 9 * second * (self.side**2 * first + (self.side // 2) ** 2 * third)
        return convolutions + self.d_hidden * (self.d_flat + self.n_classes)


@dataclasses.dataclass(frozen=True)
class LSTM:
    """A language model: shift right, embedding, stacked LSTMs, dense."""

    n_layers: int = 2
    d_model: int = 128
    length: int = 64
    vocab_size: int = 65

    def weights(self, rng: Generator) -> Weights:
        d = self.d_model
        embedding = _normal(rng, self.vocab_size, d)
        cells = [w for _ in range(self.n_layers) for w in _affine(rng, 2 * d, 4 * d)]
        return [embedding, *cells, *_affine(rng, d, self.vocab_size)]

    def batch(self, rng: Generator, size: int) -> Batch:
        return _text(rng, (size, self.length), self.vocab_size)

    def multiplications(self) -> int:
        return self.length * self.d_model * (8 * self.n_layers * self.d_model + self.vocab_size)


@dataclasses.dataclass(frozen=True)
class GPT:
    """A language model: shift right, embedding, learnt positions, pre-norm blocks, norm, dense.

    A block's hidden layer is four times as wide as the model, with the exact GELU. Dropout acts on
    the embeddings, the attention weights, the hidden layers and each residual branch's result.
    """

    n_layers: int = 4
    d_model: int = 128
    n_heads: int = 4
    length: int = 64
    vocab_size: int = 65
    dropout: float = 0.0

    @property
    def d_ff(self) -> int:
        return 4 * self.d_model

    def weights(self, rng: Generator) -> Weights:
        d = self.d_model
        weights = [_normal(rng, self.vocab_size, d), _normal(rng, self.length, d)]
        for _ in range(self.n_layers):
            weights += _norm(rng, d)
            weights += [w for _ in ("query", "key", "value", "output") for w in _affine(rng, d, d)]
            weights += _norm(rng, d) + _affine(rng, d, self.d_ff) + _affine(rng, self.d_ff, d)
        return weights + _norm(rng, d) + _affine(rng, d, self.vocab_size)

    def batch(self, rng: Generator, size: int) -> Batch:
        return _text(rng, (size, self.length), self.vocab_size)

    def n_weights(self) -> int:
        d = self.d_model
        block = 4 * d * d + 2 * d * self.d_ff + 9 * d + self.d_ff
        return self.n_layers * block + (2 * self.vocab_size + self.length + 2) * d + self.vocab_size

    def multiplications(self) -> int:
        """Attention counts in full, masked half included, as is usual."""
        block = 4 * self.d_model + 2 * self.length + 2 * self.d_ff
        return self.length * self.d_model * (self.n_layers * block + self.vocab_size)


Architecture: TypeAlias = MLP | ConvNet | LSTM | GPT


def _normal(rng: Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _affine(rng: Generator, *shape: int) -> Weights:
    return [_normal(rng, *shape) / math.sqrt(math.prod(shape[:-1])), 0.1 * _normal(rng, shape[-1])]


def _norm(rng: Generator, depth: int) -> Weights:
    return [1 + 0.1 * _normal(rng, depth), 0.1 * _normal(rng, depth)]


def _labelled_noise(rng: Generator, shape: tuple[int, ...], n_classes: int) -> Batch:
    """The label can be learnt in part: its feature is raised by one standard deviation."""
    inputs, labels = _normal(rng, *shape), rng.integers(n_classes, size=shape[0], dtype=np.int32)
    inputs.reshape(shape[0], -1)[np.arange(shape[0]), labels] += 1
    return inputs, labels


def _text(rng: Generator, shape: tuple[int, int], vocab_size: int) -> Batch:
    """Tokens follow Zipf's law, so that the loss falls from the first step."""
    frequencies = 1 / np.arange(1, vocab_size + 1)
    tokens = rng.choice(vocab_size, shape, p=frequencies / frequencies.sum()).astype(np.int32)
    return tokens, tokens
