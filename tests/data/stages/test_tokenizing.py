import io
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from stackwise import data

CORPUS = [
    f"The {a} {b} a {c}." for a in ("cat", "dog") for b in ("sees", "hears") for c in ("hat", "cat")
]
BERT = "[PAD] [UNK] [CLS] [SEP] [MASK] want ##want ##ed wa un runn ##ing , . hello Hello é e 日 !"


def ids(text, **options):
    return next(data.tokenize([text], **options)).tolist()


@pytest.fixture
def subword(tmp_path):
    data.build_subword_vocab(CORPUS, tmp_path / "vocab.subword", target_size=45)
    return {"vocab_file": "vocab.subword", "vocab_dir": tmp_path}


@pytest.fixture
def bert(tmp_path):
    (tmp_path / "vocab.txt").write_bytes(BERT.replace(" ", "\n").encode())
    return {"vocab_file": tmp_path / "vocab.txt"}


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    library = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=20, minloglevel=2
    )
    (path := tmp_path_factory.mktemp("vocab") / "sp.model").write_bytes(model.getvalue())
    return path, library.SentencePieceProcessor(model_file=str(path))


def test_examples_keep_their_form():
    examples = ["é", b"a", ("a", 7), ["a", 7], {0: "a", "label": 7}, ""]
    bare, from_bytes, pair, listed, named, empty = data.Tokenize([0], "char", n_reserved_ids=2)(
        examples
    )
    assert (bare.tolist(), from_bytes.tolist()) == ([197, 171], [99])
    assert pair == listed == ([99], 7)
    assert named == {0: [99], "label": 7}
    assert (empty.dtype, empty.size) == (np.int64, 0)


def test_reserved_ids_are_counted_and_not_decoded():
    assert data.vocab_size("char", n_reserved_ids=2) == 258
    assert data.detokenize(np.array([197, 171, 1, 0]), "char", n_reserved_ids=2) == "é"


def test_a_built_vocabulary_gives_any_text_back(tmp_path):
    characters = "ab  _\\u;019.'\"\n\r\t\0\x0c\x85\u2028\ufeffé日"
    texts = ["".join(random.choices(characters, k=random.randrange(20))) for _ in range(200)]
    size = data.build_subword_vocab(texts, path := tmp_path / "new" / "v", target_size=100)
    assert size == data.vocab_size(vocab_file=path) == pytest.approx(100, rel=0.2)
    texts += ["unseen: Ω😀", "<pad> <EOS>"]
    tokenized = list(data.tokenize(texts, vocab_file=path))
    assert [data.detokenize(x, vocab_file=path) for x in tokenized] == texts
    assert np.concatenate(tokenized).min() >= 2


def test_common_words_get_one_id_and_a_large_corpus_keeps_to_the_size(tmp_path):
    texts = ["the the the the"] * 3000 + ["a quick brown fox jumps over lazy dogs"] * 2000
    assert data.build_subword_vocab(texts, tmp_path / "v", target_size=48) == 48
    assert len(ids("the the", vocab_file=tmp_path / "v")) == 2


def test_the_ids_of_traxs_english_vocabulary():
    folder = Path(os.environ.get("TRAX_PUBLIC_DIR", ""))
    if not (folder / "en_8k.expected.json").exists():
        pytest.skip("TRAX_PUBLIC_DIR does not name a folder with en_8k.subword and its ids")
    expected = json.loads((folder / "en_8k.expected.json").read_bytes())
    options = {"vocab_file": expected["vocab_file"], "vocab_dir": folder}
    assert data.vocab_size(**options) == expected["vocab_size"]
    for case in expected["cases"]:
        assert ids(case["text"], **options) == case["ids"]
        assert data.detokenize(case["ids"], **options) == case["text"]


@pytest.mark.parametrize(
    ("vocab_type", "expected", "text"),
    [  # Recorded from Trax.
        ("bert", [15, 16, 12, 9, 6, 7, 19], "Hello é , unwanted !"),
        ("bert-lowercase", [14, 17, 12, 9, 6, 7, 19], "hello e , unwanted !"),
    ],
)
def test_bert(bert, vocab_type, expected, text):
    assert ids("Hello é, unwanted!", vocab_type=vocab_type, **bert) == expected
    assert data.detokenize(expected, vocab_type, **bert) == text
    assert ids("wants 日日", vocab_type=vocab_type, **bert) == [1, 18, 18]


def test_sentencepiece_gives_the_ids_of_its_library(sentencepiece):
    path, model = sentencepiece
    options = {"vocab_type": "sentencepiece", "vocab_file": path, "n_reserved_ids": 3}
    expected = [i + 3 for i in model.encode(CORPUS[1])]
    assert ids(CORPUS[1].encode(), **options) == expected
    assert data.detokenize(expected, **options) == CORPUS[1]
    assert data.detokenize([999], **options) == model.decode([model.unk_id()])
    assert data.vocab_size(**options) == 23


def test_extra_ids_count_down_from_the_end(sentencepiece):
    path, model = sentencepiece
    stage = data.SentencePieceTokenize(path, extra_ids=11)
    plain, marked = stage([("a cat",), "a <extra_id_0> cat <extra_id_10>"])
    assert plain.tolist() == model.encode("a cat")
    assert marked.tolist() == [*model.encode("a"), 30, *model.encode("cat"), 20]


def test_a_file_of_another_type_is_refused(sentencepiece, bert, subword):
    with pytest.raises(ValueError, match="not a SentencePiece model"):
        data.vocab_size("sentencepiece", **bert)
    with pytest.raises(ValueError, match="pass vocab_type='sentencepiece'"):
        data.vocab_size(vocab_file=sentencepiece[0])
    with pytest.raises(ValueError, match="of another vocab_type"):
        ids("hello", **bert)
    with pytest.raises(ValueError, match=r"no line \[UNK\]"):
        ids("hello", vocab_type="bert", **subword)


def test_files_read_alike_after_windows_has_saved_them(subword, bert):
    for options in (subword, {**bert, "vocab_type": "bert"}):
        expected = ids("Hello cat.", **options), data.detokenize([0], **options)
        path = Path(options.get("vocab_dir", ""), options["vocab_file"])
        path.write_bytes(path.read_bytes().decode().replace("\n", "\r\n").encode("utf-8-sig"))
        assert (ids("Hello cat.", **options), data.detokenize([0], **options)) == expected


def test_convert_to_unicode():
    stage = data.ConvertToUnicode([0])
    assert list(stage([("é".encode(), b"b"), np.array(b"c"), "d"])) == [("é", b"b"), "c", "d"]
    with pytest.warns(UnicodeWarning, match="not UTF-8"):
        assert list(stage([b"a\xff"])) == ["a"]


@pytest.mark.parametrize(
    ("call", "error", "reason"),
    [
        (lambda: data.vocab_size("words"), ValueError, "vocab_type must be one of"),
        (lambda: data.vocab_size(), ValueError, "Give vocab_file"),
        (lambda: data.vocab_size(vocab_file="absent.subword"), OSError, "gs://trax-ml/vocabs/"),
        (lambda: data.vocab_size("bert", "v", "gs://bucket"), ValueError, "Copy gs://bucket.v to"),
        (lambda: data.build_subword_vocab(["a"], "gs://b/v"), ValueError, "Give a local path"),
        (lambda: data.sentencepiece_tokenize([]), ValueError, "Give spm_path"),
        (lambda: data.tokenize("text", vocab_type="char"), TypeError, r"Pass `\[text\]`"),
        (lambda: ids(("a", 1), vocab_type="char"), TypeError, r"keys=\[0\]"),
        (lambda: ids(("a", 1), keys=[2], vocab_type="char"), ValueError, "names no item"),
        (lambda: data.detokenize([[1, 2]], "char"), ValueError, "row by row"),
        (lambda: data.detokenize([0.5], "char"), ValueError, "argmax"),
        (lambda: data.detokenize([256], "char"), ValueError, "ids are 0 to 255"),
        (lambda: data.build_subword_vocab([], "v"), ValueError, "no text"),
    ],
)
def test_mistakes_get_a_remedy(call, error, reason):
    with pytest.raises(error, match=reason):
        call()
