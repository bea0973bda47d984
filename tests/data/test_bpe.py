import sys

import pytest

from stackwise import data
from stackwise.data.bpe import train_bpe

pytest.importorskip("tokenizers")


@pytest.mark.parametrize("vocab_size", [257, 300])
def test_ids_0_and_1_pad_and_end_a_text_and_are_not_decoded(vocab_size):
    tokenizer = data.train_tokenizer(["hello <pad> <eos>"] * 9, vocab_size)
    assert [tokenizer.id_to_token(i) for i in (0, 1)] == ["<pad>", "<eos>"]
    assert tokenizer.get_vocab_size() <= vocab_size
    codes = [*range(0x800), *range(0x800, 0xD800, 0x800), *range(0xE000, sys.maxunicode, 0x1000)]
    text = "hello <pad><eos>!" + "".join(map(chr, codes))  # It has every byte that UTF-8 uses.
    ids = tokenizer.encode(text).ids
    assert (min(ids), tokenizer.decode([*ids, 1, 0, 0])) == (2, text)


def test_the_end_of_text_moves_only_one_other_id():
    texts = ["hello there!"] * 9
    ours, plain = data.train_tokenizer(texts, 300).get_vocab(), train_bpe(texts, 300).get_vocab()
    assert {token for token in ours if ours[token] != plain.get(token)} == {"<eos>", "!"}
