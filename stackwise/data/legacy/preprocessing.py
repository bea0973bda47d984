"""Functions `(dataset, training) -> dataset` on a `tf.data.Dataset`, for `data_streams`.

Its `bare_preprocess_fn` sees dicts of features, and its `preprocess_fn` sees `(features, targets)`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from stackwise.config import configurable
from stackwise.extras import import_extra

# TensorFlow is an extra, so its types cannot be named here.
Dataset: TypeAlias = Any
Tensor: TypeAlias = Any
Features: TypeAlias = dict[str, Tensor]

preprocessor = configurable("trax.data", denylist=["dataset", "training"])


def no_preprocess(dataset: Dataset, training: bool) -> Dataset:
    """Returns the data set as it is."""
    return dataset


@preprocessor
def concat_preprocess(dataset: Dataset, training: bool, pad_symbol: int = 0) -> Dataset:
    """In `(features, targets)`, makes both `inputs` and the targets `pad inputs pad targets`."""
    tf = import_extra("tensorflow", "tfds")

    def concatenate(features: Features, targets: Tensor) -> tuple[Features, Tensor]:
        pad = tf.constant([pad_symbol], targets.dtype)
        ids = tf.concat([pad, features["inputs"], pad, targets], axis=0)
        return {**features, "inputs": ids}, ids

    return dataset.map(concatenate)


@preprocessor
def squeeze_targets_preprocess(dataset: Dataset, training: bool) -> Dataset:
    """In `(features, targets)`, removes the targets' last axis if its size is always 1."""

    def squeeze(features: Features, targets: Tensor) -> tuple[Features, Tensor]:
        return features, targets[..., 0] if targets.shape[-1:] == [1] else targets

    return dataset.map(squeeze)


@preprocessor
def lm_token_preprocessing(dataset: Dataset, training: bool) -> Dataset:
    """Makes both features `inputs 0 targets`, and adds a `mask` that is 1 on the targets."""

    def concatenate(features: Features) -> Features:
        ids, mask = joined_with_mask(features["inputs"], features["targets"])
        return {**features, "inputs": ids, "targets": ids, "mask": mask}

    return dataset.map(concatenate)


@preprocessor
def filter_dataset_on_len(
    dataset: Dataset,
    training: bool,
    len_map: Mapping[str, tuple[int, int]] | None = None,
    filter_on_eval: bool = False,
) -> Dataset:
    """Keeps examples in which each feature's length is within `len_map[name] = (min, max)`.

    Both ends are included. Evaluation keeps all examples, unless `filter_on_eval`.
    """
    if not len_map or not (training or filter_on_eval):
        return dataset
    tf = import_extra("tensorflow", "tfds")

    def fits(features: Features) -> Tensor:
        lengths = tf.stack([tf.shape(features[name])[0] for name in len_map])
        shortest, longest = zip(*len_map.values(), strict=True)
        return tf.reduce_all((lengths >= shortest) & (lengths <= longest))

    return dataset.filter(fits)


@preprocessor
def truncate_dataset_on_len(
    dataset: Dataset,
    training: bool,
    len_map: Mapping[str, int] | None = None,
    truncate_on_eval: bool = False,
) -> Dataset:
    """Cuts each feature to `len_map[name]`; in evaluation, only with `truncate_on_eval`."""
    if not (training or truncate_on_eval):
        return dataset
    return _edit_features(dataset, len_map, lambda feature, length: feature[:length])


@preprocessor
def pad_dataset_to_length(
    dataset: Dataset, training: bool, len_map: Mapping[str, int] | None = None
) -> Dataset:
    """Pads each feature's first axis with zeros to `len_map[name]`. Longer ones stay so."""
    tf = import_extra("tensorflow", "tfds")

    def pad(feature: Tensor, length: int) -> Tensor:
        n_missing = tf.maximum(length - tf.shape(feature)[0], 0)
        return tf.pad(feature, [[0, n_missing]] + [[0, 0]] * (feature.shape.rank - 1))

    return _edit_features(dataset, len_map, pad)


@preprocessor
def add_eos_to_output_features(
    dataset: Dataset, training: bool, output_features: str | Sequence[str] = "targets", eos: int = 1
) -> Dataset:
    """Appends `eos` to one feature, or to each in a list."""
    tf = import_extra("tensorflow", "tfds")

    def append(feature: Tensor, id_: int) -> Tensor:
        return tf.pad(feature, [[0, 1]], constant_values=id_)

    names = [output_features] if isinstance(output_features, str) else output_features
    return _edit_features(dataset, dict.fromkeys(names, eos), append)


def joined_with_mask(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the ids `inputs 0 targets`, and a mask of their dtype that is 1 on the targets."""
    tf = import_extra("tensorflow", "tfds")
    prompt = tf.pad(inputs, [[0, 1]])
    mask = tf.concat([tf.zeros_like(prompt), tf.ones_like(targets)], axis=0)
    return tf.concat([prompt, targets], axis=0), mask


def check_features(features: object, names: Sequence[str]) -> None:
    """Raises an error unless `features` is a dict that has all the `names`."""
    if not isinstance(features, Mapping):
        raise TypeError(f"Preprocessing must leave the features in a dict; got {features}.")
    if missing := [name for name in names if name not in features]:
        raise ValueError(f"There is no feature {missing[0]!r}. Choose among {sorted(features)}.")


def check_pairs(dataset: Dataset, names: Sequence[str]) -> None:
    """Raises an error unless the examples are `(features, targets)` with all the `names`."""
    if not isinstance(dataset.element_spec, tuple):
        raise TypeError(
            "This takes examples `(features, targets)`. Give it to data_streams as preprocess_fn, "
            "not as bare_preprocess_fn."
        )
    if names:
        check_features(dataset.element_spec[0], names)


def _edit_features(
    dataset: Dataset, values: Mapping[str, int] | None, edit: Callable[[Tensor, int], Tensor]
) -> Dataset:
    """Replaces the feature of each name in `values` with `edit(feature, values[name])`."""
    if not values:
        return dataset

    def edited(features: Features) -> Features:
        return {**features, **{name: edit(features[name], values[name]) for name in values}}

    return dataset.map(edited)
