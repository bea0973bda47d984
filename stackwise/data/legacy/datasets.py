"""Streams from TensorFlow Datasets, which is imported on first use."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from stackwise import fastmath
from stackwise.config import configurable
from stackwise.data.legacy.preprocessing import Dataset, check_features, no_preprocess
from stackwise.data.legacy.tensor2tensor import refuse_tensor2tensor
from stackwise.data.stages.pipelines import Stage
from stackwise.data.streams.positions import Example
from stackwise.extras import import_extra

Builder: TypeAlias = Any  # A `tfds.core.DatasetBuilder`.
Folder: TypeAlias = str | os.PathLike[str] | None
Preprocessor: TypeAlias = Callable[[Dataset, bool], Dataset]

_MAX_SKIPPED_EXAMPLES = 100_000


@configurable("trax.data")
def TFDS(
    dataset_name: str,
    data_dir: Folder = None,
    tfds_preprocess_fn: Callable[[Dataset], Dataset] | None = None,
    keys: Sequence[str] | None = None,
    train: bool = True,
    use_alt_eval: bool = False,
    shuffle_train: bool = True,
    host_id: int | None = None,
    n_hosts: int | None = None,
    eval_holdout_size: float = 0,
) -> Stage:
    """Returns a source that repeats a data set for ever, as tuples of NumPy values.

    It hides the GPUs from TensorFlow for the rest of the process, unless that is the backend.

    Args:
        dataset_name: A name for `tfds.builder`, such as `'imdb_reviews'` or `'glue/mnli'`.
        data_dir: Where it is kept, by default `~/tensorflow_datasets`. If it is not there,
            TensorFlow Datasets downloads it.
        tfds_preprocess_fn: Changes the `tf.data.Dataset` of dicts of features.
        keys: The features in a tuple; by default the data set's `supervised_keys`.
        train: Whether to read the split `train`. Otherwise it is `validation`, or else `test`.
        use_alt_eval: Whether MNLI evaluates on `validation_mismatched`.
        shuffle_train: Whether to read the training files in random order. Examples within a file
            keep theirs, so add `Shuffle`.
        host_id: Which of `n_hosts` consecutive parts of the training examples to read.
        n_hosts: By default 1.
        eval_holdout_size: The share of `train`, at its end, that serves for evaluation instead.
    """
    builder = _prepared_builder(dataset_name, data_dir)
    if train:
        split = _train_split(builder, eval_holdout_size, host_id or 0, n_hosts or 1)
    else:
        split = _eval_split(builder, eval_holdout_size, use_alt_eval)
    dataset = _read_split(builder, split, shuffle_files=train and shuffle_train)
    if tfds_preprocess_fn is not None:
        dataset = tfds_preprocess_fn(dataset)
    names = keys or builder.info.supervised_keys
    if not names or isinstance(names, str):
        raise ValueError(f"Give keys, a list of some of the features {list(dataset.element_spec)}.")
    check_features(dataset.element_spec, names)
    dataset = dataset.map(lambda features: tuple(features[name] for name in names)).repeat()
    return lambda stream=None: iter(_tfds().as_numpy(dataset))


@configurable("trax.data")
def data_streams(
    dataset_name: str,
    data_dir: Folder = None,
    preprocess_fn: Preprocessor = no_preprocess,
    bare_preprocess_fn: Preprocessor | None = None,
    shuffle_buffer_size: int = 1024,
    eval_holdout_size: float = 0,
    input_name: str | None = None,
    target_name: str | None = None,
) -> tuple[Stage, Stage]:
    """Returns, for `batcher`, sources of endless, shuffled training and evaluation examples.

    The examples are those of `dataset_to_stream`. Training starts at a random one. NumPy's global
    generator seeds the order.

    Args:
        dataset_name: As for `TFDS`.
        data_dir: As for `TFDS`.
        preprocess_fn: Changes the `tf.data.Dataset` of `(features, targets)`.
        bare_preprocess_fn: Before that, changes the one of dicts of features.
        shuffle_buffer_size: The size of the window in which examples are shuffled.
        eval_holdout_size: As for `TFDS`.
        input_name: By default the first of the `supervised_keys`, or else `inputs`.
        target_name: By default the second, or else `targets`.
    """
    builder = _prepared_builder(dataset_name, data_dir)
    default_input, default_target = (builder.info.supervised_keys or ("inputs", "targets"))[:2]
    target = target_name or default_target

    def source(split: str, training: bool) -> Stage:
        dataset = _read_split(builder, split, shuffle_files=training)
        dataset = (bare_preprocess_fn or no_preprocess)(dataset, training)
        check_features(dataset.element_spec, [target])
        dataset = dataset.map(lambda features: (features, features[target])).repeat()
        if training:  # So that runs shorter than an epoch do not all see only its start.
            n_examples = builder.info.splits[split].num_examples
            dataset = dataset.skip(np.random.randint(min(n_examples, _MAX_SKIPPED_EXAMPLES)))
        dataset = preprocess_fn(dataset, training).shuffle(shuffle_buffer_size, seed=random_seed())
        return lambda: dataset_to_stream(dataset.prefetch(8), input_name or default_input)

    return (
        source(_train_split(builder, eval_holdout_size), training=True),
        source(_eval_split(builder, eval_holdout_size), training=False),
    )


def dataset_to_stream(dataset: Dataset, input_name: str) -> Iterator[Example]:
    """Turns a `tf.data.Dataset` of `(features, targets)` into NumPy `(inputs, targets)`.

    If there is a feature `mask`, it is a third item. Scalars of uint8 become int32.
    """
    check_features(dataset.element_spec[0], [input_name])
    for features, targets in _tfds().as_numpy(dataset):
        pair = (features[input_name], targets)
        example = tuple(np.int32(x) if isinstance(x, np.uint8) else x for x in pair)
        yield (*example, features["mask"]) if "mask" in features else example


def download_and_prepare(dataset_name: str, data_dir: Folder) -> str:
    """Has TensorFlow Datasets fetch a data set that `data_dir` lacks, and returns that folder."""
    return str(_prepared_builder(dataset_name, data_dir).data_dir_root)


def _tfds() -> Any:
    """Returns the module `tensorflow_datasets`."""
    # TensorFlow Datasets imports TensorFlow late, and its error would not name the extra.
    tf = import_extra("tensorflow", "tfds")
    if not fastmath.is_backend("tensorflow-numpy"):
        _hide_gpus(tf)
    return import_extra("tensorflow_datasets", "tfds")


def _hide_gpus(tf: Any) -> None:
    """Leaves the GPUs to JAX. TensorFlow would reserve their memory, only to read data."""
    try:
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError:  # It raises that once it has started with a GPU.
        warnings.warn(
            "TensorFlow has started on a GPU already, so JAX may lack memory there. Call "
            "`tf.config.set_visible_devices([], 'GPU')` before anything else uses TensorFlow.",
            stacklevel=1,
        )


def _prepared_builder(name: str, data_dir: Folder) -> Builder:
    refuse_tensor2tensor(name)
    if data_dir and str(data_dir).startswith("~"):  # It may be a URL, which a `Path` would spoil.
        data_dir = Path(data_dir).expanduser()
    builder = _tfds().builder(name, data_dir=data_dir or None)
    if not builder.is_prepared():
        builder.download_and_prepare()
    return builder


def _read_split(builder: Builder, split: str, shuffle_files: bool) -> Dataset:
    seed = random_seed() if shuffle_files else None
    # The ordering guard would refuse to shuffle the files of a data set that was written in order.
    config = _tfds().ReadConfig(shuffle_seed=seed, enable_ordering_guard=False)
    return builder.as_dataset(split=split, shuffle_files=shuffle_files, read_config=config)


def random_seed() -> int:
    """Draws a seed for TensorFlow from NumPy's global generator."""
    return np.random.randint(2**31 - 1)


def _train_split(builder: Builder, holdout: float, host_id: int = 0, n_hosts: int = 1) -> str:
    n_examples = _n_training_examples(builder, holdout)
    if not 0 <= host_id < n_hosts <= n_examples:
        raise ValueError(
            f"Need 0 <= host_id < n_hosts <= {n_examples}, the number of training examples; got "
            f"{host_id} and {n_hosts}."
        )
    return f"train[{n_examples * host_id // n_hosts}:{n_examples * (host_id + 1) // n_hosts}]"


def _eval_split(builder: Builder, holdout: float, use_alternative: bool = False) -> str:
    if holdout:
        return f"train[{_n_training_examples(builder, holdout)}:]"
    mnli_split = "validation_mismatched" if use_alternative else "validation_matched"
    for name in ("validation", mnli_split, "test"):
        if name in builder.info.splits:
            return name
    raise ValueError(
        f"{builder.name} has no split for evaluation, only {list(builder.info.splits)}. Hold out "
        "some training examples, with eval_holdout_size=0.1 for instance."
    )


def _n_training_examples(builder: Builder, holdout: float) -> int:
    if "train" not in builder.info.splits:
        raise ValueError(f"{builder.name} has no split 'train', only {list(builder.info.splits)}.")
    n_examples: int = builder.info.splits["train"].num_examples
    n_held_out = int(n_examples * holdout)
    if holdout and not 0 < n_held_out < n_examples:
        raise ValueError(
            f"eval_holdout_size is a share of the {n_examples} training examples, and must take "
            f"some of them but not all; got {holdout}."
        )
    return n_examples - n_held_out
