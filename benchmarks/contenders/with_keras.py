"""Keras 3 on JAX, through `fit`. The runner sets `KERAS_BACKEND`."""

import itertools
from collections.abc import Iterator

import jax
import keras
from keras import layers, ops

from benchmarks.architectures import GPT, MLP, NORM_EPSILON, Batch, Weights
from benchmarks.workloads import ADAM_EPSILON, LEARNING_RATE, Workload


class Positions(layers.Layer):
    def build(self, input_shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=input_shape[1:], initializer="random_normal")

    def call(self, x: jax.Array) -> jax.Array:
        return x + self.table


def _mlp(spec: MLP) -> keras.Model:
    hidden = layers.Dense(spec.d_hidden, "relu")
    return keras.Sequential([keras.Input((spec.n_features,)), hidden, layers.Dense(spec.n_classes)])


def _gpt(spec: GPT) -> keras.Model:
    def dropout(x: keras.KerasTensor) -> keras.KerasTensor:
        return layers.Dropout(spec.dropout)(x)

    def norm(x: keras.KerasTensor) -> keras.KerasTensor:
        return layers.LayerNormalization(epsilon=NORM_EPSILON)(x)

    tokens = keras.Input((spec.length,), dtype="int32")
    shifted = ops.pad(tokens[:, :-1], ((0, 0), (1, 0)))
    x = Positions()(dropout(layers.Embedding(spec.vocab_size, spec.d_model)(shifted)))
    for _ in range(spec.n_layers):
        d_head, normed = spec.d_model // spec.n_heads, norm(x)
        attention = layers.MultiHeadAttention(spec.n_heads, d_head, dropout=spec.dropout)
        x = x + dropout(attention(normed, normed, use_causal_mask=True))
        hidden = layers.Dense(spec.d_ff, "gelu")(norm(x))
        x = x + dropout(layers.Dense(spec.d_model)(dropout(hidden)))
    return keras.Model(tokens, layers.Dense(spec.vocab_size)(norm(x)))


class Training:
    def __init__(self, workload: Workload, batches: Iterator[Batch]) -> None:
        keras.utils.set_random_seed(0)
        self._model = {MLP: _mlp, GPT: _gpt}[type(workload.model)](workload.model)
        optimizer = keras.optimizers.AdamW(
            LEARNING_RATE, weight_decay=workload.weight_decay, epsilon=ADAM_EPSILON
        )
        self._model.compile(
            optimizer,
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            jit_compile=True,
            # That is meant for small models, and would cost the others a second compilation.
            steps_per_execution=32 if isinstance(workload.model, MLP) else 1,
        )
        self._batches = batches
        self._wait()

    def load(self, weights: Weights) -> None:
        for variable, array in zip(self._model.trainable_weights, weights, strict=True):
            variable.assign(array.reshape(variable.shape))
        self._wait()

    def run(self, n_steps: int) -> float:
        # `fit` reads ahead, so it gets a generator of only the batches that it is to train on.
        batches = (batch for batch in itertools.islice(self._batches, n_steps))
        log = self._model.fit(batches, steps_per_epoch=n_steps, shuffle=False, verbose=0)
        self._wait()
        return float(log.history["loss"][-1])

    def _wait(self) -> None:
        jax.block_until_ready([variable.value for variable in self._model.weights])
