import numpy as np
import pytest
from chats import conversation, write_model

from stackwise import fastmath, interop
from stackwise.supervised.decoding import Chat


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), context=64)
    loaders = interop.from_pretrained, interop.load_tokenizer, interop.load_chat_template
    return [load(folder) for load in loaders]


def greedy_ids(parts, messages, n):
    """Takes a whole forward pass for each token."""
    model, tokenizer, template = parts
    ids = template.ids(messages, tokenizer, add_generation_prompt=True)
    weights = fastmath.nested_map(np.asarray, model.weights)
    with fastmath.use_backend("numpy"):
        for _ in range(n):
            ids.append(int(model(np.array([ids]), weights=weights)[0, -1].argmax()))
    return ids[-n:]


def test_answers_are_those_of_whole_passes_and_the_cache_is_kept(parts):
    _, tokenizer, template = parts
    chat = Chat(*parts, system="Fine.", max_tokens=4, temperature=0)
    first, second = chat.answer("Hello"), chat.answer("how are you?")
    assert chat.messages == conversation("Hello", first, "how are you?", second, system="Fine.")
    assert first == tokenizer.decode(greedy_ids(parts, chat.messages[:2], 4))
    assert second == tokenizer.decode(greedy_ids(parts, chat.messages[:4], 4))
    assert chat.was_cut
    first_prompt = template.ids(chat.messages[:2], tokenizer, add_generation_prompt=True)
    assert chat.cache.n_reused >= len(first_prompt)


@pytest.mark.parametrize("stop", ["<|im_end|>", "</s>"])
def test_an_answer_stops_at_the_end_of_the_turn_or_of_the_text(parts, stop, monkeypatch):
    ids = parts[1].encode(f"Fine é.{stop}Hello", add_special_tokens=False).ids
    monkeypatch.setattr("stackwise.decoding.chat.generate_stream", lambda *_, **__: np.c_[ids])
    chat = Chat(*parts)
    assert (chat.answer("Hello"), chat.was_cut) == ("Fine é.", False)


@pytest.mark.slow
def test_a_seed_repeats_and_an_unfinished_answer_is_forgotten(parts):
    one, other = (Chat(*parts, max_tokens=4, temperature=1.0, seed=1) for _ in range(2))
    assert one.answer("Hello") == other.answer("Hello")
    next(one.answer_stream("there"))
    assert one.messages == other.messages


def test_a_full_context_forgets_the_oldest_exchanges(parts):
    chat = Chat(*parts, system="Fine.", max_tokens=4, temperature=0)
    chat.messages += conversation("x" * 30, "y", "Hello", "there")
    with pytest.warns(UserWarning, match="context of 64 tokens is full.* the 2 oldest"):
        answer = chat.answer("you?")
    kept = conversation("Hello", "there", "you?", answer, system="Fine.")
    assert chat.messages == kept
    with pytest.raises(ValueError, match=r"context holds 64 with the answer\. Shorten"):
        chat.answer("x" * 64)
    assert chat.messages == kept


def test_an_answer_ends_with_the_context(parts):
    chat = Chat(*parts, temperature=0)
    chat.answer("x" * 52)
    assert chat.was_cut
