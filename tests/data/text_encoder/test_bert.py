"""Literal results were recorded from Trax, unless a test's name says what is different."""

from data.helpers import written

from stackwise.data import text_encoder


def test_berts_words():
    text = "Hé!a\0b ΟΔΟΣ\u2028x\ue000 a\U0002b820b"
    expected = ["he", "!", "ab", "οδος", "x\ue000", "a", "\U0002b820", "b"]
    assert text_encoder.BertBasicEncoder().tokenize(text) == expected
    pieces = text_encoder.BertWordpieceTokenizer({"a", "##a"}, "U", 3)
    assert pieces.tokenize("aa aaaa b a,") == ["a", "##a", "U", "U", "U"]


def test_berts_size_covers_every_id_even_with_repeated_lines(tmp_path):
    encoder = text_encoder.BertEncoder(written(tmp_path, "file", "a\n\n b \na\nc"))
    assert (encoder.encode("a b c"), encoder.vocab_size) == ([3, 2, 4], 5)
