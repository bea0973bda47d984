"""What is measured, and for whom."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.architectures import GPT, LSTM, MLP, Architecture, Batch, ConvNet, Weights
from benchmarks.contenders import CONTENDERS, STACKWISE

LEARNING_RATE = 1e-3
ADAM_EPSILON = 1e-8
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
    """

    measure: str
    contenders: tuple[str, ...] = STACKWISE
    model: Architecture = dataclasses.field(default_factory=GPT)
    batch_size: int = 12
    n_steps: int = 1
    weight_decay: float = 0.01
    is_repeated: bool = True
    on_request: tuple[str, ...] = ("plain",)

    def choose(self, named: Sequence[str] | None) -> list[str]:
        """Returns the named contenders that take part; for None, the usual ones."""
        if named is None:
            return [each for each in self.contenders if each not in self.on_request]
        return [each for each in self.contenders if each in named]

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


_ALL, _WITH_JAX = tuple(CONTENDERS), (*STACKWISE, "jax")
_SLOW = ("plain", "keras")
_GPT_VOCAB = GPT(d_model=256, length=256, vocab_size=16_384)
_DISTILGPT2 = GPT(n_layers=6, d_model=768, n_heads=12, length=1024, vocab_size=50_257)

WORKLOADS = {
    "mlp": Workload("training", _ALL, MLP(), batch_size=32, n_steps=2048, weight_decay=0.0),
    "gpt": Workload("training", _ALL, n_steps=8),
    "gpt-dropout": Workload("training", _ALL, GPT(dropout=0.1), n_steps=8, on_request=_SLOW),
    "gpt-vocab": Workload("training", _ALL, _GPT_VOCAB, batch_size=8, on_request=_SLOW),
    "convnet": Workload("training", _WITH_JAX, ConvNet(), batch_size=32, n_steps=32),
    "lstm": Workload("training", _WITH_JAX, LSTM(), n_steps=16),
    "warm-cache": Workload("cached_start"),
    "depth-4": Workload("start"),
    "depth-48": Workload("start", model=GPT(n_layers=48)),
    "layers": Workload("scaling"),
    "memory-vocab": Workload("memory", _WITH_JAX, _GPT_VOCAB, batch_size=8, is_repeated=False),
    "memory-depth": Workload("memory_of_blocks", model=GPT(n_layers=12), is_repeated=False),
    "decoding": Workload("decoding", (*STACKWISE, "torch"), _DISTILGPT2, batch_size=1, n_steps=48),
    "gemm": Workload("gemm", ("jax",)),
}
