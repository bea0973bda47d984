"""The measurements. Each maps a contender's module and a workload to named values.

Times are in seconds, and sizes in bytes.
"""

import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numpy as np

import stackwise
from benchmarks.contenders import Training
from benchmarks.workloads import Workload

Values: TypeAlias = dict[str, Any]
T = TypeVar("T")

CACHE_VARIABLE = "BENCHMARK_CACHE"  # Names the folder that `cached_start` uses.
LAYER_COUNTS = (100, 1000)
_N_STRETCHES = 3
_MIN_TIMED_SECONDS = 1.0
_PROMPT_LENGTH = 16
_GEMM_SIZE = 2048


def training(contender: ModuleType, workload: Workload) -> Values:
    """Times the start and the steps, and keeps losses to compare with the other contenders'.

    The clock stops while the common weights replace those that the library drew.
    """
    run: Training
    run, init = _timed(contender.Training, workload, workload.batches())
    run.load(workload.weights())
    first_loss, first_step = _timed(run.run, 1)
    second_loss = run.run(1)
    if workload.n_steps > 1:
        run.run(workload.n_steps)  # Whatever is compiled for a longer stretch is compiled here.
    stretches = [_timed(run.run, workload.n_steps) for _ in range(_N_STRETCHES)]
    last_loss = run.run(1) if workload.n_steps > 1 else stretches[-1][0]
    while sum(seconds for _, seconds in stretches) < _MIN_TIMED_SECONDS:
        stretches.append(_timed(run.run, workload.n_steps))
    return {
        "step": statistics.median(seconds for _, seconds in stretches) / workload.n_steps,
        "init": init,
        "first_step": first_step,
        "start": init + first_step,
        "peak_memory": _peak_memory(),
        "first_losses": [first_loss, second_loss],
        "last_loss": last_loss,
    }


def start(contender: ModuleType, workload: Workload) -> Values:
    """Times Stackwise's three stages up to the end of the first step."""
    model, build = _timed(contender.build, workload.model)
    run, init = _timed(contender.Training, workload, workload.batches(), model)
    _, first_step = _timed(run.run, 1)
    stages = {"build": build, "init": init, "first_step": first_step}
    return {**stages, "start": sum(stages.values())}


def cached_start(contender: ModuleType, workload: Workload) -> Values:
    """Like `start`, with a compilation cache that an earlier process has filled."""
    stackwise.cache_compilations(os.environ[CACHE_VARIABLE])
    return start(contender, workload)


def scaling(contender: ModuleType, workload: Workload) -> Values:
    """Times the building, initialising and tracing of short and long chains of layers."""
    from benchmarks import variants

    def stages(build: Callable[[int], Any], n_layers: int) -> dict[str, float]:
        model, seconds = _timed(build, n_layers)
        init, trace = (_timed(stage, model)[1] for stage in (variants.init, variants.trace))
        return {"build": seconds, "init": init, "trace": trace, "total": seconds + init + trace}

    values: Values = {}
    for shape, build in variants.CHAINS.items():
        stages(build, LAYER_COUNTS[0])  # One-off costs would hide growth in the cost per layer.
        for n in LAYER_COUNTS:
            values |= {f"{shape}/{n}/{stage}": x for stage, x in stages(build, n).items()}
    return values


def memory(contender: ModuleType, workload: Workload) -> Values:
    """Asks XLA how much temporary memory the training step takes."""
    return {"temporary": _temporary_memory(contender.lower(workload))}


def memory_of_blocks(contender: ModuleType, workload: Workload) -> Values:
    """Like `memory`, for each way to join a Transformer's blocks."""
    from benchmarks import variants

    return {
        kind: _temporary_memory(contender.lower(workload, variants.gpt(workload.model, join)))
        for kind, join in variants.BLOCKS.items()
    }


def decoding(contender: ModuleType, workload: Workload) -> Values:
    """Times greedy decoding, prompt included, per new token; keeps the tokens to compare."""
    decoder = contender.Decoder(workload.model, workload.weights())
    prompt = workload.sample_batch()[0][:, :_PROMPT_LENGTH]
    generate = partial(decoder.generate, prompt, workload.n_steps)
    tokens, first_call = _timed(generate)
    seconds = statistics.median(_timed(generate)[1] for _ in range(_N_STRETCHES))
    return {
        "token": seconds / workload.n_steps,
        "first_call": first_call,
        "peak_memory": _peak_memory(),
        "tokens": tokens.tolist(),
    }


def gemm(contender: ModuleType, workload: Workload) -> Values:
    """Finds the best rate of a large float32 matrix product, by XLA or by NumPy's BLAS."""
    import jax

    on_host = np.random.default_rng(0).standard_normal((_GEMM_SIZE, _GEMM_SIZE), np.float32)
    on_device, matmul = jax.device_put(on_host), jax.jit(jax.numpy.matmul)
    products = (lambda: matmul(on_device, on_device).block_until_ready(), lambda: on_host @ on_host)
    seconds = min(_timed(product)[1] for product in products for _ in range(6))
    return {"flops": 2 * _GEMM_SIZE**3 / seconds}


def _timed(function: Callable[..., T], *args: Any) -> tuple[T, float]:
    began = time.perf_counter()
    result = function(*args)
    return result, time.perf_counter() - began


def _temporary_memory(lowered: Any) -> int:
    return int(lowered.compile().memory_analysis().temp_size_in_bytes)


def _peak_memory() -> int:
    """Returns the most that this process has had resident, its libraries included."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
