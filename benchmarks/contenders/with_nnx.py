"""Flax NNX, with `cached_partial`, as its guide to performance advises."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import jax
from flax import nnx
from jax import Array

from benchmarks import architectures
from benchmarks.architectures import NORM_EPSILON, Batch, Weights
from benchmarks.contenders.with_jax import cross_entropy, make_optimizer, shift_right
from benchmarks.workloads import Workload


class MLP(nnx.Module):
    def __init__(self, spec: architectures.MLP, dtype: str, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(spec.n_features, spec.d_hidden, dtype=dtype, rngs=rngs)
        self.head = nnx.Linear(spec.d_hidden, spec.n_classes, dtype=dtype, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.head(nnx.relu(self.hidden(x)))

    def in_order(self) -> list[nnx.Module]:
        return [self.hidden, self.head]


class Block(nnx.Module):
    def __init__(self, spec: architectures.GPT, dtype: str, rngs: nnx.Rngs) -> None:
        norm = partial(nnx.LayerNorm, spec.d_model, epsilon=NORM_EPSILON, rngs=rngs)
        self.attention_norm, self.hidden_norm = norm(), norm()
        self.attention = nnx.MultiHeadAttention(
            spec.n_heads,
            spec.d_model,
            dropout_rate=spec.dropout,
            broadcast_dropout=False,
            deterministic=False,
            decode=False,
            dtype=dtype,
            attention_fn=_cudnn if jax.default_backend() == "gpu" else nnx.dot_product_attention,
            rngs=rngs,
        )
        self.up = nnx.Linear(spec.d_model, spec.d_ff, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(spec.d_ff, spec.d_model, dtype=dtype, rngs=rngs)
        self.dropout = _dropout(spec, rngs)

    def __call__(self, x: Array) -> Array:
        x = x + self.dropout(self.attention(self.attention_norm(x), is_causal=True))
        hidden = nnx.gelu(self.up(self.hidden_norm(x)), approximate=False)
        return x + self.dropout(self.down(self.dropout(hidden)))

    def in_order(self) -> list[nnx.Module]:
        projections = [getattr(self.attention, name) for name in ("query", "key", "value", "out")]
        return [self.attention_norm, *projections, self.hidden_norm, self.up, self.down]


class GPT(nnx.Module):
    def __init__(self, spec: architectures.GPT, dtype: str, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Embed(spec.vocab_size, spec.d_model, rngs=rngs)
        self.positions = nnx.Embed(spec.length, spec.d_model, rngs=rngs)
        self.dropout = _dropout(spec, rngs)
        self.blocks = nnx.List([Block(spec, dtype, rngs) for _ in range(spec.n_layers)])
        self.norm = nnx.LayerNorm(spec.d_model, epsilon=NORM_EPSILON, rngs=rngs)
        self.head = nnx.Linear(spec.d_model, spec.vocab_size, dtype=dtype, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        x = self.dropout(self.embedding(shift_right(tokens))) + self.positions.embedding[...]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)).astype(x.dtype)

    def in_order(self) -> list[nnx.Module]:
        in_blocks = [layer for block in self.blocks for layer in block.in_order()]
        return [self.embedding, self.positions, *in_blocks, self.norm, self.head]


class Training:
    def __init__(self, workload: Workload, batches: Iterator[Batch]) -> None:
        kind = {architectures.MLP: MLP, architectures.GPT: GPT}[type(workload.model)]
        self._model = kind(workload.model, workload.precision, nnx.Rngs(0))
        self._optimizer = nnx.Optimizer(self._model, make_optimizer(workload), wrt=nnx.Param)
        self._step = self.compile(self._model, self._optimizer)
        self._batches = batches
        self._wait()

    def compile(self, *arguments: object) -> Callable[..., object]:
        return nnx.cached_partial(nnx.jit(step, donate_argnums=(0, 1)), *arguments)

    def load(self, weights: Weights) -> None:
        params = [
            param
            for layer in self._model.in_order()
            for name in ("embedding", "kernel", "scale", "bias")
            if (param := getattr(layer, name, None)) is not None
        ]
        for param, array in zip(params, weights, strict=True):
            param.set_value(jax.device_put(array.reshape(param.shape)))
        self._wait()

    def run(self, n_steps: int) -> float:
        for batch in itertools.islice(self._batches, n_steps):
            loss = self._step(*batch)
        self._wait()
        return float(loss)

    def _wait(self) -> None:
        jax.block_until_ready((self._model, self._optimizer))


def step(model: nnx.Module, optimizer: nnx.Optimizer, inputs: Array, labels: Array) -> Array:
    loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(inputs), labels))(model)
    optimizer.update(model, grads)
    return loss


def _cudnn(queries: Array, keys: Array, values: Array, **_: object) -> Array:
    return jax.nn.dot_product_attention(
        queries, keys, values, is_causal=True, implementation="cudnn"
    )


def _dropout(spec: architectures.GPT, rngs: nnx.Rngs) -> nnx.Dropout:
    return nnx.Dropout(spec.dropout, rngs=rngs if spec.dropout else None)
