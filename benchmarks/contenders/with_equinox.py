"""Equinox, with donation and the flattened state of its advice on low-overhead training loops."""

import itertools
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks import architectures
from benchmarks.architectures import NORM_EPSILON, Batch, Weights
from benchmarks.contenders.with_jax import cross_entropy, make_optimizer, shift_right
from benchmarks.workloads import Workload

# The fields of each module are in the order of the common weights.


class MLP(eqx.Module):
    layers: eqx.nn.MLP

    def __init__(self, spec: architectures.MLP, key: Array) -> None:
        self.layers = eqx.nn.MLP(spec.n_features, spec.n_classes, spec.d_hidden, depth=1, key=key)

    def __call__(self, x: Array, key: None) -> Array:
        return self.layers(x)


class Block(eqx.Module):
    attention_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    hidden_norm: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, spec: architectures.GPT, key: Array) -> None:
        keys = jax.random.split(key, 3)
        self.attention_norm = eqx.nn.LayerNorm(spec.d_model, NORM_EPSILON)
        self.attention = eqx.nn.MultiheadAttention(
            spec.n_heads,
            spec.d_model,
            use_query_bias=True,
            use_key_bias=True,
            use_value_bias=True,
            use_output_bias=True,
            dropout_p=spec.dropout,
            key=keys[0],
        )
        self.hidden_norm = eqx.nn.LayerNorm(spec.d_model, NORM_EPSILON)
        self.up = eqx.nn.Linear(spec.d_model, spec.d_ff, key=keys[1])
        self.down = eqx.nn.Linear(spec.d_ff, spec.d_model, key=keys[2])
        self.dropout = eqx.nn.Dropout(spec.dropout)

    def __call__(self, x: Array, key: Array | None) -> Array:
        keys = _split(key, 4)
        normed, mask = jax.vmap(self.attention_norm)(x), jnp.tri(len(x), dtype=bool)
        attended = self.attention(normed, normed, normed, mask, key=keys[0])
        x = x + self.dropout(attended, key=keys[1])
        hidden = jax.nn.gelu(jax.vmap(self.up)(jax.vmap(self.hidden_norm)(x)), approximate=False)
        return x + self.dropout(jax.vmap(self.down)(self.dropout(hidden, key=keys[2])), key=keys[3])


class GPT(eqx.Module):
    embedding: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    dropout: eqx.nn.Dropout
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, spec: architectures.GPT, key: Array) -> None:
        keys = jax.random.split(key, 3 + spec.n_layers)
        self.embedding = eqx.nn.Embedding(spec.vocab_size, spec.d_model, key=keys[0])
        self.positions = eqx.nn.Embedding(spec.length, spec.d_model, key=keys[1])
        self.dropout = eqx.nn.Dropout(spec.dropout)
        self.blocks = [Block(spec, key) for key in keys[3:]]
        self.norm = eqx.nn.LayerNorm(spec.d_model, NORM_EPSILON)
        self.head = eqx.nn.Linear(spec.d_model, spec.vocab_size, key=keys[2])

    def __call__(self, tokens: Array, key: Array | None) -> Array:
        key, *block_keys = _split(key, 1 + len(self.blocks))
        x = self.dropout(jax.vmap(self.embedding)(shift_right(tokens)), key=key)
        x = x + self.positions.weight
        for block, key in zip(self.blocks, block_keys, strict=True):
            x = block(x, key)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


class Training:
    def __init__(self, workload: Workload, batches: Iterator[Batch]) -> None:
        kind = {architectures.MLP: MLP, architectures.GPT: GPT}[type(workload.model)]
        model = kind(workload.model, jax.random.key(0))
        self._optimizer = make_optimizer(workload)
        slots = self._optimizer.init(eqx.filter(model, eqx.is_array))
        key = jax.random.key(1) if workload.has_dropout else None
        self._leaves, self._structure = jax.tree.flatten(jax.block_until_ready((model, slots, key)))
        self._compiled_step = eqx.filter_jit(self._step, donate="all-except-first")
        self._batches = batches

    def load(self, weights: Weights) -> None:
        model, *rest = jax.tree.unflatten(self._structure, self._leaves)
        arrays = iter(weights)

        def replace(part: eqx.nn.Linear | Array) -> eqx.nn.Linear | Array:
            if isinstance(part, eqx.nn.Linear):  # Its kernel is `[outputs, inputs]`.
                return jax.tree.map(lambda _: jax.device_put(next(arrays).T.copy()), part)
            return jax.device_put(next(arrays))

        params, static = eqx.partition(model, eqx.is_array)
        params = jax.tree.map(replace, params, is_leaf=lambda x: isinstance(x, eqx.nn.Linear))
        self._leaves = jax.block_until_ready(jax.tree.leaves((eqx.combine(params, static), *rest)))

    def run(self, n_steps: int) -> float:
        for batch in itertools.islice(self._batches, n_steps):
            self._leaves, loss = self._compiled_step(batch, self._leaves)
        jax.block_until_ready(self._leaves)
        return float(loss)

    def _step(self, batch: Batch, leaves: list[Array]) -> tuple[list[Array], Array]:
        (model, slots, key), (inputs, labels) = jax.tree.unflatten(self._structure, leaves), batch
        key, batch_key = _split(key, 2)
        keys = None if key is None else jax.random.split(batch_key, len(inputs))
        loss, grads = eqx.filter_value_and_grad(
            lambda model: cross_entropy(jax.vmap(model)(inputs, keys), labels)
        )(model)
        updates, slots = self._optimizer.update(grads, slots, eqx.filter(model, eqx.is_array))
        return jax.tree.leaves((eqx.apply_updates(model, updates), slots, key)), loss


def _split(key: Array | None, n: int) -> list[Array | None]:
    """Without dropout there is no key, and no time goes into splitting one."""
    return [None] * n if key is None else list(jax.random.split(key, n))
