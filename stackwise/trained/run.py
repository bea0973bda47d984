"""`load`, and the object that it returns."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO, TypeAlias, Unpack

import numpy as np

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.stack import as_stack
from stackwise.data import FileInputs, Inputs, run_files
from stackwise.data.batchers import ChatBatcher, PairBatcher, SequenceBatcher
from stackwise.data.bpe import Tokenizer, tokenizer_from
from stackwise.data.examples import Examples
from stackwise.data.fields import Prediction, TargetSequenceField
from stackwise.data.readers.sources import Source
from stackwise.decoding.text import sample_text
from stackwise.distributed.layout import Layout
from stackwise.fastmath.types import Tree
from stackwise.inspection import Summary, diagram
from stackwise.layers.adapters.quantization import Quantization
from stackwise.storage import as_path
from stackwise.supervised import building, from_gin
from stackwise.supervised.training.evaluation import Evaluator
from stackwise.supervised.training.tasks import EvalTask
from stackwise.trained import pictures, tables
from stackwise.trained.exporting import export_run
from stackwise.trained.matching import Matcher
from stackwise.trained.predictors import Predictor, SequencePredictor, joined
from stackwise.trained.pretrained_run import PretrainedRun, is_pretrained
from stackwise.trained.saved_run import Checkpoint, Model, ReadingOptions, SavedRun
from stackwise.trained.tokens import MaskFiller, Tagger

FilePath: TypeAlias = str | os.PathLike[str]


def load(
    folder: FilePath,
    *,
    model: Model | None = None,
    checkpoint: Checkpoint | None = None,
    allow_imports: bool = False,
    quantize: Quantization | None = None,
) -> "TrainedRun":
    """Opens a run folder that `stackwise train`, `train` or a `Loop` wrote, or a pretrained model.

    Args:
        folder: The folder, or a name on the Hugging Face Hub, such as 'google/flan-t5-small'.
        model: For a run whose model was built in Python, that model or a function that makes it.
            It gets the checkpoint's weights.
        checkpoint: 'best', 'last' or a step; by default the run's `train.final_checkpoint`.
        allow_imports: Whether its config may import Python modules, which runs them.
        quantize: 'int8' keeps the model's matrices in 8 bits; see `layers.with_quantized`.
    """
    return TrainedRun(
        folder, model=model, checkpoint=checkpoint, allow_imports=allow_imports, quantize=quantize
    )


class TrainedRun:
    """What `load` returns. The commands that use a run call it.

    Its methods take rows as a path, a DataFrame, a Hugging Face data set, a dict, or a list of
    dicts, texts or images. A single string is a path. They read the rows as training did, unless
    given `input_columns`, `label_column`, `encoding`, `header`, `decimal` or `thousands`.

    The run's gin bindings hold only while one of its methods works. Gin has one set of
    bindings for all threads, so such methods take turns, and meanwhile other threads see the run's.

    Attributes:
        folder: The run folder.
        checkpoint: The path of the checkpoint that the model has.
    """

    def __init__(
        self,
        folder: FilePath,
        *,
        model: Model | None = None,
        checkpoint: Checkpoint | None = None,
        allow_imports: bool = False,
        quantize: Quantization | None = None,
    ) -> None:
        self._run: SavedRun | PretrainedRun
        if not is_pretrained(folder):
            self._run = SavedRun(folder, model, checkpoint, allow_imports)
        elif model is None and checkpoint is None:
            self._run = PretrainedRun(folder)
        else:
            raise ValueError(
                f"{folder} is a pretrained model, and no run. Leave out the checkpoint and model."
            )
        self.folder, self.checkpoint = self._run.folder, self._run.checkpoint
        self._quantize = quantize
        self._model: Layer | None = None

    @property
    def model(self) -> Layer:
        """The trained model in eval mode, with its weights' `MovingAverage` if there is one."""
        with self._run.bindings.in_use():
            if self._model is None:
                self._model = self._run.model(self._quantize)
            return self._model

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the run was trained with; None for bytes, and for other data."""
        content = self._run.files.value(run_files.TOKENIZER)
        return None if content is None else tokenizer_from(content)

    @property
    def writes_answers(self) -> bool:
        """Whether `generate` answers its prompt, as `seq2seq` does, instead of continuing it."""
        return TargetSequenceField.file_name in self._run.files.texts

    def evaluate(
        self, source: Source | None = None, **reading: Unpack[ReadingOptions]
    ) -> dict[str, float]:
        """Returns the run's metrics and its task's scores, on labelled rows or its held-out ones.

        If the run's own data has changed, there is a warning.
        """
        with self._labelled(source, reading) as inputs:
            with fastmath.use_precision(from_gin.configured("precision")):
                results = self._metrics(inputs) if self._run.has_gin_inputs else {}
                scores = self._predictor(inputs).scores() if _has_predictions(inputs) else {}
            if not (results or scores):
                raise ValueError("The model's outputs are no predictions, so they have no scores.")
        return results | {f"eval/{k}": x for k, x in scores.items() if f"eval/{k}" not in results}

    def predict(
        self, source: Source, *, among: Source | None = None, **reading: Unpack[ReadingOptions]
    ) -> list[Prediction]:
        """Returns a dict for each row, in the labels and units of the training data.

        | Task | Keys |
        | --- | --- |
        | Classes, or texts to write | `prediction`, `probability` |
        | Sets of labels | The same, each a list |
        | Numbers | `prediction`; for several, `prediction_0` and so on |
        | Matching, given two texts | Their `similarity` |
        | Matching, given one | The nearest text as `prediction`, its `similarity` and its `row` |

        The nearest text is sought `among` other rows, by default those of `source`. Its other cells
        come too, as in `nearest_label`.
        """
        with self._predicting(source, among, reading) as (_, predictions):
            return list(predictions)

    def write_predictions(
        self,
        source: Source,
        file: TextIO,
        *,
        among: Source | None = None,
        **reading: Unpack[ReadingOptions],
    ) -> int:
        """Writes each row with what `predict` gives for it, as CSV; returns the number of rows.

        It needs no more memory for a longer file. `label_column` names a column that is no input.
        A cell that a spreadsheet would run as a formula gets an apostrophe before it.
        """
        with self._predicting(source, among, reading) as (examples, predictions):
            tables.write_rows(examples.cells, predictions, file)
            return len(examples.cells)

    def embed(self, source: Source, **reading: Unpack[ReadingOptions]) -> np.ndarray:
        """Returns a vector for each row: float32 `[n_rows, depth]`, mapped from a temporary file.

        It is what the model's last layer with weights gets. For `seq2seq` it is the mean of the
        encoder's outputs. For matching it is the tower's output, and two columns give `[n_rows, 2,
        depth]`. A pretrained encoder gives what its head 'embedding' does.
        """
        with self._run.reading("prediction", source, reading) as inputs:
            if self._run.head in (None, "seq2seq") or isinstance(
                _examples_of(inputs).batcher, PairBatcher
            ):
                return joined(self._predictor(inputs).vectors())
            return joined(Predictor(self._embedder, _examples_of(inputs)).outputs())

    def encode(self, source: Source, **reading: Unpack[ReadingOptions]) -> Tree:
        """Returns the rows as one batch of inputs, for `model` or for the exported model."""
        with self._run.reading("prediction", source, reading) as inputs:
            examples = _examples_of(inputs)
            return as_stack(examples.batcher.encode_inputs(examples.others))

    def plot_predictions(
        self, path: FilePath, source: Source | None = None, **reading: Unpack[ReadingOptions]
    ) -> None:
        """Draws a confusion matrix, or predictions against targets, for the rows of `evaluate`."""
        with self._labelled(source, reading) as inputs:
            pictures.plot_predictions(self._predictor(inputs), as_path(path))

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 300,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> str:
        """Returns the text that a language model adds to `prompt`; see `decoding.generate`.

        A run of `seq2seq` returns its prediction for `prompt`, and the options make no difference.
        """
        pieces = self.generate_stream(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        return "".join(pieces)

    def generate_stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 300,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yields the text of `generate` in pieces, as they come."""
        if self.writes_answers:
            if (max_tokens, temperature, top_k, top_p, seed) != (300, 0.8, None, None, None):
                warnings.warn(
                    "An encoder-decoder writes the likeliest text that a beam search finds, so the "
                    "number of tokens and the options for sampling make no difference.",
                    stacklevel=2,
                )
            return iter([self.predict([prompt])[0]["prediction"]])
        if self._run.head not in (None, "language_model"):
            raise ValueError("The model writes no text. Use `stackwise predict` or `embed`.")
        arguments = self.model, prompt, max_tokens, temperature, seed
        with self._run.bindings.in_use():
            pieces = sample_text(*arguments, tokenizer=self.tokenizer, top_k=top_k, top_p=top_p)

        def next_piece() -> str | None:
            with self._run.bindings.in_use():
                return next(pieces, None)

        return iter(next_piece, None)

    def summary(self) -> Summary:
        """Returns the table of the model's layers."""
        with self._run.bindings.in_use():
            return self.model.summary()

    def diagram(self) -> str:
        """Returns the model's data flow, as SVG."""
        with self._run.bindings.in_use():
            return diagram(self.model)

    def export(self, path: FilePath) -> list[Path]:
        """Writes the model as StableHLO, for texts of any length; see `interop.export`.

        Outside the run's folder it adds what the run has learned from its data, as in
        `<name>.tokenizer.json`, and returns the paths of those files.
        """
        with self._run.bindings.in_use():
            return export_run(self.model, self._run.files_to_export(), as_path(path))

    @functools.cached_property
    def _embedder(self) -> Layer:
        assert isinstance(self._run, PretrainedRun)
        return self._run.model(self._quantize, "embedding")

    def _labelled(
        self, source: Source | None, reading: ReadingOptions
    ) -> contextlib.AbstractContextManager[Inputs]:
        return self._run.reading("training" if source is None else "evaluation", source, reading)

    def _metrics(self, inputs: Inputs) -> dict[str, float]:
        """Measures the loss and the metrics that the config names."""
        batches = inputs.eval_stream(1)
        n_batches = None if isinstance(batches, Sequence) else from_gin.configured("eval_steps")
        model, sample = self.model, EvalTask(batches, []).sample_batch
        metrics = building.metric_layers(from_gin.configured("metrics"), model, sample)
        task = EvalTask(batches, list(metrics.values()), list(metrics), n_batches, sample)
        loss = building.build_measure("loss_fn", from_gin.configured("loss_fn"))
        key, layout = fastmath.random.get_prng(0), Layout(model)
        return Evaluator(model, task, loss, "eval/", key, layout, lambda _: None).evaluate()

    def _predictor(self, inputs: Inputs) -> Predictor:
        examples = _examples_of(inputs)
        if isinstance(examples.batcher, PairBatcher):
            return Matcher(self.model, examples)
        if isinstance(examples.batcher, SequenceBatcher):
            return SequencePredictor(self.model, examples)
        match self._run.head:
            case "masked_lm":
                return MaskFiller(self.model, examples)
            case "token_classifier":
                return Tagger(self.model, examples)
            case "embedding":
                raise ValueError("The model has no head to predict with. Use `stackwise embed`.")
            case _:
                return Predictor(self.model, examples)

    @contextlib.contextmanager
    def _predicting(
        self, source: Source, among: Source | None, reading: ReadingOptions
    ) -> Iterator[tuple[Examples, Iterator[Prediction]]]:
        with self._run.reading("prediction", source, reading) as inputs:
            predictor = self._predictor(inputs)
            if among is None:
                yield predictor.examples, predictor.predictions()
                return
            if not isinstance(predictor, Matcher):
                raise ValueError("`among` is for a run that matches texts. Leave it out.")
            with self._run.reading("prediction", among, reading) as others:
                candidates = Matcher(self.model, _examples_of(others))
                yield predictor.examples, predictor.predictions(candidates)


def _has_predictions(inputs: Inputs) -> bool:
    examples = inputs.examples if isinstance(inputs, FileInputs) else None
    return examples is not None and not isinstance(examples.batcher, ChatBatcher)


def _examples_of(inputs: Inputs) -> Examples:
    if not isinstance(inputs, FileInputs) or inputs.examples is None:
        raise ValueError(
            "This needs a run whose inputs are rows, such as `text_classification_inputs` or "
            "`table_inputs`. For a language model, use `stackwise generate`."
        )
    return inputs.examples
