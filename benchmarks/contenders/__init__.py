"""The libraries that are compared. Each has a module, which only its own process imports."""

import importlib
from types import ModuleType
from typing import Protocol

from benchmarks.architectures import Weights

CONTENDERS = {
    "stackwise": "Stackwise",
    "plain": "Stackwise, plain",
    "jax": "JAX + optax",
    "nnx": "Flax NNX",
    "nnx_partial": "Flax NNX, jit_partial",
    "equinox": "Equinox",
    "keras": "Keras 3",
    "torch": "PyTorch",
    "torch_compile": "torch.compile",
    "transformers": "transformers",
    "llama_cpp": "llama.cpp",
}
STACKWISE = ("stackwise", "plain")
JAX_PEERS = ("jax", "nnx", "nnx_partial", "equinox", "keras")
TORCH_PEERS = ("torch", "torch_compile")


class Training(Protocol):
    """What each module's `Training(workload, batches)` makes: a model, initialised its own way.

    The constructor and the methods return only when the device has finished.
    """

    def load(self, weights: Weights) -> None:
        """Replaces the weights, before the first step."""

    def run(self, n_steps: int) -> float:
        """Trains on the next batches. After a single step, the result is that step's loss."""


def import_contender(name: str) -> ModuleType:
    """Imports a contender and starts its backend, which no measurement counts."""
    module = importlib.import_module(f"{__name__}.with_{'stackwise' if name == 'plain' else name}")
    if name in (*STACKWISE, *JAX_PEERS):
        importlib.import_module("jax").devices()
    if name == "plain":
        module.fastmath.set_optimizations(False)
    return module
