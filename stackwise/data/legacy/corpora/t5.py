"""Two steps on dicts of texts that Trax takes from the `t5` package: `rekey` and `squad`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from stackwise.config import configurable
from stackwise.data.legacy.datasets import Preprocessor
from stackwise.data.legacy.preprocessing import Dataset, Features, Tensor, check_features
from stackwise.extras import import_extra


def rekey(dataset: Dataset, key_map: Mapping[str, str | None] | None = None) -> Dataset:
    """Keeps only the features in `key_map`, which is `{new name: old name}`.

    An old name of None gives an empty text. Without a map, nothing changes.
    """
    if not key_map:
        return dataset

    def renamed(features: Features) -> Features:
        return {new: features[old] if old else "" for new, old in key_map.items()}

    check_features(dataset.element_spec, [old for old in key_map.values() if old])
    return dataset.map(renamed)


def squad(dataset: Dataset, include_context: bool = True) -> Dataset:
    """Makes SQuAD's examples pairs of texts, with spaces around all punctuation.

    `inputs` is `question: ... context: ...`, or without context `squad trivia question: ...`.
    `targets` is the first answer, or is empty if there is none.
    """
    tf = import_extra("tensorflow", "tfds")

    def with_single_spaces(text: Tensor) -> Tensor:
        return tf.strings.regex_replace(text, r"\s+", " ")

    def spaced(text: Tensor) -> Tensor:
        return with_single_spaces(tf.strings.regex_replace(text, "[[:punct:]]", r" \0 "))

    def as_pair(features: Features) -> Features:
        question, context = spaced(features["question"]), spaced(features["context"])
        answers = spaced(features["answers"]["text"])
        parts = ["question:", question, "context:", context]
        prompt = parts if include_context else ["squad trivia question:", question]
        return {
            "inputs": with_single_spaces(tf.strings.join(prompt, " ")),
            "targets": tf.strings.reduce_join(answers[:1]),
            "id": features["id"],
            "question": question,
            "context": context,
            "answers": answers,
        }

    check_features(dataset.element_spec, ["id", "question", "context", "answers"])
    return dataset.map(as_pair)


_STEPS: dict[str, Callable[..., Dataset]] = {"rekey": rekey, "squad": squad}


@configurable("trax.data")
def get_t5_preprocessor_by_name(
    name: str | None = None, fn_kwargs: Mapping[str, Any] | None = None
) -> Preprocessor:
    """Returns a step for the `text_preprocess_fns` of `generic_text_dataset_preprocess_fn`.

    Args:
        name: `'rekey'`, which renames features, or `'squad'`, which poses SQuAD's questions.
        fn_kwargs: For `rekey`, `{'key_map': {new name: old name}}`; other features are dropped.
            For `squad`, `{'include_context': False}` leaves out the passage.
    """
    if name is None or name not in _STEPS:
        raise ValueError(
            f"Stackwise has no T5 preprocessor {name!r}, only {list(_STEPS)}. In its place, give "
            "a function of your own, from `(dataset, training)` to a `tf.data.Dataset`."
        )
    step, options = _STEPS[name], fn_kwargs or {}
    _, *known = inspect.signature(step).parameters
    if unknown := [key for key in options if key not in known]:
        raise TypeError(f"The fn_kwargs of {name!r} may have only {known}; got {unknown}.")
    return lambda dataset, training: step(dataset, **options)
