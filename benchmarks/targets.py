"""The targets, each a bound on the ratio of two medians."""

import dataclasses
from typing import TypeAlias

from benchmarks.contenders import CONTENDERS
from benchmarks.measures import LAYER_COUNTS
from benchmarks.results import Results

Quantity: TypeAlias = tuple[str, str, str]  # A workload, a contender and the name of a value.

_JAX_PEERS = ("jax", "nnx", "equinox")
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
    return [
        Target(
            f"{workload}: speed over {CONTENDERS[peer]}",
            (workload, peer, name),
            (workload, "stackwise", name),
            bound,
        )
        for peer in peers
    ]


def _large_model(workload: str) -> list[Target]:
    share = (workload, "stackwise", "gemm_share")
    return [
        *_speed(workload, 1.3, *_JAX_PEERS),
        *_speed(workload, 1, "torch"),
        Target(f"{workload}: share of the GEMM limit", share, None, 0.5),
    ]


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
    *_speed("mlp", 1, "nnx", "equinox", "keras", "torch"),
    *_large_model("gpt"),
    *_large_model("gpt-vocab"),
    *_speed("gpt-dropout", 1.7, *_JAX_PEERS),
    *_speed("gpt-dropout", 1.3, "torch"),
    *_speed("convnet", 1, "jax"),
    *_speed("lstm", 1, "jax"),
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
    *_speed("decoding", 1.4, "torch", name="token"),
]
