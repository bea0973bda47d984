"""Literal results were recorded from Trax, unless a test's name says what is different."""

import numpy as np
import pytest
from data.helpers import written

from stackwise.data import text_encoder


def test_class_labels(tmp_path):
    labels = text_encoder.ClassLabelEncoder(
        class_labels_fname=written(tmp_path, "file", " a \nb c\n")
    )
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
