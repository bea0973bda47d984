import numpy as np
import pytest
from data.helpers import fitted_and_encoded

from stackwise.data.fields import TextField
from stackwise.data.readers.rows import Row

pytest.importorskip("tokenizers")


def test_texts_come_back_in_lower_case_and_without_padding():
    field = TextField("text", length=20, vocab_size=280)
    ids = fitted_and_encoded(field, ["The  Cat sat.", "日本 <pad>", "", 12])
    assert (ids.shape, ids.dtype) == ((4, 20), np.int32)
    assert [x["prediction"] for x in field.decode(ids)] == ["the cat sat.", "日本 <pad>", "", "12"]


def test_cutting_most_texts_gets_a_warning():
    field = TextField("text", length=3, vocab_size=257)
    with pytest.warns(UserWarning, match="Most texts are cut at length=3"):
        ids = fitted_and_encoded(field, ["abcdef", "ghijkl", "m"])
    assert [x["prediction"] for x in field.decode(ids)] == ["ab", "gh", "m"]


def test_columns_are_joined_in_the_order_given():
    field = TextField(["title", "body"], length=3, vocab_size=257)
    assert field.parse(Row("row 0", {"body": "b ", "title": " a"})) == "a\nb"
    with pytest.raises(ValueError, match="No column of texts"):
        TextField([], length=3, vocab_size=257)


@pytest.mark.parametrize("unit", ["the lazy dog ", "日本語", "a", "word" + " " * 500])
def test_a_long_text_starts_with_the_ids_of_the_whole(unit):
    field, text = TextField("text", length=16, vocab_size=262), unit * (100_000 // len(unit))
    field.load(field.fit([text[:2000]]))
    assert field.encode([text])[0].tolist() == field.tokenizer.encode(text).ids[:16]


def test_half_a_character_is_refused_with_its_row():
    with pytest.raises(ValueError, match=r"row 1: 'text' holds '\\ud83d', a lone surrogate"):
        fitted_and_encoded(TextField("text", length=3, vocab_size=257), ["😀", "\ud83d"])
