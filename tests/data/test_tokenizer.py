"""Literal results were recorded from Trax, unless a test's name says what is different."""

import collections
import sys
import unicodedata

import pytest
from data.helpers import written

from stackwise.data import tokenizer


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


def test_counting_the_tokens_of_files(tmp_path):
    pattern = written(tmp_path, "c2", "a e\nf\n").with_name("c*")
    written(tmp_path, "c1", "a b.\n\n c a \nd\n")
    assert tokenizer.corpus_token_counts(pattern, 5) == collections.Counter("aaab.cde")
    assert tokenizer.corpus_token_counts(pattern, 1, False) == {"a": 1, "b": 1, ".\n": 1}
    assert tokenizer.corpus_token_counts(pattern, None, False)["\n"] == 3
    with pytest.raises(FileNotFoundError, match="No file matches"):
        tokenizer.corpus_token_counts(pattern.with_name("d*"), None)


def test_reading_counts(tmp_path):
    path = written(tmp_path, "file", "a,1\n b,c, 2\n\nbad\na,7\n")
    assert tokenizer.vocab_token_counts(path, 3) == {"a": 1, "b,c": 2}
    with pytest.warns(UserWarning, match="file:4"):
        assert tokenizer.vocab_token_counts(path, None) == {"a": 7, "b,c": 2}
    with pytest.raises(ValueError, match="file:1: expected `token,count`"):
        tokenizer.vocab_token_counts(written(tmp_path, "file", "token,count"), None)
