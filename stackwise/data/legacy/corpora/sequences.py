"""Preprocessors of `(features, targets)` that are ids already, for language and translation.

A limit on lengths is inclusive, and one of 0 or less means that there is none.
"""

from stackwise.data.legacy.preprocessing import (
    Dataset,
    Features,
    Tensor,
    check_pairs,
    joined_with_mask,
    preprocessor,
)
from stackwise.extras import import_extra


@preprocessor
def lm1b_preprocess(
    dataset: Dataset, training: bool, max_target_length: int = -1, max_eval_target_length: int = -1
) -> Dataset:
    """Drops examples whose targets are longer than the limit for training, or for evaluation."""
    return without_long_examples(dataset, max_target_length if training else max_eval_target_length)


@preprocessor
def wmt_preprocess(
    dataset: Dataset, training: bool, max_length: int = -1, max_eval_length: int = -1
) -> Dataset:
    """Like `lm1b_preprocess`, but the limit holds for the feature `inputs` too."""
    limit = max_length if training else max_eval_length
    return without_long_examples(dataset, limit, "inputs")


@preprocessor
def wmt_concat_preprocess(
    dataset: Dataset, training: bool, max_length: int = -1, max_eval_length: int = -1
) -> Dataset:
    """Filters as `wmt_preprocess` does, and makes each pair one sequence for a language model.

    Both the feature `inputs` and the targets become `inputs 0 targets`. A new feature `mask` is 1
    on the old targets.
    """

    def join(features: Features, targets: Tensor) -> tuple[Features, Tensor]:
        ids, mask = joined_with_mask(features["inputs"], targets)
        return {**features, "inputs": ids, "mask": mask}, ids

    check_pairs(dataset, ["inputs"])
    limit = max_length if training else max_eval_length
    return without_long_examples(dataset, limit, "inputs").map(join)


def without_long_examples(dataset: Dataset, limit: int, *names: str) -> Dataset:
    """Keeps examples in which the targets and the named features have at most `limit` ids."""
    if limit <= 0:
        return dataset
    tf = import_extra("tensorflow", "tfds")

    def sequences(features: Features, targets: Tensor) -> list[Tensor]:
        return [targets, *[features[name] for name in names]]

    def fits(features: Features, targets: Tensor) -> Tensor:
        return tf.reduce_max([tf.shape(ids)[0] for ids in sequences(features, targets)]) <= limit

    check_pairs(dataset, names)
    for spec in sequences(*dataset.element_spec):
        if spec.shape.rank == 0:
            raise ValueError(
                f"A limit on lengths needs sequences of ids; got a single {spec.dtype.name}. To "
                "tokenize texts, set data_streams.bare_preprocess_fn to "
                "@data.generic_text_dataset_preprocess_fn."
            )
    return dataset.filter(fits)
