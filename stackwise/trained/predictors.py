"""Runs a trained model on a task's rows, for their predictions, their vectors and their scores."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.compiled.cache import compiled, compiled_call
from stackwise.base.paths import walk
from stackwise.base.running import watching
from stackwise.base.stack import as_items, as_stack
from stackwise.data.examples import Examples
from stackwise.data.fields import Prediction, TargetSequenceField
from stackwise.data.fields.sequences import EOS_ID
from stackwise.data.scores import Scores
from stackwise.data.streams.spooling import spooled_bytes
from stackwise.decoding.best_sequences import best_sequences
from stackwise.fastmath.types import Array, Tree

_N_BEAMS = 4


class Predictor:
    """For a model whose first output the target field decodes: a classifier, or a regression."""

    def __init__(self, model: Layer, examples: Examples) -> None:
        self.model, self.examples, self.target = model, examples, examples.batcher.target
        self._arrays = model.weights, model.state, model.rng

    def outputs(self) -> Iterator[np.ndarray]:
        """Yields the model's first output for each batch."""
        for batch in self.examples.input_batches:
            outputs, _ = compiled_call(self.model, as_stack(batch), *self._arrays)
            yield np.asarray(as_items(outputs)[0])

    def predictions(self) -> Iterator[Prediction]:
        """Yields each row's prediction."""
        return itertools.chain.from_iterable(map(self.target.decode, self.outputs()))

    def scores(self) -> Scores:
        """Returns none for a model that takes the labels, or whose outputs are no predictions."""
        batch = self.examples.input_batches[0]
        if self.model.n_in != len(batch):
            return {}
        first_output = as_items(self.model.output_signature(as_stack(batch)))[0]
        if getattr(first_output, "shape", ())[:1] != (len(batch[0]),):
            return {}
        outputs = joined(self.outputs())
        return {} if np.isnan(outputs.max()) else self.target.scores(outputs, self.examples.targets)

    def vectors(self) -> Iterator[np.ndarray]:
        """Yields what the model's last layer with weights gets, flattened to `[batch, depth]`."""
        layers = [x for x, _, _ in walk(self.model) if not x.sublayers]
        *_, last = (x for x in layers if fastmath.tree_leaves(x.weights))
        compute = compiled(_inner_array, self.model, at=last.own_weights, takes_inputs=True)
        for batch in self.examples.input_batches:
            yield np.reshape(compute(as_stack(batch), *self._arrays), (len(batch[0]), -1))


class SequencePredictor(Predictor):
    """For an encoder-decoder, whose predictions a beam search finds."""

    def predictions(self) -> Iterator[Prediction]:
        """Each has the text, and the model's probability of exactly that text."""
        for ids, log_probs in self._searches():
            for text, log_prob in zip(self.target.decode(ids), log_probs, strict=True):
                yield text | {"probability": float(np.exp(log_prob))}

    def scores(self) -> Scores:
        """Returns the share of predictions that equal their target."""
        pairs = zip(self.predictions(), self.examples.targets, strict=True)
        n_right = sum(prediction["prediction"] == target for prediction, target in pairs)
        return {"exact_match": n_right / len(self.examples.targets)}

    def vectors(self) -> Iterator[np.ndarray]:
        """Yields the mean of the encoder's outputs over each text's tokens."""
        encoders = [x for x, _, _ in walk(self.model) if x.traits.sees_whole_sequences]
        if not encoders:
            raise ValueError("The model has no encoder, as `Transformer` has, to embed texts with.")
        compute = compiled(_inner_array, self.model, at=encoders[0].own_weights, takes_inputs=False)
        for (ids,) in self.examples.input_batches:
            encoded = np.asarray(compute((ids, ids[:, :1]), *self._arrays))
            yield np.mean(encoded, axis=1, where=(ids != 0)[..., None])

    def _searches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        length = cast(TargetSequenceField, self.target).length
        n_rows = len(self.examples.input_batches[0][0])
        for (source,) in self.examples.input_batches:
            # Filling up the last batch is quicker than compiling for it.
            full = np.pad(source, [(0, n_rows - len(source)), (0, 0)], "edge")
            ids, log_probs = best_sequences(self.model, full, _N_BEAMS, length, EOS_ID)
            yield ids[: len(source)], log_probs[: len(source)]


def joined(batches: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenates batches as float32 in a temporary file, and returns the array mapped from it."""
    batches = iter(batches)
    first = next(batches)
    pieces = (np.asarray(x, np.float32).tobytes() for x in itertools.chain([first], batches))
    return spooled_bytes(pieces).view(np.float32).reshape(-1, *first.shape[1:])


def _inner_array(model: Layer, *arguments: Tree, at: object, takes_inputs: bool) -> Array:
    """Runs the model, and returns the first input or output of the layer with the weights `at`."""
    seen: list[Sequence[Tree]] = []

    def watcher(layer: Layer, inputs: Tree) -> tuple[Tree, Callable[[Tree], None]]:
        def record(outputs: Tree) -> None:
            if layer.own_weights is at:
                seen.append(as_items(inputs if takes_inputs else outputs))

        return inputs, record

    with watching(watcher):
        model.pure_fn(*arguments)
    return seen[-1][0]
