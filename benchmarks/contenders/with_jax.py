"""Hand-written JAX with optax: one jitted step, which donates its state."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.architectures import GPT, LSTM, MLP, NORM_EPSILON, Batch, ConvNet, Weights
from benchmarks.workloads import ADAM_EPSILON, LEARNING_RATE, Workload

Tree: TypeAlias = Any
Keys: TypeAlias = Iterator[Array]


def make_optimizer(workload: Workload) -> optax.GradientTransformation:
    if not workload.weight_decay:
        return optax.adam(LEARNING_RATE, eps=ADAM_EPSILON)
    return optax.adamw(LEARNING_RATE, eps=ADAM_EPSILON, weight_decay=workload.weight_decay)


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def shift_right(tokens: Array) -> Array:
    return jnp.concatenate([jnp.zeros_like(tokens[..., :1]), tokens[..., :-1]], axis=-1)


class Training:
    def __init__(self, workload: Workload, batches: Iterator[Batch]) -> None:
        init, apply = _MODELS[type(workload.model)]
        optimizer = make_optimizer(workload)
        params = init(workload.model, _keys(jax.random.key(0)))
        key = jax.random.key(1) if workload.has_dropout else None
        self.state = jax.block_until_ready((params, optimizer.init(params), key))
        self.step = jax.jit(
            partial(_step, partial(apply, workload.model), optimizer), donate_argnums=0
        )
        self._batches = batches

    def load(self, weights: Weights) -> None:
        params, *rest = self.state
        params = jax.tree.unflatten(jax.tree.structure(params), jax.device_put(weights))
        self.state = jax.block_until_ready((params, *rest))

    def run(self, n_steps: int) -> float:
        for batch in itertools.islice(self._batches, n_steps):
            self.state, loss = self.step(self.state, batch)
        jax.block_until_ready(self.state)
        return float(loss)


def lower(workload: Workload) -> jax.stages.Lowered:
    """Returns the training step, ready to compile."""
    training = Training(workload, iter(()))
    return training.step.lower(training.state, workload.sample_batch())


def _step(
    apply: Callable[..., Array], optimizer: optax.GradientTransformation, state: Tree, batch: Batch
) -> tuple[Tree, Array]:
    (params, slots, key), (inputs, labels) = state, batch
    key, dropout_key = (None, None) if key is None else jax.random.split(key)
    loss, grads = jax.value_and_grad(
        lambda params: cross_entropy(apply(params, inputs, _keys(dropout_key)), labels)
    )(params)
    updates, slots = optimizer.update(grads, slots, params)
    return (optax.apply_updates(params, updates), slots, key), loss


def _keys(key: Array) -> Keys:
    return (jax.random.fold_in(key, i) for i in itertools.count())


def _init_affine(keys: Keys, *shape: int) -> Tree:
    kernel = jax.random.normal(next(keys), shape) / math.sqrt(math.prod(shape[:-1]))
    return kernel, jnp.zeros(shape[-1])


def _init_norm(depth: int) -> Tree:
    return jnp.ones(depth), jnp.zeros(depth)


def _dense(params: Tree, x: Array) -> Array:
    kernel, bias = params
    return x @ kernel + bias


def _norm(params: Tree, x: Array) -> Array:
    scale, bias = params
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + NORM_EPSILON) * scale + bias


def _init_mlp(spec: MLP, keys: Keys) -> Tree:
    hidden = _init_affine(keys, spec.n_features, spec.d_hidden)
    return hidden, _init_affine(keys, spec.d_hidden, spec.n_classes)


def _mlp(spec: MLP | ConvNet, params: Tree, x: Array, keys: Keys) -> Array:
    hidden, head = params
    return _dense(head, jax.nn.relu(_dense(hidden, x)))


def _init_convnet(spec: ConvNet, keys: Keys) -> Tree:
    stages = [_init_affine(keys, 3, 3, *pair) for pair in itertools.pairwise(spec.channels)]
    return stages, _init_mlp(MLP(spec.d_flat, spec.d_hidden, spec.n_classes), keys)


def _convnet(spec: ConvNet, params: Tree, x: Array, keys: Keys) -> Array:
    stages, classifier = params
    axes, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
    for kernel, bias in stages:
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=axes) + bias
        x = jax.lax.reduce_window(jax.nn.relu(x), -jnp.inf, jax.lax.max, window, window, "VALID")
    return _mlp(spec, classifier, x.reshape(len(x), -1), keys)


def _init_lstm(spec: LSTM, keys: Keys) -> Tree:
    d = spec.d_model
    embedding = jax.random.normal(next(keys), (spec.vocab_size, d))
    cells = [_init_affine(keys, 2 * d, 4 * d) for _ in range(spec.n_layers)]
    return embedding, cells, _init_affine(keys, d, spec.vocab_size)


def _lstm_cell(params: Tree, carry: Tree, x: Array) -> tuple[Tree, Array]:
    c, h = carry
    i, j, f, o = jnp.split(_dense(params, jnp.concatenate([x, h], axis=-1)), 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(j)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (c, h), h


def _lstm(spec: LSTM, params: Tree, tokens: Array, keys: Keys) -> Array:
    embedding, cells, head = params
    x = embedding[shift_right(tokens).T]  # [length, batch, depth]
    zeros = jnp.zeros_like(x[0])
    for cell in cells:
        _, x = jax.lax.scan(partial(_lstm_cell, cell), (zeros, zeros), x)
    return _dense(head, x.swapaxes(0, 1))


def _init_gpt(spec: GPT, keys: Keys) -> Tree:
    d = spec.d_model
    tables = [jax.random.normal(next(keys), (n, d)) for n in (spec.vocab_size, spec.length)]
    blocks = [
        (
            (_init_norm(d), *(_init_affine(keys, d, d) for _ in range(4))),
            (_init_norm(d), _init_affine(keys, d, spec.d_ff), _init_affine(keys, spec.d_ff, d)),
        )
        for _ in range(spec.n_layers)
    ]
    return *tables, blocks, _init_norm(d), _init_affine(keys, d, spec.vocab_size)


def _gpt(spec: GPT, params: Tree, tokens: Array, keys: Keys) -> Array:
    def dropout(x: Array) -> Array:
        if not spec.dropout:
            return x
        is_kept = jax.random.bernoulli(next(keys), 1 - spec.dropout, x.shape)
        return jnp.where(is_kept, x / (1 - spec.dropout), 0)

    def attention(params: Tree, x: Array) -> Array:
        norm, *projections, output = params
        x = _norm(norm, x)
        q, k, v = (_dense(p, x).reshape(*tokens.shape, spec.n_heads, -1) for p in projections)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(jnp.tri(spec.length, dtype=bool), scores, -1e9))
        return _dense(output, jnp.einsum("bhqk,bkhd->bqhd", dropout(weights), v).reshape(x.shape))

    def feed_forward(params: Tree, x: Array) -> Array:
        norm, up, down = params
        return _dense(down, dropout(jax.nn.gelu(_dense(up, _norm(norm, x)), approximate=False)))

    embedding, positions, blocks, norm, head = params
    x = dropout(embedding[shift_right(tokens)]) + positions
    for attention_params, feed_forward_params in blocks:
        x = x + dropout(attention(attention_params, x))
        x = x + dropout(feed_forward(feed_forward_params, x))
    return _dense(head, _norm(norm, x))


_MODELS: dict[type, tuple[Callable[..., Tree], Callable[..., Array]]] = {
    MLP: (_init_mlp, _mlp),
    ConvNet: (_init_convnet, _convnet),
    LSTM: (_init_lstm, _lstm),
    GPT: (_init_gpt, _gpt),
}
