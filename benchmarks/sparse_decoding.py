"""Compares the time to decode a token with `SparseFF` and with the dense feed-forward layer.

The sizes are those of the 800M model of "Sparse is Enough in Scaling Transformers", at half its
depth, in float32 and with one row. The dense weights are too large for a processor's caches.
"""

import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.models.configurable_transformer import FeedForwardWithOptions
from stackwise.supervised import decoding

D_MODEL, D_FF, N_HEADS, N_LAYERS, VOCAB_SIZE = 1024, 4096, 16, 12, 256
SPARSITIES = {"dense": 0, "1 in 32": (32, 64), "1 in 64": (64, 64), "1 in 128": (128, 64)}
N_TOKENS, N_ROUNDS = 32, 7

Sparsity = int | tuple[int, int]  # The units in a block and the controller's rank, or 0.


def feed_forward_blocks(sparsity: Sparsity) -> Callable[[], object]:
    """Returns a function that takes `N_TOKENS` vectors through the blocks, one call each."""
    options = D_MODEL, D_FF, 0.0, None, tl.Relu, 0.0, 0, 0, sparsity, True, "predict"
    model = tl.Serial([tl.Residual(FeedForwardWithOptions(*options)) for _ in range(N_LAYERS)])
    vectors = np.random.default_rng(0).standard_normal((N_TOKENS, 1, 1, D_MODEL), np.float32)
    weights, state = model.init(shapes.signature(vectors[0]))
    step, key = jax.jit(model.pure_fn), model.rng
    return lambda: jax.block_until_ready([step(x, weights, state, key)[0] for x in vectors])


def language_model(sparsity: Sparsity) -> Callable[[], object]:
    """Returns a function that generates `N_TOKENS` ids with a model whose attention is dense."""
    model = models.ConfigurableTransformerLM(
        VOCAB_SIZE, D_MODEL, D_FF, N_LAYERS, N_HEADS, max_len=64, ff_sparsity=sparsity, mode="eval"
    )
    prompt = np.ones((1, 1), np.int32)
    model.init(shapes.signature(prompt))
    return lambda: decoding.generate(model, prompt, max_new_tokens=N_TOKENS, temperature=0.0)


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare(build: Callable[[Sparsity], Callable[[], object]]) -> None:
    runs = [build(sparsity) for sparsity in SPARSITIES.values()]
    # Interleaved, so that drift in the machine's speed affects all alike. The first compiles.
    rounds = [[seconds(run) for run in runs] for _ in range(1 + N_ROUNDS)][1:]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, median in zip(SPARSITIES, medians, strict=True):
        per_token, speed = 1000 * median / N_TOKENS, medians[0] / median
        print(f"{build.__name__:<20} {name:<9} {per_token:6.2f} ms a token  {speed:.2f}x the speed")


def main() -> None:
    compare(feed_forward_blocks)
    compare(language_model)


if __name__ == "__main__":
    main()
