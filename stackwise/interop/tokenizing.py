"""Loads a model's tokenizer, with the ids and the texts that transformers' `AutoTokenizer` gives.

That is more than `tokenizer.json`. For each class in `_RECIPES`, transformers takes only the
vocabulary from that file, and makes the other steps from the settings in `tokenizer_config.json`.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

from stackwise.config import configurable
from stackwise.data.bpe import Tokenizer, tokenizer_from
from stackwise.extras import import_extra
from stackwise.interop import folders
from stackwise.interop.folders import CONFIG_FILE, TOKENIZER_FILE, read_json, read_settings
from stackwise.storage import is_file

Json: TypeAlias = dict[str, Any]

_SETTINGS_FILE = "tokenizer_config.json"
_SMALL_FILES = (CONFIG_FILE, _SETTINGS_FILE, "special_tokens_map.json", "added_tokens.json")
_VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt")  # Read if `tokenizer.json` is absent.
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # In the order in which they get ids.
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CLEAN_UPS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@configurable("trax.interop")
def load_tokenizer(
    name_or_folder: str | os.PathLike[str], *, revision: str | None = None
) -> Tokenizer:
    """Returns the `tokenizers.Tokenizer` of a pretrained model or of a run. It needs `hf`.

    It pads and cuts nothing. `revision` is a commit, a branch or a tag on the Hub.
    """
    folder = folders.fetch_folder(name_or_folder, [TOKENIZER_FILE, *_SMALL_FILES], revision)
    if not is_file(folder / TOKENIZER_FILE):
        folders.fetch_more(name_or_folder, folder, _VOCABULARY_FILES)
    return cast(Tokenizer, _tokenizer_in(folder))


def _tokenizer_in(folder: Path) -> Any:
    settings, has_file = _settings_in(folder), is_file(folder / TOKENIZER_FILE)
    kind = _class_of(read_settings(folder / CONFIG_FILE), settings)
    content = read_json(folder / TOKENIZER_FILE) if has_file else _from_vocabulary(folder, kind)
    if not isinstance(content, dict) or "vocab" not in content.get("model", ()):
        raise ValueError(f"{folder / TOKENIZER_FILE} is damaged (it has no vocab). Restore it.")
    added = _added_tokens(folder, settings, content)
    if recipe := _recipe_for(kind, content):
        settings = recipe.defaults | settings
        tokenizer = _tokenizer_with_only_a_vocabulary(content, recipe.model)
    else:
        tokenizer = tokenizer_from(content)
    if padding := content.get("padding"):
        settings = {"pad_token": padding["pad_token"]} | settings

    _add_tokens(tokenizer, added, settings, folder)
    if not has_file:  # Otherwise the file says what surrounds a text, whatever the settings do.
        starts, ends = ([x] if settings.get(f"add_{x}_token") else [] for x in ("bos", "eos"))
        first = " ".join([*starts, "$A", *ends])
        second = " ".join(f"{piece}:1" for piece in [*starts, "$B", *ends])
        _surround(tokenizer, settings, first, f"{first} {second}")
    if recipe:
        recipe.set_steps(tokenizer, settings)
    _clean_up_spaces(tokenizer, settings)
    for key in ("auto_map", "fix_mistral_regex", "split_special_tokens"):
        if settings.get(key):
            warnings.warn(
                f"{folder / _SETTINGS_FILE} sets {key}, which is not applied, so some texts may "
                "get other ids than in transformers.",
                stacklevel=3,
            )
    return tokenizer


def _settings_in(folder: Path) -> Json:
    settings = read_settings(folder / _SETTINGS_FILE)
    if "added_tokens_decoder" not in settings:  # Older folders have a file for the special tokens.
        settings |= read_settings(folder / "special_tokens_map.json")
    return settings


def _class_of(config: Json, settings: Json) -> str:
    """Returns the name of the class that transformers uses, without 'Tokenizer' or 'Fast'."""
    model_type = config.get("model_type", "")
    usual = _CLASSES_BY_MODEL_TYPE.get(model_type, "")
    if model_type in ("mistral", "qwen2"):  # Too many of their folders name a wrong class.
        return usual
    named: str = settings.get("tokenizer_class") or config.get("tokenizer_class") or usual
    return named.removesuffix("Fast").removesuffix("Tokenizer")


def _recipe_for(kind: str, content: Json) -> "_Recipe | None":
    """Returns None if `tokenizer.json` holds as it is: for other classes, or a wrong one."""
    recipe, model = _RECIPES.get(kind), content["model"]
    if recipe is None or model.get("type", recipe.model["type"]) != recipe.model["type"]:
        return None
    is_byte_level = "ByteLevel" in str([content.get("pre_tokenizer"), content.get("decoder")])
    return None if kind == "Llama" and is_byte_level else recipe


def _from_vocabulary(folder: Path, kind: str) -> Json:
    """Returns the vocabulary in a folder's older files, in the form of `tokenizer.json`."""
    words, ids, merges = (folder / name for name in _VOCABULARY_FILES)
    if kind in ("Bert", "DistilBert") and is_file(words):
        return {"model": {"vocab": {word: i for i, word in enumerate(_lines(words))}}}
    if kind in ("GPT2", "Qwen2", "Roberta") and is_file(ids) and is_file(merges):
        pairs = [line for line in _lines(merges) if line and not line.startswith("#version")]
        return {"model": {"vocab": read_json(ids), "merges": pairs}}
    raise FileNotFoundError(
        f"{folder / TOKENIZER_FILE} does not exist, and only the tokenizers of BERT, GPT-2, Qwen "
        "and RoBERTa can be made from other files. Transformers writes it, with "
        "`AutoTokenizer.from_pretrained(name).save_pretrained(folder)`."
    )


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def _tokenizer_with_only_a_vocabulary(content: Json, model: Json) -> Any:
    """Keeps also the post-processor, and SentencePiece's table of normal forms."""
    vocabulary = {key: x for key, x in content["model"].items() if key in ("vocab", "merges")}
    kept = {"post_processor": content.get("post_processor")}
    if model["type"] != "Unigram":
        return tokenizer_from(kept | {"model": model | vocabulary})
    normalizer = content.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    table = next((step for step in steps if step.get("type") == "Precompiled"), None)
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    tokenizer: Any = tokenizer_from(kept | {"model": empty, "normalizer": table})
    # The library's reader of JSON may change a score's last bit, and so break ties otherwise.
    scores = [(text, score) for text, score in vocabulary["vocab"]]
    tokenizer.model = _library().models.Unigram(scores, model["unk_id"])
    return tokenizer


# Added and special tokens. The settings give one as its text, or as a dict with that and its flags.


def _text(token: str | Json) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _added_tokens(folder: Path, settings: Json, content: Json) -> dict[int, Json]:
    """Returns the tokens that are matched before a text is split, by their ids."""
    if "added_tokens_decoder" in settings:
        return {int(i): token for i, token in settings["added_tokens_decoder"].items()}
    special = {_text(x) for x in [*_named_tokens(settings), *_extra_tokens(settings)]}
    older = read_settings(folder / "added_tokens.json")
    tokens = {i: {"content": text, "special": text in special} for text, i in older.items()}
    return tokens | {token["id"]: token for token in content.get("added_tokens", [])}


def _named_tokens(settings: Json) -> list[str | Json]:
    """Returns the special tokens that have a role, such as `eos_token`."""
    keys = [*(f"{role}_token" for role in _ROLES), *(x for x in settings if x.endswith("_token"))]
    tokens = [settings.get(key) for key in dict.fromkeys(keys)]
    if isinstance(by_role := settings.get("extra_special_tokens"), dict):
        tokens += by_role.values()
    return [token for token in tokens if token and isinstance(token, (str, dict))]


def _extra_tokens(settings: Json) -> list[str | Json]:
    """Returns the other special tokens. By default, T5's are its sentinels."""
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(tokens := settings.get(key), list) and tokens:
            return tokens
    return [f"<extra_id_{i}>" for i in range(settings.get("extra_ids", 0))]


def _add_tokens(tokenizer: Any, added: Mapping[int, Json], settings: Json, folder: Path) -> None:
    """Adds those tokens, and then the special ones that are still missing."""
    named = _named_tokens(settings)
    named_texts = set(map(_text, named))
    tokens = {_text(added[i]): added[i] for i in sorted(added)}
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for token in [*named, *_extra_tokens(settings)]:
        if _text(token) not in present:
            flags = token if isinstance(token, dict) else {}
            tokens.setdefault(_text(token), flags | {"special": True})
    new = []
    for text, token in tokens.items():
        flags = {key: token[key] for key in _TOKEN_FLAGS if key in token}
        new.append(_library().AddedToken(text, **flags))
        new[-1].special |= text in named_texts
    tokenizer.add_tokens(new)
    for i, token in added.items():
        if (actual := tokenizer.token_to_id(_text(token))) != i:
            warnings.warn(
                f"{folder} gives {_text(token)!r} the id {i}, but it gets {actual}, as in "
                "transformers: added tokens must follow the vocabulary without gaps.",
                stacklevel=4,
            )
            break


# The steps before and after the vocabulary.


def _library() -> Any:
    return import_extra("tokenizers", "hf")


def _surround(tokenizer: Any, settings: Json, single: str, pair: str) -> None:
    """Sets the tokens around the texts `$A` and `$B`. They are given by role, as in 'sep:1'."""
    texts = {role: _text(settings[key]) for role in _ROLES if settings.get(key := f"{role}_token")}
    pieces = [[piece.partition(":") for piece in x.split()] for x in (single, pair)]
    used = {texts[role] for role, _, _ in pieces[1] if role in texts}
    templates = [
        [
            f"{texts.get(role, role)}:{segment or 0}"
            for role, _, segment in template
            if role in (*texts, "$A", "$B")
        ]
        for template in pieces
    ]
    ids = [(text, tokenizer.token_to_id(text)) for text in sorted(used)]
    tokenizer.post_processor = _library().processors.TemplateProcessing(*templates, ids)


def _clean_up_spaces(tokenizer: Any, settings: Json) -> None:
    """Makes decoding drop the spaces before punctuation. BPE keeps them, as they are the text's."""
    library = _library()
    is_bpe = isinstance(tokenizer.model, library.models.BPE)
    if settings.get("clean_up_tokenization_spaces") and tokenizer.decoder and not is_bpe:
        decoders = library.decoders
        removals = [decoders.Replace(text, text.strip()) for text in _CLEAN_UPS]
        tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.Fuse(), *removals])


def _gpt2(tokenizer: Any, settings: Json) -> None:
    library, adds_space = _library(), bool(settings.get("add_prefix_space"))
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    tokenizer.decoder = library.decoders.ByteLevel()


def _roberta(tokenizer: Any, settings: Json) -> None:
    _gpt2(tokenizer, settings)
    texts = [_text(settings[key]) for key in ("sep_token", "cls_token")]
    tokenizer.post_processor = _library().processors.RobertaProcessing(
        *[(text, tokenizer.token_to_id(text)) for text in texts],
        trim_offsets=settings.get("trim_offsets", True),
        add_prefix_space=bool(settings.get("add_prefix_space")),
    )


def _qwen(tokenizer: Any, settings: Json) -> None:
    library, adds_space = _library(), bool(settings.get("add_prefix_space"))
    words = library.pre_tokenizers.Split(library.Regex(_QWEN_WORDS), "isolated")
    as_bytes = library.pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)
    tokenizer.normalizer = library.normalizers.NFC()
    tokenizer.pre_tokenizer = library.pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = library.decoders.ByteLevel()
    special = [*_named_tokens(settings), *_extra_tokens(settings)]
    tokenizer.add_special_tokens([_text(token) for token in special])  # It resets their flags.


def _llama(tokenizer: Any, settings: Json) -> None:
    library, adds_space = _library(), settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    tokenizer.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    decoders = library.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(adds_space))])


def _bert(tokenizer: Any, settings: Json) -> None:
    library = _library()
    tokenizer.model.unk_token = _text(settings["unk_token"])
    tokenizer.normalizer = library.normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = library.decoders.WordPiece()
    _surround(tokenizer, settings, "cls $A sep", "cls $A sep $B:1 sep:1")


def _xlm_roberta(tokenizer: Any, settings: Json) -> None:
    _mark_words(tokenizer, "always" if settings.get("add_prefix_space", True) else "never")
    _surround(tokenizer, settings, "bos $A eos", "bos $A eos eos $B eos")


def _t5(tokenizer: Any, settings: Json) -> None:
    _mark_words(tokenizer, "always")
    _surround(tokenizer, settings, "$A eos", "$A eos $B eos")


def _mark_words(tokenizer: Any, scheme: str) -> None:
    """Splits at white space, and starts each word with '▁', as SentencePiece does."""
    library = _library()
    steps = library.pre_tokenizers
    marks = steps.Metaspace(prepend_scheme=scheme)
    tokenizer.pre_tokenizer = steps.Sequence([steps.WhitespaceSplit(), marks])
    tokenizer.decoder = library.decoders.Metaspace(prepend_scheme=scheme)


class _Recipe(NamedTuple):
    """What one of transformers' classes makes of a vocabulary.

    Attributes:
        model: The section `model` of a `tokenizer.json`, without the vocabulary.
        set_steps: Gives a tokenizer its other steps, from the settings.
        defaults: For those settings.
    """

    model: Json
    set_steps: Callable[[Any, Json], None]
    defaults: Json


def _tokens(**by_role: str) -> Json:
    return {f"{role}_token": text for role, text in by_role.items()}


_END = "<|endoftext|>"
_BPE = {"type": "BPE", "continuing_subword_prefix": "", "end_of_word_suffix": ""}
_WORD_PIECE = {
    "type": "WordPiece",
    "unk_token": "[UNK]",
    "continuing_subword_prefix": "##",
    "max_input_chars_per_word": 100,
}
_BERT_TOKENS = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_LLAMA_TOKENS = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA_TOKENS = _LLAMA_TOKENS | _tokens(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_T5_DEFAULTS = _tokens(eos="</s>", unk="<unk>", pad="<pad>") | {"extra_ids": 100}
_RECIPES = {
    "Bert": _Recipe(_WORD_PIECE, _bert, _BERT_TOKENS),
    "DistilBert": _Recipe(_WORD_PIECE, _bert, _BERT_TOKENS),
    "GPT2": _Recipe(_BPE, _gpt2, _tokens(bos=_END, eos=_END, unk=_END)),
    "Llama": _Recipe(
        {"type": "BPE", "fuse_unk": True, "byte_fallback": True}, _llama, _LLAMA_TOKENS
    ),
    "Qwen2": _Recipe(_BPE, _qwen, _tokens(eos=_END, unk=_END, pad=_END)),
    "Roberta": _Recipe(_BPE, _roberta, _ROBERTA_TOKENS),
    "T5": _Recipe({"type": "Unigram", "unk_id": 2}, _t5, _T5_DEFAULTS),
    "XLMRoberta": _Recipe({"type": "Unigram", "unk_id": 3}, _xlm_roberta, _ROBERTA_TOKENS),
}
_CLASSES_BY_MODEL_TYPE = {
    "bert": "Bert",
    "distilbert": "Bert",
    "gpt2": "GPT2",
    "qwen2": "Qwen2",
    "qwen3": "Qwen2",
    "roberta": "Roberta",
    "t5": "T5",
    "xlm-roberta": "XLMRoberta",
}
