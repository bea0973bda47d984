"""Literal results were recorded from Trax, unless a test's name says what is different."""

from stackwise.data import text_encoder


def test_numbers_and_bytes():
    numbers, bytes_ = text_encoder.TextEncoder(), text_encoder.ByteTextEncoder()
    assert numbers.encode("1 5") == [3, 7]
    assert numbers.decode([0, 3, 7, 1, 0], strip_extraneous=True) == "<pad> 1 5"
    assert (bytes_.encode("aé"), bytes_.vocab_size) == ([99, 197, 171], 258)
    assert bytes_.decode([0, 99, 200, 1]) == "<pad>a\ufffd<EOS>"
    assert (
        text_encoder.RealEncoder().decode(text_encoder.RealEncoder().encode("1 2.5")) == "1.0 2.5"
    )
