"""Input pipelines, on NumPy."""

from stackwise.data import debug_data_pipeline, inputs
from stackwise.data.batching import Batch, BucketByLength, UnBatch, batch, bucket_by_length
from stackwise.data.bucketing import batcher
from stackwise.data.counting import CountAndSkip, get_data_counters, set_data_counters
from stackwise.data.debug_data_pipeline import Log, debug_pipeline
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
from stackwise.data.inputs import Inputs, make_additional_stream, make_inputs, make_parallel_stream
from stackwise.data.mixing import Parallel
from stackwise.data.noise import (
    MLM,
    consume_noise_mask,
    generate_random_noise_mask,
    random_spans_noise_mask,
)
from stackwise.data.sequences import ConcatenateToLMInput, PrefixLM, generate_sequential_chunks
from stackwise.data.streams import Prefetch, Serial, Shuffle, UniformlySeek, shuffle
from stackwise.data.synthetic import (
    addition_input_stream,
    addition_inputs,
    random_inputs,
    sequence_copy_inputs,
    simple_sequence_copy_inputs,
    sine_inputs,
)
from stackwise.data.text import text_inputs, text_pair_inputs

__all__ = [
    "MLM",
    "AddLossWeights",
    "AppendValue",
    "Batch",
    "BucketByLength",
    "CastTo",
    "ConcatenateToLMInput",
    "CountAndSkip",
    "Dup",
    "FilterByLength",
    "FilterEmptyExamples",
    "Inputs",
    "Log",
    "PadToLength",
    "Parallel",
    "Prefetch",
    "PrefixLM",
    "Serial",
    "Shuffle",
    "TruncateToLength",
    "UnBatch",
    "UniformlySeek",
    "add_loss_weights",
    "addition_input_stream",
    "addition_inputs",
    "batch",
    "batcher",
    "bucket_by_length",
    "consume_noise_mask",
    "debug_data_pipeline",
    "debug_pipeline",
    "generate_random_noise_mask",
    "generate_sequential_chunks",
    "get_data_counters",
    "inputs",
    "make_additional_stream",
    "make_inputs",
    "make_parallel_stream",
    "random_inputs",
    "random_spans_noise_mask",
    "sequence_copy_inputs",
    "set_data_counters",
    "shuffle",
    "simple_sequence_copy_inputs",
    "sine_inputs",
    "text_inputs",
    "text_pair_inputs",
]
