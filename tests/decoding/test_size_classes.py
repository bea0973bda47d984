"""One program for many requests, and a cache between them, against whole forward passes."""

import numpy as np
import pytest
from helpers import with_random_weights
from numpy.testing import assert_array_equal

from stackwise import fastmath, models
from stackwise import layers as tl
from stackwise.decoding.size_classes import capacity_for
from stackwise.errors import LayerError
from stackwise.supervised.decoding import PromptCache, generate, generate_stream

MAX_LEN = 29  # No multiple of a chunk, so that the last must start early.
IDS = np.random.default_rng(0).integers(0, 11, (2, MAX_LEN), np.int32)
SIZES = {"d_model": 8, "d_ff": 8, "n_layers": 1, "n_heads": 2, "max_len": MAX_LEN}


def llama():
    return with_random_weights(models.Llama(11, **SIZES, n_kv_heads=1), IDS)


def greedy(model, prompt, n):
    """Continues with a whole forward pass for each id, with NumPy."""
    ids = prompt
    with fastmath.use_backend("numpy"):
        for _ in range(n):
            ids = np.concatenate([ids, model(ids)[:, -1:].argmax(-1)], axis=1)
    return ids[:, prompt.shape[1] :]


def continued(model, prompt, n, **options):
    return generate(model, prompt, max_new_tokens=n, temperature=0, **options)


@pytest.mark.parametrize("build", [models.Llama, models.GPT2])
def test_one_program_serves_prompts_of_every_length(build):
    traces = []
    count = tl.Fn("Count", lambda x: traces.append(fastmath.backend_name()) or x)
    model = build(11, **SIZES, ff_activation=lambda: count)
    with_random_weights(model, IDS)
    continued(model, IDS[:, :16], 2)
    for length in (15, 16, 17, 24, 25, 26, MAX_LEN - 1):
        expected = greedy(model, IDS[:, :length], 2)
        traces.clear()
        assert_array_equal(continued(model, IDS[:, :length], 2), expected)
        assert "jax" not in traces
    assert_array_equal(continued(model, IDS[:, :1], 3), greedy(model, IDS[:, :1], 3))
    with pytest.raises(LayerError, match="max_len=29"):
        continued(model, IDS, 2)


def test_size_classes_are_powers_of_two_and_never_small():
    view = with_random_weights(models.Llama(11, **SIZES | {"max_len": 3000}), IDS).with_mode(
        "predict"
    )
    requests = [(1, 3), (1, 513), (1, 2049), (1, 3001), (64, 3), (64, 9)]
    assert [capacity_for(view, *each) for each in requests] == [512, 1024, 3000, None, 8, 16]
    assert capacity_for(models.RNNLM(11, 8).with_mode("predict"), 1, 3) is None


def test_a_conversation_reads_only_what_is_new():
    model, cache = llama(), PromptCache()
    prompt, n_read = IDS[:, :5], 0
    for turn in range(3):
        reply = continued(model, prompt, 3, cache=cache)
        assert_array_equal(reply, greedy(model, prompt, 3))
        assert cache.n_reused == n_read
        n_read = prompt.shape[1] + 2  # The last id that was drawn has not been fed.
        prompt = np.concatenate([prompt, reply, IDS[:, 5 + turn : 10 + turn]], axis=1)


def test_a_cache_is_reused_up_to_the_first_id_that_differs():
    model, cache = llama(), PromptCache()
    edited = IDS[:, :20].copy()
    edited[1, 7] = (edited[1, 7] + 1) % 11
    for prompt, n_reused in [(IDS[:, :20], 0), (edited, 7), (edited[:, :4], 3), (IDS[:1, :9], 0)]:
        assert_array_equal(continued(model, prompt, 4, cache=cache), greedy(model, prompt, 4))
        assert cache.n_reused == n_reused


def test_a_cache_follows_an_edit_in_place():
    model, cache, prompt = llama(), PromptCache(), IDS[:, :12]
    model.weights = fastmath.nested_map(np.array, model.weights)
    table = fastmath.tree_leaves(model.weights)[0]
    for factor, n_reused in [(1, 0), (1, 11), (-1, 0)]:
        table *= factor
        assert_array_equal(continued(model, prompt, 4, cache=cache), greedy(model, prompt, 4))
        assert cache.n_reused == n_reused


def test_a_cache_follows_a_change_of_the_model():
    model, cache, prompt = llama(), PromptCache(), IDS[:, :12]
    continued(model, prompt, 4, cache=cache)

    def new_weights():
        model.weights = fastmath.nested_map(np.negative, model.weights)

    def new_base():
        for layer in tl.find_layers(model, tl.RotaryPositions).values():
            layer._base = 2.0

    for change in (new_weights, new_base):
        change()
        assert_array_equal(continued(model, prompt, 4, cache=cache), greedy(model, prompt, 4))
        assert cache.n_reused == 0


def test_a_stream_that_is_left_early_leaves_its_cache_usable():
    model, cache, prompt = llama(), PromptCache(), IDS[:, :9]
    expected = greedy(model, prompt, 6)
    stream = generate_stream(model, prompt, max_new_tokens=6, temperature=0, cache=cache)
    longer = np.column_stack([prompt, next(stream), next(stream)])
    assert_array_equal(continued(model, longer, 4, cache=cache), expected[:, 2:])
    assert cache.n_reused == 10
    with pytest.raises(ValueError, match="Another call has used this stream's `PromptCache`"):
        next(stream)


def test_decoding_uses_up_none_of_the_models_own_arrays():
    model = tl.Serial(tl.ShiftRight(), tl.Embedding(11, 8), tl.BatchNorm((0, 1)), tl.Dense(11))
    model.init(IDS)
    arrays = fastmath.tree_leaves((model.weights, model.state))
    list(generate_stream(model, IDS[:, :3], max_new_tokens=3, cache=PromptCache()))
    assert not any(x.is_deleted() for x in arrays if hasattr(x, "is_deleted"))
