"""Stackwise, through its public `Loop` with stock layers."""

from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from benchmarks.architectures import GPT, LSTM, MLP, Architecture, Batch, ConvNet, Weights
from benchmarks.workloads import ADAM_EPSILON, EMBEDDER, LEARNING_RATE, PRETRAINED, Workload
from stackwise import fastmath, interop, models, optimizers, shapes
from stackwise import layers as tl
from stackwise.supervised import decoding, training


def build(spec: Architecture) -> tl.Layer:
    match spec:
        case MLP():
            return models.MLP((spec.d_hidden, spec.n_classes))
        case ConvNet():
            stages = [
                [tl.Conv(n, (3, 3), padding="SAME"), tl.Relu(), tl.MaxPool((2, 2), (2, 2))]
                for n in spec.channels[1:]
            ]
            return tl.Serial(stages, models.MLP((spec.d_hidden, spec.n_classes)))
        case LSTM():
            return models.RNNLM(spec.vocab_size, spec.d_model, spec.n_layers, dropout=0.0)
        case GPT():
            return models.TransformerLM(
                spec.vocab_size,
                spec.d_model,
                spec.d_ff,
                spec.n_layers,
                spec.n_heads,
                max_len=spec.length,
                dropout=spec.dropout,
                ff_activation=tl.Gelu,
            )


class Training:
    def __init__(
        self,
        workload: Workload,
        batches: Iterator[Batch],
        model: tl.Layer | None = None,
        folder: Path | None = None,
    ) -> None:
        task = training.TrainTask(
            batches,
            tl.CategoryCrossEntropy(),
            _optimizer(workload),
            n_steps_per_checkpoint=workload.n_steps,  # It reports as often as the peers do.
            sample_batch=workload.sample_batch(),
        )
        self._model = build(workload.model) if model is None else model
        self._loop = training.Loop(
            self._model,
            task,
            output_dir=folder,
            checkpoint_at=lambda step: False,
            n_devices=1,
            random_seed=0,
            precision=workload.precision,
        )
        jax.block_until_ready((self._model.weights, task.optimizer.slots))

    def load(self, weights: Weights) -> None:
        _load(self._model, weights)

    def run(self, n_steps: int) -> float:
        self._loop.run(n_steps)
        jax.block_until_ready(self._model.weights)
        return self._loop.metrics["train/loss"]

    def train_without_saving(self, n_steps: int) -> None:
        (trainer,), (task,) = self._loop.trainers, self._loop.tasks
        for step in range(n_steps):
            trainer.one_step(task.next_batch(), self._loop.new_rng(), step)
        jax.block_until_ready(self._model.weights)


class Decoder:
    def __init__(self, spec: GPT, weights: Weights) -> None:
        self._model = build(spec)
        self._model.init(shapes.ShapeDtype((1, 1), np.int32))
        _load(self._model, weights)

    def generate(self, prompt: np.ndarray, n_tokens: int) -> np.ndarray:
        return np.asarray(
            decoding.generate(self._model, prompt, max_new_tokens=n_tokens, temperature=0.0, seed=0)
        )


class Pretrained:
    def __init__(self, workload: Workload) -> None:
        option = "quantize" if workload.stored_as == "int8" else "dtype"
        self._model = interop.from_pretrained(PRETRAINED, **{option: workload.stored_as})

    def generate(self, prompt: np.ndarray, n_tokens: int) -> np.ndarray:
        return decoding.generate(self._model, prompt, max_new_tokens=n_tokens, temperature=0.0)

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(tl.Accelerate(self._model, n_devices=1)(ids))


class Embedder:
    def __init__(self) -> None:
        self._model = tl.Accelerate(interop.from_pretrained(EMBEDDER), n_devices=1)

    def embed(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._model(ids))


def lower(workload: Workload, model: tl.Layer | None = None) -> jax.stages.Lowered:
    """Returns the training step, ready to compile."""
    batch = workload.sample_batch()
    joined = tl.Serial(build(workload.model) if model is None else model, tl.CategoryCrossEntropy())
    joined.init(shapes.signature(batch))
    return optimizers.Trainer(joined, _optimizer(workload), precision=workload.precision).lower(
        batch
    )


def _optimizer(workload: Workload) -> optimizers.AdamW:
    return optimizers.AdamW(LEARNING_RATE, weight_decay=workload.weight_decay, eps=ADAM_EPSILON)


def _load(model: tl.Layer, weights: Weights) -> None:
    model.weights, _ = fastmath.tree_unflatten(jax.device_put(weights), model.weights)
    jax.block_until_ready(model.weights)
