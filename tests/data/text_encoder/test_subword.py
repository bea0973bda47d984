"""Literal results were recorded from Trax, unless a test's name says what is different."""

import collections

import pytest
from data.helpers import written

from stackwise.data import tokenizer
from stackwise.data.text_encoder import SubwordTextEncoder

COUNTS = collections.Counter(
    tokenizer.encode("this is a corpus this corpus is small is it not")
) + collections.Counter(".,")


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


def test_odd_lines_keep_their_places(tmp_path):
    encoder = SubwordTextEncoder(
        written(tmp_path, "file", "\"a\"\n'b \n\n'_'  \n'\n'a'\n'\r'\n'\u2028'\n'\0'\n")
    )
    assert encoder.all_subtoken_strings == ("a", "'b", "", "_", "", "a", "", "\u2028", "\0")
    assert encoder.encode("a") == [5, 3]


def test_escapes_and_the_longest_pieces(tmp_path):
    encoder = SubwordTextEncoder(
        written(tmp_path, "file", "\n".join([*"\\9;_uc", "cu", "cu_", "\\u"]))
    )
    assert encoder.encode("cu ccuc_\t") == [7, 5, 6, 5, 3, 8, 0, 1, 2, 3]
    assert encoder.decode([0, *[1] * 8, 2, 3]) == "〓"
    assert encoder.decode([7, 99, -1, 7, 1, 0], strip_extraneous=True) == "cu cu"
