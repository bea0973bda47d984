"""Warns of what a folder's `config.json` or `generation_config.json` asks for in vain."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stackwise.base.paths import matches
from stackwise.interop.families.family import Config, Family
from stackwise.interop.folders import read_settings
from stackwise.storage import is_file

_GENERATION_FILE = "generation_config.json"

# Patterns for the settings that change no output of any family.
_HARMLESS = (
    # Where the model came from
    *("_*", "*_version", "architectures", "finetuning_task", "is_*_config", "model_name"),
    *("name_or_path", "processor_class", "tokenizer_class", "transformers.js_config", "unsloth_*"),
    # How it was trained. Dropout is an argument of `from_pretrained`.
    *("*dropout*", "*_pdrop", "*layerdrop", "drop_path_rate", "gradient_checkpointing"),
    *("initializer_*", "loss_type", "pretraining_tp", "problem_type", "use_bfloat16"),
    # What its ids and outputs are called
    *("*_token_id", "*_token_ids", "id2label", "label2id", "num_labels"),
    # How transformers runs it, and what else it returns
    *("attn_implementation", "chunk_size_feed_forward", "dtype", "is_encoder_decoder"),
    *("output_*", "prefix", "return_dict*", "task_specific_params", "tf_legacy_loss"),
    *("torch_dtype", "torchscript", "use_cache", "use_flash_attn*"),
)
# The settings that change nothing while they have these values.
_NEUTRAL = {
    "add_cross_attention": False,
    "attention_bias": False,
    "is_decoder": False,
    "mlp_bias": False,
    "position_embedding_type": "absolute",
    "rope_interleaved": False,
    "tie_encoder_decoder": False,
    "tie_word_embeddings": True,  # A family that has something to tie reads it.
    "use_mrope": False,
    "use_sliding_window": False,
}

# The settings for generating that `decoding` applies, or leaves to its caller.
_APPLIED_IN_GENERATION = (
    *("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id"),
    *("do_sample", "temperature", "top_k", "top_p"),
    *("max_length", "max_new_tokens", "num_return_sequences"),
    *("early_stopping", "length_penalty"),  # These two matter only with `num_beams`.
)
# The others that change the ids, each with the value at which it does not.
_NEUTRAL_IN_GENERATION = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "repetition_penalty"), 1),
    **dict.fromkeys(("num_beam_groups", "num_beams", "typical_p"), 1),
    **dict.fromkeys(("diversity_penalty", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "min_p", "token_healing"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "suppress_tokens")),
    **dict.fromkeys(("constraints", "dola_layers", "exponential_decay_length_penalty")),
    **dict.fromkeys(("force_words_ids", "forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("forced_decoder_ids", "max_time", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("top_h", "watermarking_config")),
}
_GENERATION = (*_APPLIED_IN_GENERATION, *_NEUTRAL_IN_GENERATION)


def warn_of_unknown_settings(family: Family) -> None:
    """Warns of the settings that a family has not read, once it has built and mapped its model."""
    config = family.config
    harmless = (*_HARMLESS, *_GENERATION, "remove_invalid_values", *family.harmless_settings)
    unknown = {
        key: value
        for key, value in config.unread().items()
        if _has_an_effect(value, _NEUTRAL.get(key)) and not any(matches(x, key) for x in harmless)
    }
    if unknown:
        warnings.warn(
            f"{config.path} has {_listed(unknown)}, which Stackwise does not know for a "
            f"{config['model_type']} model and ignores. Compare the outputs with the original's.",
            stacklevel=4,
        )


def generation_settings(config: Config) -> dict[str, Any]:
    """Returns what `generation_config.json` says, or in an older folder `config.json`.

    It warns of those settings that would change the ids, and that `decoding` does not have.
    """
    path: Path = config.path.with_name(_GENERATION_FILE)
    path, given = (path, read_settings(path)) if is_file(path) else (config.path, config)
    settings = {key: x for key, x in given.items() if key in _GENERATION and x is not None}
    if ignored := {
        key: settings[key]
        for key, neutral in _NEUTRAL_IN_GENERATION.items()
        if _has_an_effect(settings.get(key), neutral)
    }:
        warnings.warn(
            f"{path} asks for {_listed(ignored)}, which Stackwise does not apply, so generated "
            "texts may differ from transformers'. The logits are the same.",
            stacklevel=4,
        )
    return settings


def _has_an_effect(value: Any, neutral: Any) -> bool:
    return value not in (None, [], {}, neutral)


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r:.60}" for key, value in settings.items())
