"""The measurements. Each maps a contender's module and a workload to named values.

Times are in seconds, and sizes in bytes.
"""

import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy.special

import stackwise
from benchmarks.contenders import Training
from benchmarks.workloads import PRETRAINED, Workload

Values: TypeAlias = dict[str, Any]
T = TypeVar("T")

FOLDER_VARIABLE = "BENCHMARK_FOLDER"  # Names a folder that two processes in a row share.
LENGTHS = (1024, 4096)
LAYER_COUNTS = (100, 1000)
_N_STRETCHES = 3
_MIN_TIMED_SECONDS = 1.0
_PROMPT_LENGTH = 16
_GEMM_SIZES = {"cpu": 2048, "gpu": 8192}
_PERPLEXITY_SHAPE = (4, 512)
_WORD_IDS = (2000, 30_000)  # The range of words in BERT's vocabulary, whose padding is 0.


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
    stackwise.cache_compilations(os.environ[FOLDER_VARIABLE])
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


def memory_of_attention(contender: ModuleType, workload: Workload) -> Values:
    """Asks XLA how much temporary memory one layer of attention and its gradients take."""
    from benchmarks import variants

    return {str(n): _temporary_memory(variants.attention_gradients(n)) for n in LENGTHS}


def peak_memory(contender: ModuleType, workload: Workload) -> Values:
    """Finds the process's peak over the weights' size. A second process resumes the first."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    size, notes = 4 * workload.model.n_weights(), folder / "peaks.json"
    peaks = json.loads(notes.read_text()) if notes.exists() else {}
    run = contender.Training(workload, workload.batches(), folder=folder / "run")
    if not peaks:
        run.train_without_saving(3)
        peaks["training"] = _peak_memory() / size
    for _ in range(2):  # Each saves, and the second goes on after that.
        run.run(2)
    peaks["resuming" if "saving" in peaks else "saving"] = _peak_memory() / size
    notes.write_text(json.dumps(peaks))
    return peaks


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


def pretrained(contender: ModuleType, workload: Workload) -> Values:
    """Times greedy decoding by a pretrained model, and finds its perplexity on Python's manual."""
    if hasattr(contender, "seconds_per_token"):  # It has a clock of its own.
        return {"token": statistics.median(contender.seconds_per_token(workload, _N_STRETCHES))}
    from pydoc_data.topics import topics

    from stackwise import interop

    ids = np.int32(interop.load_tokenizer(PRETRAINED).encode(topics["types"]).ids)[None]
    model, n_tokens = contender.Pretrained(workload), workload.n_steps

    def seconds_after(n_given: int) -> float:
        return _timed(model.generate, ids[:, :n_given], n_tokens)[1]

    first_call = seconds_after(_PROMPT_LENGTH)
    repeated = statistics.median(seconds_after(_PROMPT_LENGTH) for _ in range(_N_STRETCHES))
    new_length = seconds_after(_PROMPT_LENGTH + 1)
    seconds_after(1)
    unprompted = statistics.median(seconds_after(1) for _ in range(_N_STRETCHES))
    peak = _peak_memory()

    texts = ids[0, : np.prod(_PERPLEXITY_SHAPE)].reshape(_PERPLEXITY_SHAPE)
    log_probs = scipy.special.log_softmax(model.logits(texts)[:, :-1], axis=-1)
    loss = -np.take_along_axis(log_probs, texts[:, 1:, None], axis=-1).mean()
    return {
        "token": unprompted / n_tokens,
        "compilation": max(first_call - repeated, 0),
        "repeated": repeated,
        "new_length": new_length,
        "peak_memory": peak,
        "perplexity": float(np.exp(loss)),
    }


def embedding(contender: ModuleType, workload: Workload) -> Values:
    """Times the embedding of a padded batch, and keeps distances between its vectors to compare."""
    rng, size, length = np.random.default_rng(0), workload.batch_size, workload.length
    is_token = np.arange(length) < rng.integers(length // 2, length + 1, (size, 1))
    ids = rng.integers(*_WORD_IDS, (size, length), np.int32) * is_token
    embed = partial(contender.Embedder().embed, ids)
    vectors, first_call = _timed(embed)
    times: list[float] = []
    while len(times) < _N_STRETCHES or sum(times) < _MIN_TIMED_SECONDS:
        times.append(_timed(embed)[1])
    return {
        "batch": statistics.median(times),
        "first_call": first_call,
        "peak_memory": _peak_memory(),
        "distances": np.linalg.norm(vectors[1:] - vectors[0], axis=-1).tolist(),
    }


def gemm(contender: ModuleType, workload: Workload) -> Values:
    """Finds the best rate of a large matrix product: by XLA, or on a CPU by NumPy's BLAS."""
    import jax

    size = _GEMM_SIZES[workload.device]
    on_host = np.random.default_rng(0).standard_normal((size, size), np.float32)
    on_device, matmul = jax.numpy.asarray(on_host, workload.precision), jax.jit(jax.numpy.matmul)
    products = [lambda: matmul(on_device, on_device).block_until_ready()]
    products += [lambda: on_host @ on_host] if workload.device == "cpu" else []
    seconds = min(_timed(product)[1] for product in products for _ in range(6))
    return {"flops": 2 * size**3 / seconds}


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
