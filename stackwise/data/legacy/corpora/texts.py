"""Preprocessors that turn the texts of a `tf.data.Dataset` into ids."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from stackwise.data.legacy.corpora.sequences import without_long_examples
from stackwise.data.legacy.datasets import Preprocessor
from stackwise.data.legacy.preprocessing import (
    Dataset,
    Features,
    Tensor,
    check_features,
    check_pairs,
    preprocessor,
)
from stackwise.data.stages.tokenizing import load_sentencepiece
from stackwise.data.text_encoder.base import FileName
from stackwise.extras import import_extra


@preprocessor
def c4_preprocess(
    dataset: Dataset,
    training: bool,
    max_target_length: int = -1,
    tokenization: str | None = None,
    spm_path: FileName | None = None,
) -> Dataset:
    """In `(features, targets)`, encodes the feature `text` for a language model.

    Its int64 ids, with no EOS, become the features `inputs` and `targets`, and the targets.

    Args:
        dataset: The examples.
        training: Has no effect.
        max_target_length: If positive, examples with more ids are dropped.
        tokenization: `'spc'` for SentencePiece. Otherwise the ids are Unicode code points.
        spm_path: For `'spc'`, the local file of the model.
    """
    tf = import_extra("tensorflow", "tfds")
    code_points = functools.partial(tf.strings.unicode_decode, input_encoding="UTF-8")
    encode = _piece_encoder(spm_path) if tokenization == "spc" else code_points

    def encoded(features: Features, targets: Tensor) -> tuple[Features, Tensor]:
        ids = tf.cast(encode(features["text"]), tf.int64)
        return {**features, "inputs": ids, "targets": ids}, ids

    check_pairs(dataset, ["text"])
    return without_long_examples(dataset.map(encoded), max_target_length)


@preprocessor
def generic_text_dataset_preprocess_fn(
    dataset: Dataset,
    training: bool = True,
    text_preprocess_fns: Sequence[Preprocessor] | None = None,
    token_preprocess_fns: Sequence[Preprocessor] | None = None,
    spm_path: FileName | None = None,
    copy_pretokenized: bool = False,
    debug_print_examples: bool = False,
    debug_print_examples_rate: float = 0.01,
) -> Dataset:
    """In dicts of features, encodes the texts `inputs` and `targets` as int32 ids, with no EOS.

    One of the two may be missing, or be numbers such as a label, which stay as they are.

    Args:
        dataset: The examples.
        training: This is passed on to the functions.
        text_preprocess_fns: Functions `(dataset, training) -> dataset` to apply first, in order.
        token_preprocess_fns: Those to apply after encoding.
        spm_path: The local file of a SentencePiece model.
        copy_pretokenized: Whether to keep the texts, as `inputs_pretokenized` and so on.
        debug_print_examples: Whether to print some examples to stderr, before and after encoding.
        debug_print_examples_rate: The share of them that is printed.
    """
    for preprocess in text_preprocess_fns or ():
        dataset = preprocess(dataset, training)
    if debug_print_examples:
        dataset = _printing(dataset, debug_print_examples_rate)
    dataset = _encoded(dataset, spm_path, copy_pretokenized)
    for preprocess in token_preprocess_fns or ():
        dataset = preprocess(dataset, training)
    return _printing(dataset, debug_print_examples_rate) if debug_print_examples else dataset


def _encoded(dataset: Dataset, spm_path: FileName | None, keep_texts: bool) -> Dataset:
    specs = dataset.element_spec
    check_features(specs, [])
    names = [name for name in ("inputs", "targets") if name in specs]
    if not names:
        raise ValueError(
            f"There is no feature 'inputs' or 'targets' to encode, only {sorted(specs)}. Rename "
            "some in text_preprocess_fns, with `get_t5_preprocessor_by_name('rekey', "
            "{'key_map': {'targets': 'text'}})` for instance."
        )
    texts = [name for name in names if specs[name].dtype.name == "string"]
    if lists := [name for name in texts if specs[name].shape.rank]:
        raise ValueError(f"The feature {lists[0]!r} has several texts. Join them, or choose one.")
    if not texts:
        return dataset
    encode = _piece_encoder(spm_path)

    def encoded(features: Features) -> Features:
        copies = {f"{name}_pretokenized": features[name] for name in texts if keep_texts}
        return {**features, **copies, **{name: encode(features[name]) for name in texts}}

    return dataset.map(encoded)


def _piece_encoder(spm_path: FileName | None) -> Callable[[Tensor], Tensor]:
    """Returns a function from a scalar string tensor to its int32 ids `[length]`."""
    tf = import_extra("tensorflow", "tfds")
    vocabulary = load_sentencepiece(spm_path)

    def ids(text: str) -> np.ndarray:
        return np.array(vocabulary.encode(text), np.int32)

    def encode(text: Tensor) -> Tensor:
        return tf.ensure_shape(tf.numpy_function(ids, [text], tf.int32, stateful=False), [None])

    return encode


def _printing(dataset: Dataset, rate: float) -> Dataset:
    """Returns the same examples, and prints each with the probability `rate`."""
    tf = import_extra("tensorflow", "tfds")

    def show(features: Features) -> Features:
        tf.cond(tf.random.uniform([]) < rate, lambda: tf.print(features, summarize=-1), tf.no_op)
        return features

    return dataset.map(show)
