"""Input pipelines, on NumPy."""

from stackwise.data import inputs
from stackwise.data.batching import Batch, BucketByLength, UnBatch, batch, bucket_by_length
from stackwise.data.bucketing import batcher
from stackwise.data.editing import (
    AddLossWeights,
    AppendValue,
    CastTo,
    Dup,
    PadToLength,
    TruncateToLength,
    add_loss_weights,
)
from stackwise.data.filtering import FilterByLength, FilterEmptyExamples
from stackwise.data.inputs import Inputs, make_inputs
from stackwise.data.sequences import (
    ConcatenateToLMInput,
    PrefixLM,
    consume_noise_mask,
    generate_sequential_chunks,
)
from stackwise.data.streams import Parallel, Serial, Shuffle, UniformlySeek, shuffle
from stackwise.data.text import text_inputs, text_pair_inputs

__all__ = [
    "AddLossWeights",
    "AppendValue",
    "Batch",
    "BucketByLength",
    "CastTo",
    "ConcatenateToLMInput",
    "Dup",
    "FilterByLength",
    "FilterEmptyExamples",
    "Inputs",
    "PadToLength",
    "Parallel",
    "PrefixLM",
    "Serial",
    "Shuffle",
    "TruncateToLength",
    "UnBatch",
    "UniformlySeek",
    "add_loss_weights",
    "batch",
    "batcher",
    "bucket_by_length",
    "consume_noise_mask",
    "generate_sequential_chunks",
    "inputs",
    "make_inputs",
    "shuffle",
    "text_inputs",
    "text_pair_inputs",
]
