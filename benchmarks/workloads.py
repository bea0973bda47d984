"""What is measured, and for whom."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.architectures import GPT, LSTM, MLP, Architecture, Batch, ConvNet, Weights
from benchmarks.contenders import JAX_PEERS, STACKWISE, TORCH_PEERS

LEARNING_RATE = 1e-3
ADAM_EPSILON = 1e-8
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_N_DISTINCT_BATCHES = 128


@dataclasses.dataclass(frozen=True)
class Workload:
    """One model and what to measure of it.

    Args:
        measure: The name of a function in `benchmarks.measures`.
        contenders: Those that take part.
        model: The architecture.
        batch_size: The number of examples in a step.
        n_steps: The number of steps, or of new tokens, in one timed stretch.
        weight_decay: That of AdamW, which is Adam when this is 0.
        is_repeated: False if every round would give the same result.
        on_request: Contenders that no target needs here, and that run only when they are named.
        device: 'cpu' or 'gpu'.
        precision: That of the products in training.
        stored_as: The dtype of a pretrained model's matrices.
        length: The number of tokens to which the texts to embed are padded.
    """

    measure: str
    contenders: tuple[str, ...] = STACKWISE
    model: Architecture = dataclasses.field(default_factory=GPT)
    batch_size: int = 12
    n_steps: int = 1
    weight_decay: float = 0.01
    is_repeated: bool = True
    on_request: tuple[str, ...] = ("plain",)
    device: str = "cpu"
    precision: str = "float32"
    stored_as: str = "float32"
    length: int = 0

    def choose(self, named: Sequence[str] | None) -> list[str]:
        """Returns the named contenders that take part; for None, the usual ones."""
        if named is None:
            return [each for each in self.contenders if each not in self.on_request]
        return [each for each in self.contenders if each in named]

    @property
    def gemm(self) -> str:
        """The workload that finds the best rate of a product on the same device."""
        return "gemm" if self.device == "cpu" else "gemm-gpu"

    @property
    def has_dropout(self) -> bool:
        return isinstance(self.model, GPT) and self.model.dropout > 0

    @property
    def flops_per_step(self) -> int:
        """Each product is a multiplication and an addition, once forward and twice backward."""
        return 6 * self.batch_size * self.model.multiplications()

    def weights(self) -> Weights:
        """Returns the weights that every contender starts from."""
        return self.model.weights(np.random.default_rng(0))

    def sample_batch(self) -> Batch:
        """Returns a batch that shows the shapes."""
        return self.model.batch(np.random.default_rng(1), self.batch_size)

    def batches(self) -> Iterator[Batch]:
        """Returns an endless generator. The batches are drawn now, so that no clock counts that."""
        rng = np.random.default_rng(2)
        drawn = [self.model.batch(rng, self.batch_size) for _ in range(_N_DISTINCT_BATCHES)]
        return (batch for batch in itertools.cycle(drawn))


_ALL, _WITH_JAX = (*STACKWISE, *JAX_PEERS, *TORCH_PEERS), (*STACKWISE, "jax")
_WITH_TORCH = (*_WITH_JAX, *TORCH_PEERS)
_SLOW = ("plain", "nnx", "equinox", "keras")
_GPT_VOCAB = GPT(d_model=256, length=256, vocab_size=16_384)
_LONG = GPT(d_model=256, length=1024)
_DISTILGPT2 = GPT(n_layers=6, d_model=768, n_heads=12, length=1024, vocab_size=50_257)
_GPT2_SMALL = dataclasses.replace(_DISTILGPT2, n_layers=12)
_ON_A_GPU = {"device": "gpu", "precision": "bfloat16", "is_repeated": False}


def _peak_memory(model: GPT) -> Workload:
    return Workload("peak_memory", model=model, batch_size=1, is_repeated=False)


def _pretrained(stored_as: str, *peers: str, **options: Any) -> Workload:
    return Workload("pretrained", (*STACKWISE, *peers), n_steps=64, stored_as=stored_as, **options)


def _embedding(length: int) -> Workload:
    return Workload("embedding", (*STACKWISE, "transformers"), batch_size=32, length=length)


WORKLOADS = {
    "mlp": Workload("training", _ALL, MLP(), batch_size=32, n_steps=2048, weight_decay=0.0),
    "gpt": Workload("training", _ALL, n_steps=8),
    "gpt-dropout": Workload("training", _ALL, GPT(dropout=0.1), n_steps=8, on_request=_SLOW),
    "gpt-vocab": Workload("training", _ALL, _GPT_VOCAB, batch_size=8, on_request=_SLOW),
    "long": Workload("training", _ALL, _LONG, batch_size=2, n_steps=4, on_request=_SLOW),
    "convnet": Workload("training", _WITH_TORCH, ConvNet(), batch_size=32, n_steps=32),
    "lstm": Workload("training", _WITH_TORCH, LSTM(), n_steps=16),
    "warm-cache": Workload("cached_start"),
    "depth-4": Workload("start"),
    "depth-48": Workload("start", model=GPT(n_layers=48)),
    "layers": Workload("scaling"),
    "memory-vocab": Workload("memory", _WITH_JAX, _GPT_VOCAB, batch_size=8, is_repeated=False),
    "memory-depth": Workload("memory_of_blocks", model=GPT(n_layers=12), is_repeated=False),
    "memory-attention": Workload("memory_of_attention", is_repeated=False, on_request=()),
    "memory-peak": _peak_memory(GPT(n_layers=8, d_model=1024, n_heads=16)),
    "memory-peak-scanned": _peak_memory(GPT(n_layers=32, d_model=512, n_heads=8)),
    "decoding": Workload("decoding", (*STACKWISE, "torch"), _DISTILGPT2, batch_size=1, n_steps=48),
    "smollm-float32": _pretrained(
        "float32", "transformers", "llama_cpp", on_request=(), is_repeated=False
    ),
    "smollm-bfloat16": _pretrained("bfloat16", is_repeated=False),
    "smollm-int8": _pretrained("int8", "llama_cpp"),
    "minilm-short": _embedding(length=32),
    "minilm-long": _embedding(length=256),
    "gemm": Workload("gemm", ("jax",)),
    "gpt2-small": Workload(
        "training", (*STACKWISE, "nnx", "torch_compile"), _GPT2_SMALL, 8, n_steps=8, **_ON_A_GPU
    ),
    "gemm-gpu": Workload("gemm", ("jax",), **_ON_A_GPU),
}


def workloads_on(device: str) -> list[str]:
    return [name for name, workload in WORKLOADS.items() if workload.device == device]
