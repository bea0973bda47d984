"""Sizes that only a run's data can tell, for its gin file: `BagOfTokens.n_classes = @n_outputs()`.

`train` makes the inputs first, so these serve for the model, the schedule and the number of steps.
"""

import math

from stackwise.config import configurable
from stackwise.data import run_files
from stackwise.data.bpe import tokenizer_from
from stackwise.data.fields import SetField, StandardizedField, TargetSequenceField


@configurable("trax.data")
def n_outputs() -> int:
    """Returns how many labels there are to choose from, or how many numbers to predict."""
    files = run_files.current_files()
    if (scale := files.value(StandardizedField.file_name)) is not None:
        return len(scale["mean"])
    names = files.value(SetField.file_name)
    return run_files.n_labels() if names is None else len(names)


@configurable("trax.data")
def n_images() -> int:
    """Returns how many of the input columns of `table_inputs` hold images."""
    layout = run_files.current_files().value(run_files.KINDS) or {"kinds": {}}
    return sum(kind.startswith("image") for kind in layout["kinds"].values())


@configurable("trax.data")
def n_tokens(*, of_targets: bool = False) -> int:
    """Returns the size of the inputs' vocabulary, or of the one for the texts to write."""
    files = run_files.current_files()
    name = TargetSequenceField.file_name if of_targets else run_files.TOKENIZER
    if name not in files.texts:
        raise ValueError(
            f"n_tokens needs inputs with a {name} that are made before the model. Write "
            "`train.inputs = @name` and `train.model = @name`, without parentheses."
        )
    size: int = tokenizer_from(files.value(name)).get_vocab_size()
    return size


@configurable("trax.data")
def n_steps(
    epochs: float, *, at_least: int = 1, at_most: int | None = None, share: float = 1.0
) -> int:
    """Returns the steps that so many passes over the training rows take.

    Args:
        epochs: The number of passes.
        at_least: Gives a small data set more passes, since learning takes a number of steps.
        at_most: Gives a large one fewer.
        share: The part of those steps to return, such as 0.05 for a warm-up. It is never all.
    """
    epoch = run_files.current_files().epoch
    if epoch is None:
        raise ValueError(
            "Epochs can be counted only for inputs that read rows, such as `table_inputs`, and "
            "only once those are made: write `train.steps = @n_steps`, without parentheses. For "
            "other inputs, give a number of steps."
        )
    if not (isinstance(epochs, (int, float)) and 0 < epochs < math.inf):
        raise ValueError(f"epochs must be a positive number; got {epochs!r}.")
    if not 0 <= share <= 1:
        raise ValueError(f"share must lie between 0 and 1; got {share!r}.")
    n_examples, batch_size = epoch()
    steps = max(math.ceil(round(epochs * n_examples / batch_size, 6)), at_least)
    steps = min(steps, at_most or steps)
    return steps if share == 1 else min(math.ceil(share * steps), steps - 1)
