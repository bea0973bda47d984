"""Literal results were recorded from Trax, unless a test's name says what is different."""

import collections
import sys
import unicodedata

import numpy as np
import pytest

from stackwise.data import text_encoder, tokenizer
from stackwise.data.text_encoder import SubwordTextEncoder

COUNTS = collections.Counter(
    tokenizer.encode("this is a corpus this corpus is small is it not")
) + collections.Counter(".,")


@pytest.fixture
def file(tmp_path):
    def write(text, name="file"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "tokens", [[" ", "a", "b", "  ", "c", ", ", "d", " "], [" "], [], ["a", "_", "½日", "\n"]]
)
def test_the_tokenizer_is_reversible(tokens):
    assert tokenizer.encode(tokenizer.decode(tokens)) == tokens


def test_words_are_the_unicode_letters_and_numbers():
    characters = sorted(
        map(chr, range(sys.maxunicode + 1)), key=lambda c: unicodedata.category(c)[0] in "LN"
    )
    others, words = tokenizer.encode("".join(characters))
    assert {unicodedata.category(c)[0] for c in words} == set("LN")
    assert unicodedata.category(others[-1])[0] not in "LN"


def test_counting_the_tokens_of_files(file):
    pattern = file("a e\nf\n", "c2").with_name("c*")
    file("a b.\n\n c a \nd\n", "c1")
    assert tokenizer.corpus_token_counts(pattern, 5) == collections.Counter("aaab.cde")
    assert tokenizer.corpus_token_counts(pattern, 1, False) == {"a": 1, "b": 1, ".\n": 1}
    assert tokenizer.corpus_token_counts(pattern, None, False)["\n"] == 3
    with pytest.raises(FileNotFoundError, match="No file matches"):
        tokenizer.corpus_token_counts(pattern.with_name("d*"), None)


def test_reading_counts(file):
    path = file("a,1\n b,c, 2\n\nbad\na,7\n")
    assert tokenizer.vocab_token_counts(path, 3) == {"a": 1, "b,c": 2}
    with pytest.warns(UserWarning, match="file:4"):
        assert tokenizer.vocab_token_counts(path, None) == {"a": 7, "b,c": 2}
    with pytest.raises(ValueError, match="file:1: expected `token,count`"):
        tokenizer.vocab_token_counts(file("token,count"), None)


def test_numbers_and_bytes():
    numbers, bytes_ = text_encoder.TextEncoder(), text_encoder.ByteTextEncoder()
    assert numbers.encode("1 5") == [3, 7]
    assert numbers.decode([0, 3, 7, 1, 0], strip_extraneous=True) == "<pad> 1 5"
    assert (bytes_.encode("aé"), bytes_.vocab_size) == ([99, 197, 171], 258)
    assert bytes_.decode([0, 99, 200, 1]) == "<pad>a\ufffd<EOS>"
    assert (
        text_encoder.RealEncoder().decode(text_encoder.RealEncoder().encode("1 2.5")) == "1.0 2.5"
    )


def test_class_labels(file):
    labels = text_encoder.ClassLabelEncoder(class_labels_fname=file(" a \nb c\n"))
    assert (labels.encode("b c"), labels.decode(np.array([0])), labels.vocab_size) == (1, "a", 2)
    with pytest.raises(ValueError, match="-1 is not in the vocabulary"):
        labels.decode(-1)
    with pytest.raises(ValueError, match="not one of the labels"):
        labels.encode("z")


def test_one_hot_values_are_not_truncated_to_integers():
    labels = text_encoder.OneHotClassLabelEncoder(["a", "b"])
    assert (labels.encode("b"), labels.encode("a", 0.9, 0.1)) == ([0, 1], [0.9, 0.1])
    assert (labels.decode([0, 1]), labels.decode([0.9, 0.1])) == ("b", "a")


def test_word_lists(tmp_path):
    words = text_encoder.TokenTextEncoder(None, True, ["a", "<EOS>", "b", "UNK"], "UNK")
    assert (words.encode(" a  b z"), words.decode([9, 3, 2])) == ([4, 3, 2], "a b ID_9")
    words.store_to_file(tmp_path / "words")
    assert (tmp_path / "words").read_bytes() == b"<pad>\n<EOS>\na\nb\nUNK\n"
    stored = text_encoder.TokenTextEncoder(tmp_path / "words")
    assert (stored.encode("a b"), stored.vocab_size) == ([2, 3], 5)
    with pytest.raises(KeyError, match="replace_oov"):
        stored.encode("z")


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"min_count": 2}, "_ is_ this_ t_ l corpus_ a s o n m i . , u t r p h d c \\ S O E"),
        ({"min_count": 2, "num_iterations": 1}, "_ s_ is_ us_ this_ t_ rpus_ pus_ orpus_ l his_"),
        ({"min_count": 1, "max_subtoken_length": 3}, "_ is us th rp co t_ sm no l_ it al a_ ._"),
        ({"min_count": 2, "reserved_tokens": ["<pad>", "<EOS>", "a_b"]}, "a\\ub_ _ is_ this_"),
    ],
)
def test_learned_pieces(options, start):
    encoder = SubwordTextEncoder()
    encoder.build_from_token_counts(COUNTS, **options)
    assert " ".join(encoder.all_subtoken_strings).startswith(f"<pad>_ <EOS>_ {start} ")


@pytest.mark.parametrize(("target", "size"), [(30, 36), (50, 45)])
def test_the_closest_size_is_chosen(target, size):
    assert SubwordTextEncoder.build_to_target_size(target, COUNTS, 1, 10).vocab_size == size


def test_storing_keeps_the_ids_even_if_the_corpus_has_line_breaks(tmp_path):
    encoder = SubwordTextEncoder.build_from_generator(["a\r\n\r\nb\n\n\t"], 30)
    encoder.store_to_file(tmp_path / "v")
    assert SubwordTextEncoder(tmp_path / "v").all_subtoken_strings == encoder.all_subtoken_strings


def test_odd_lines_keep_their_places(file):
    encoder = SubwordTextEncoder(file("\"a\"\n'b \n\n'_'  \n'\n'a'\n'\r'\n'\u2028'\n'\0'\n"))
    assert encoder.all_subtoken_strings == ("a", "'b", "", "_", "", "a", "", "\u2028", "\0")
    assert encoder.encode("a") == [5, 3]


def test_escapes_and_the_longest_pieces(file):
    encoder = SubwordTextEncoder(file("\n".join([*"\\9;_uc", "cu", "cu_", "\\u"])))
    assert encoder.encode("cu ccuc_\t") == [7, 5, 6, 5, 3, 8, 0, 1, 2, 3]
    assert encoder.decode([0, *[1] * 8, 2, 3]) == "〓"
    assert encoder.decode([7, 99, -1, 7, 1, 0], strip_extraneous=True) == "cu cu"


def test_berts_words():
    text = "Hé!a\0b ΟΔΟΣ\u2028x\ue000 a\U0002b820b"
    expected = ["he", "!", "ab", "οδος", "x\ue000", "a", "\U0002b820", "b"]
    assert text_encoder.BertBasicEncoder().tokenize(text) == expected
    pieces = text_encoder.BertWordpieceTokenizer({"a", "##a"}, "U", 3)
    assert pieces.tokenize("aa aaaa b a,") == ["a", "##a", "U", "U", "U"]


def test_berts_size_covers_every_id_even_with_repeated_lines(file):
    encoder = text_encoder.BertEncoder(file("a\n\n b \na\nc"))
    assert (encoder.encode("a b c"), encoder.vocab_size) == ([3, 2, 4], 5)
