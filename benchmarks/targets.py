"""The targets, each a bound on the ratio of two medians."""

import dataclasses
from typing import TypeAlias

from benchmarks.contenders import CONTENDERS, JAX_PEERS, TORCH_PEERS
from benchmarks.measures import LAYER_COUNTS, LENGTHS
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS

Quantity: TypeAlias = tuple[str, str, str]  # A workload, a contender and the name of a value.

_LINEAR_SLACK = 1.25  # Linear means that the cost of a layer grows by no more than this.


@dataclasses.dataclass(frozen=True)
class Target:
    """`numerator / denominator`, or the numerator alone, is at least or at most `bound`."""

    description: str
    numerator: Quantity
    denominator: Quantity | None
    bound: float
    is_upper_bound: bool = False

    def ratio(self, results: Results) -> float | None:
        """Returns None unless all that it needs was measured."""
        above = results.summary(*self.numerator)
        if above is None or self.denominator is None:
            return above and above.median
        below = results.summary(*self.denominator)
        return below and above.median / below.median

    def is_met(self, ratio: float) -> bool:
        return ratio <= self.bound if self.is_upper_bound else ratio >= self.bound


def _speed(workload: str, bound: float, *peers: str, name: str = "step") -> list[Target]:
    """Returns a target for each of the peers that usually take part, and so for the fastest."""
    return [
        Target(
            f"{workload}: speed over {CONTENDERS[peer]}",
            (workload, peer, name),
            (workload, "stackwise", name),
            bound,
        )
        for peer in WORKLOADS[workload].choose(None)
        if peer in peers
    ]


def _gemm_share(workload: str, bound: float) -> Target:
    share = (workload, "stackwise", "gemm_share")
    return Target(f"{workload}: share of the GEMM limit", share, None, bound)


def _peak(workload: str, stage: str) -> Target:
    description = f"{workload}: peak over the weights' size, {stage}"
    return Target(description, (workload, "stackwise", stage), None, 5, is_upper_bound=True)


def _at_most(description: str, workload: str, name: str, base: Quantity, bound: float) -> Target:
    return Target(description, (workload, "stackwise", name), base, bound, is_upper_bound=True)


def _depth(description: str, name: str) -> Target:
    base = ("depth-4", "stackwise", name)
    return _at_most(f"{description}: depth 48 over depth 4", "depth-48", name, base, 1.5)


def _linear(shape: str) -> Target:
    few, many = LAYER_COUNTS
    description = f"Build, init and trace, {shape}: {many:,} layers over {few}"
    base = ("layers", "stackwise", f"{shape}/{few}/total")
    bound = _LINEAR_SLACK * many / few
    return _at_most(description, "layers", f"{shape}/{many}/total", base, bound)


def _lean_blocks(kind: str) -> Target:
    description = f"Temporary memory at depth 12: {kind} over ordinary blocks"
    base = ("memory-depth", "stackwise", "ordinary")
    return _at_most(description, "memory-depth", kind, base, 0.25)


_NNX_START = ("gpt", "nnx", "start")

TARGETS = [
    *_speed("mlp", 2, "jax"),
    *_speed("mlp", 1, *{*JAX_PEERS, *TORCH_PEERS} - {"jax"}),
    *_speed("gpt", 1.6, *JAX_PEERS, "torch"),
    *_speed("gpt", 1, "torch_compile"),
    _gemm_share("gpt", 0.7),
    *_speed("gpt-vocab", 1.3, *JAX_PEERS),
    *_speed("gpt-vocab", 1.05, *TORCH_PEERS),
    _gemm_share("gpt-vocab", 0.5),
    *_speed("gpt-dropout", 1.7, *JAX_PEERS),
    *_speed("gpt-dropout", 2.2, *TORCH_PEERS),
    *_speed("long", 1.15, *JAX_PEERS, *TORCH_PEERS),
    *_speed("convnet", 1, *JAX_PEERS, *TORCH_PEERS),
    *_speed("lstm", 1, *JAX_PEERS, *TORCH_PEERS),
    _at_most("gpt: build, init and first step over Flax NNX", "gpt", "start", _NNX_START, 0.5),
    _at_most("The same with a warm compilation cache", "warm-cache", "start", _NNX_START, 0.25),
    _depth("First step", "first_step"),
    _depth("Build, init and first step", "start"),
    _linear("flat"),
    _linear("nested"),
    _at_most(
        "Temporary memory of gpt-vocab over JAX + optax",
        "memory-vocab",
        "temporary",
        ("memory-vocab", "jax", "temporary"),
        0.5,
    ),
    _lean_blocks("remat"),
    _lean_blocks("reversible"),
    _at_most(
        f"Temporary memory of attention: length {LENGTHS[1]:,} over {LENGTHS[0]:,}",
        "memory-attention",
        str(LENGTHS[1]),
        ("memory-attention", "stackwise", str(LENGTHS[0])),
        _LINEAR_SLACK * LENGTHS[1] / LENGTHS[0],
    ),
    *(
        _peak(workload, stage)
        for workload in ("memory-peak", "memory-peak-scanned")
        for stage in ("training", "saving", "resuming")
    ),
    *_speed("decoding", 1.4, "torch", name="token"),
    *_speed("minilm-short", 1, "transformers", name="batch"),
    *_speed("minilm-long", 1, "transformers", name="batch"),
    *_speed("smollm-int8", 1.2, "llama_cpp", name="token"),
    _at_most(
        "smollm-int8: perplexity over float32's",
        "smollm-int8",
        "perplexity",
        ("smollm-float32", "stackwise", "perplexity"),
        1.01,
    ),
    _at_most(
        "smollm-float32: a prompt of a new length over a repeated one",
        "smollm-float32",
        "new_length",
        ("smollm-float32", "stackwise", "repeated"),
        1.3,
    ),
    _at_most(
        "smollm-float32: first compilation over that without optimisations",
        "smollm-float32",
        "compilation",
        ("smollm-float32", "plain", "compilation"),
        0.333,
    ),
]
