"""Compares `load_tokenizer` with transformers' `AutoTokenizer`, and checks its rules without it."""

import json

import pytest

from stackwise import data, interop

tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.filterwarnings("ignore:::(torch|transformers|huggingface_hub)")

CORPUS = ["The cat isn't on the mat, is it? Café 123 . , ! ' s 猫"] * 9
TEXTS = [
    "The cat isn't on the mat , is it ?",
    "cat",
    "",
    "-" * 19,  # Several splits have the same score.
    "  two  spaces\tand\nlines \n\n",
    "Café CAFE\u0301 ﬁ 猫猫 🙂 12345",
    "a<s>b</s> <mask> [MASK] c<|endoftext|> <extra_id_1>d <tool> <Tool>e<pad>",
]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "cat", "##s", ",", "cafe"]


def trained(kind):
    """Returns a tokenizer with the vocabulary of its kind, but with few of the usual steps."""
    models, trainers, steps = tokenizers.models, tokenizers.trainers, tokenizers.pre_tokenizers
    options = {"vocab_size": 290, "show_progress": False}
    if kind == "bytes":
        tokenizer, splitter = tokenizers.Tokenizer(models.BPE()), steps.ByteLevel(False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        special = ["<s>", "<pad>", "</s>", "<unk>", "<|endoftext|>"]
        alphabet = splitter.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, **options)
    elif kind == "pieces":
        tokenizer, splitter = tokenizers.Tokenizer(models.BPE()), steps.Metaspace()
        trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], **options)
    elif kind == "words":
        tokenizer, splitter = tokenizers.Tokenizer(models.WordPiece()), steps.Whitespace()
        trainer = trainers.WordPieceTrainer(special_tokens=WORDS[:5], **options)
    else:
        tokenizer, splitter = tokenizers.Tokenizer(models.Unigram()), steps.Metaspace()
        special = ["<s>"] * (kind == "xlm") + ["<pad>", "</s>", "<unk>"]
        trainer = trainers.UnigramTrainer(special_tokens=special, unk_token="<unk>", **options)
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_same(folder_or_name):
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder_or_name)
    tokenizer = interop.load_tokenizer(folder_or_name)
    assert tokenizer.get_vocab_size() == len(reference)
    for text in TEXTS:
        ids = tokenizer.encode(text).ids
        assert ids == reference(text).input_ids, text
        for skips in (True, False):
            assert tokenizer.decode(ids, skips) == reference.decode(ids, skip_special_tokens=skips)
    pair, expected = tokenizer.encode(*TEXTS[:2]), reference(*TEXTS[:2], return_token_type_ids=True)
    assert (pair.ids, pair.type_ids) == (expected.input_ids, expected.token_type_ids)


MASK = {"__type": "AddedToken", "content": "<mask>", "lstrip": True, "normalized": False}
CASES = [
    ("gpt2", "bytes", {}),
    ("gpt2", "bytes", {"add_prefix_space": True, "add_bos_token": True, "pad_token": "<tool>"}),
    ("gpt2", "bytes", {"extra_special_tokens": {"tool_token": "<tool>"}}),
    ("gpt2", "bytes", {"clean_up_tokenization_spaces": True}),
    ("llama", "bytes", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<tool>"}),
    ("llama", "bytes", {"tokenizer_class": "LlamaTokenizerFast"}),
    ("llama", "pieces", {}),
    ("llama", "pieces", {"tokenizer_class": "LlamaTokenizer", "add_eos_token": True}),
    ("llama", "pieces", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
    ("llama", "pieces", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ("mistral", "pieces", {"tokenizer_class": "LlamaTokenizer"}),
    ("qwen2", "bytes", {"tokenizer_class": "LlamaTokenizerFast"}),
    ("qwen3", "bytes", {"additional_special_tokens": ["<tool>"]}),
    ("bert", "words", {}),
    ("bert", "words", {"do_lower_case": False, "strip_accents": True}),
    ("bert", "words", {"tokenize_chinese_chars": False, "clean_up_tokenization_spaces": True}),
    ("distilbert", "words", {"tokenizer_class": "DistilBertTokenizer", "do_lower_case": False}),
    ("roberta", "bytes", {"add_prefix_space": True, "mask_token": MASK}),
    ("xlm-roberta", "xlm", {}),
    ("xlm-roberta", "xlm", {"add_prefix_space": False}),
    ("t5", "t5", {"extra_ids": 3, "clean_up_tokenization_spaces": True}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "kind", "settings"), CASES)
def test_settings_act_as_in_transformers(model_type, kind, settings, tmp_path):
    tokenizer = trained(kind)
    tokenizer.enable_truncation(4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, config={"model_type": model_type}, tokenizer_config=settings)
    assert_same(tmp_path)

    size = tokenizer.get_vocab_size()
    added = {size: {"content": "<Tool>", "special": False, "rstrip": True}}
    write(tmp_path, tokenizer_config=settings | {"added_tokens_decoder": added})
    assert_same(tmp_path)

    older = {"special_tokens_map": {"sep_token": "<Tool>"}, "added_tokens": {"<Tool>": size}}
    write(tmp_path, tokenizer_config=settings, **older)
    assert_same(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bert", "gpt2", "qwen2", "roberta"])
def test_older_vocabulary_files_act_as_in_transformers(model_type, tmp_path):
    trained("words" if model_type == "bert" else "bytes").model.save(str(tmp_path))
    write(tmp_path, config={"model_type": model_type}, tokenizer_config={"add_bos_token": True})
    assert_same(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"])
def test_real_tokenizers_agree_with_transformers(name):
    pytest.importorskip("huggingface_hub")
    try:
        assert_same(name)
    except OSError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(("is_lower", "ids"), [(True, [2, 5, 7, 8, 3]), (False, [2, 6, 7, 8, 3])])
def test_a_list_of_words_is_enough_for_bert(is_lower, ids, tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    write(tmp_path, config={"model_type": "bert"}, tokenizer_config={"do_lower_case": is_lower})
    tokenizer = interop.load_tokenizer(tmp_path)
    assert tokenizer.encode("The cats").ids == ids
    assert tokenizer.decode(ids) == ("the cats" if is_lower else "The cats")


def test_the_settings_add_tokens_and_a_space_but_nothing_pads_or_cuts(tmp_path):
    stored = trained("bytes")
    expected, size = stored.encode(" cat").ids, stored.get_vocab_size()
    stored.enable_padding(length=9, pad_token="<pad>")
    stored.enable_truncation(1)
    stored.save(str(tmp_path / "tokenizer.json"))
    settings = {"add_prefix_space": True, "added_tokens_decoder": {size: {"content": "<tool>"}}}
    write(tmp_path, config={"model_type": "gpt2"}, tokenizer_config=settings)
    assert interop.load_tokenizer(tmp_path).encode("cat<tool>").ids == [*expected, size]


def test_a_runs_tokenizer_is_left_as_it_is(tmp_path):
    text = data.train_tokenizer(CORPUS, 270, lowercase=True).to_str()
    (tmp_path / "tokenizer.json").write_text(text, encoding="utf-8")
    assert interop.load_tokenizer(tmp_path).to_str() == text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split_special_tokens": True}, "sets split_special_tokens, which is not applied"),
        ({"added_tokens_decoder": {999: {"content": "<tool>"}}}, "'<tool>' the id 999, but"),
    ],
)
def test_what_cannot_be_applied_gets_a_warning(settings, message, tmp_path):
    trained("bytes").save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, tokenizer_config=settings)
    with pytest.warns(UserWarning, match=message):
        interop.load_tokenizer(tmp_path)


def test_missing_and_damaged_files_are_named(tmp_path):
    write(tmp_path, config={"model_type": "t5"})
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json does not exist.*AutoTokenizer"):
        interop.load_tokenizer(tmp_path)
    write(tmp_path, tokenizer=[])
    with pytest.raises(ValueError, match=r"tokenizer\.json is damaged"):
        interop.load_tokenizer(tmp_path)
    write(tmp_path, tokenizer_config=[])
    with pytest.raises(ValueError, match=r"tokenizer_config\.json must hold a JSON object"):
        interop.load_tokenizer(tmp_path)
