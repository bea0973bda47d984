"""Trax's helpers for particular data sets, which `data` imports when one is first used."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.data.legacy.corpora.bert import (
    BertDoubleSentenceInputs,
    BertSingleSentenceInputs,
    CorpusToRandomChunks,
    CreateBertInputs,
    mask_random_tokens,
)
from stackwise.data.legacy.corpora.images import (
    cifar10_augmentation_flatten_preprocess,
    cifar10_augmentation_preprocess,
    cifar10_no_augmentation_preprocess,
    downsampled_imagenet_flatten_bare_preprocess,
    imagenet_preprocess,
)
from stackwise.data.legacy.corpora.sequences import (
    lm1b_preprocess,
    wmt_concat_preprocess,
    wmt_preprocess,
)
from stackwise.data.legacy.corpora.t5 import get_t5_preprocessor_by_name
from stackwise.data.legacy.corpora.texts import c4_preprocess, generic_text_dataset_preprocess_fn

__all__ = [
    "BertDoubleSentenceInputs",
    "BertSingleSentenceInputs",
    "CorpusToRandomChunks",
    "CreateBertInputs",
    "c4_preprocess",
    "cifar10_augmentation_flatten_preprocess",
    "cifar10_augmentation_preprocess",
    "cifar10_no_augmentation_preprocess",
    "downsampled_imagenet_flatten_bare_preprocess",
    "generic_text_dataset_preprocess_fn",
    "get_t5_preprocessor_by_name",
    "imagenet_preprocess",
    "lm1b_preprocess",
    "mask_random_tokens",
    "wmt_concat_preprocess",
    "wmt_preprocess",
]

_serve_old_names(__name__)
