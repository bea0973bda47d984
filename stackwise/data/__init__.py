"""Input pipelines, on NumPy."""

from typing import TYPE_CHECKING

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.data import debug_data_pipeline, fields, inputs, text_encoder, tokenizer
from stackwise.data.bpe import train_tokenizer
from stackwise.data.chat_templates import ChatTemplate
from stackwise.data.debug_data_pipeline import Log, debug_pipeline
from stackwise.data.file_inputs import FileInputs
from stackwise.data.inputs import Inputs, make_additional_stream, make_inputs, make_parallel_stream
from stackwise.data.legacy.bucketing import batcher
from stackwise.data.legacy.counting import CountAndSkip, get_data_counters, set_data_counters
from stackwise.data.legacy.datasets import TFDS, data_streams
from stackwise.data.legacy.preprocessing import (
    add_eos_to_output_features,
    concat_preprocess,
    filter_dataset_on_len,
    lm_token_preprocessing,
    pad_dataset_to_length,
    squeeze_targets_preprocess,
    truncate_dataset_on_len,
)
from stackwise.data.legacy.synthetic import (
    addition_input_stream,
    addition_inputs,
    random_inputs,
    sequence_copy_inputs,
    simple_sequence_copy_inputs,
    sine_inputs,
)
from stackwise.data.presets import (
    array_inputs,
    chat_inputs,
    image_inputs,
    matching_inputs,
    seq2seq_inputs,
    table_inputs,
    text_classification_inputs,
)
from stackwise.data.readers.arrays import read_arrays
from stackwise.data.readers.tables import read_table
from stackwise.data.run_files import n_labels
from stackwise.data.sizes import n_images, n_outputs, n_steps, n_tokens
from stackwise.data.stages.batching import Batch, BucketByLength, UnBatch, batch, bucket_by_length
from stackwise.data.stages.editing import (
    AddLossWeights,
    AppendValue,
    CastTo,
    Dup,
    PadToLength,
    TruncateToLength,
    add_loss_weights,
)
from stackwise.data.stages.filtering import FilterByLength, FilterEmptyExamples
from stackwise.data.stages.mixing import Parallel
from stackwise.data.stages.noise import (
    MLM,
    consume_noise_mask,
    generate_random_noise_mask,
    random_spans_noise_mask,
)
from stackwise.data.stages.pipelines import (
    Filter,
    Map,
    Prefetch,
    Serial,
    Shuffle,
    UniformlySeek,
    shuffle,
)
from stackwise.data.stages.sequences import (
    ConcatenateToLMInput,
    PrefixLM,
    generate_sequential_chunks,
)
from stackwise.data.stages.tokenizing import (
    ConvertToUnicode,
    SentencePieceTokenize,
    Tokenize,
    build_subword_vocab,
    detokenize,
    sentencepiece_tokenize,
    tokenize,
    vocab_size,
)
from stackwise.data.streams.orders import split
from stackwise.data.streams.sources import FromIterable, FromSequence
from stackwise.data.task import Task, read_task
from stackwise.data.text import text_inputs, text_pair_inputs
from stackwise.extras import names_on_first_use as _names_on_first_use

__all__ = [
    "MLM",
    "TFDS",
    "AddLossWeights",
    "AppendValue",
    "Batch",
    "BucketByLength",
    "CastTo",
    "ChatTemplate",
    "ConcatenateToLMInput",
    "ConvertToUnicode",
    "CountAndSkip",
    "Dup",
    "FileInputs",
    "Filter",
    "FilterByLength",
    "FilterEmptyExamples",
    "FromIterable",
    "FromSequence",
    "Inputs",
    "Log",
    "Map",
    "PadToLength",
    "Parallel",
    "Prefetch",
    "PrefixLM",
    "SentencePieceTokenize",
    "Serial",
    "Shuffle",
    "Task",
    "Tokenize",
    "TruncateToLength",
    "UnBatch",
    "UniformlySeek",
    "add_eos_to_output_features",
    "add_loss_weights",
    "addition_input_stream",
    "addition_inputs",
    "array_inputs",
    "batch",
    "batcher",
    "bucket_by_length",
    "build_subword_vocab",
    "chat_inputs",
    "concat_preprocess",
    "consume_noise_mask",
    "data_streams",
    "debug_data_pipeline",
    "debug_pipeline",
    "detokenize",
    "fields",
    "filter_dataset_on_len",
    "generate_random_noise_mask",
    "generate_sequential_chunks",
    "get_data_counters",
    "image_inputs",
    "inputs",
    "lm_token_preprocessing",
    "make_additional_stream",
    "make_inputs",
    "make_parallel_stream",
    "matching_inputs",
    "n_images",
    "n_labels",
    "n_outputs",
    "n_steps",
    "n_tokens",
    "pad_dataset_to_length",
    "random_inputs",
    "random_spans_noise_mask",
    "read_arrays",
    "read_table",
    "read_task",
    "sentencepiece_tokenize",
    "seq2seq_inputs",
    "sequence_copy_inputs",
    "set_data_counters",
    "shuffle",
    "simple_sequence_copy_inputs",
    "sine_inputs",
    "split",
    "squeeze_targets_preprocess",
    "table_inputs",
    "text_classification_inputs",
    "text_encoder",
    "text_inputs",
    "text_pair_inputs",
    "tokenize",
    "tokenizer",
    "train_tokenizer",
    "truncate_dataset_on_len",
    "vocab_size",
]

if TYPE_CHECKING:
    from stackwise.data.legacy.corpora import *  # noqa: F403
else:
    __getattr__ = _names_on_first_use(__name__)

_serve_old_names(__name__)
