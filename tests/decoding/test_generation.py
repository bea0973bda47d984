import gc
import weakref
from functools import partial

import jax
import numpy as np
import pytest
from decoding.helpers import running_sum
from helpers import with_random_weights
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import fastmath, models, shapes
from stackwise import layers as tl
from stackwise.fastmath import numpy as fnp
from stackwise.supervised import decoding
from stackwise.supervised.decoding import generate

PROMPT = np.array([[3, 1, 4], [2, 6, 0]], np.int32)
SIZES = {"d_model": 8, "d_ff": 8, "n_heads": 2, "max_len": 8}
ONE = {"vocab_size": 7, "n_layers": 1, **SIZES}
PAIR = {"input_vocab_size": 7, "n_encoder_layers": 1, "n_decoder_layers": 1, **SIZES}
REFORMER = {**ONE, "d_attention_key": 3, "d_attention_value": 2}
LOCAL = partial(tl.SelfAttention, chunk_len=2, n_chunks_before=1)


def convolving(mode):
    attention = tl.CausalAttention(8, 2, max_inference_length=4, use_dconv=True, mode=mode)
    mixers = [tl.CausalConv(8, mode=mode), tl.Residual(attention), tl.BatchNorm((0, 1), mode=mode)]
    return tl.Serial(tl.ShiftRight(mode=mode), tl.Embedding(7, 8), mixers, tl.Dense(7))


def sometimes_attending(mode):
    always = tl.Fn("Always", lambda x: fnp.sum(x * x) >= 0)
    attention = tl.Cond(always, tl.CausalAttention(8, 2, mode=mode))
    return tl.Serial(tl.ShiftRight(mode=mode), tl.Embedding(7, 8), tl.Dup(), attention, tl.Dense(7))


MODELS = {
    "TransformerLM": partial(models.TransformerLM, **ONE),
    "Transformer": partial(models.Transformer, **PAIR),
    "RNNLM": partial(models.RNNLM, 7, 8),
    "LSTMSeq2SeqAttn": partial(models.LSTMSeq2SeqAttn, 7, 7, 8, 1, 1),
    "ReZeroTransformer": partial(models.ReZeroTransformer, **PAIR),
    "LayerDrop": partial(models.LayerDropTransformerLM, **{**ONE, "n_layers": 2}),
    "Configurable": partial(
        models.ConfigurableTransformerLM, **ONE, attention_chunk_size=1, ff_use_sru=(1, 3)
    ),
    "ReformerLM": partial(models.ReformerLM, **REFORMER),
    "ReformerLM in chunks": partial(models.ReformerLM, **REFORMER, attention_type=LOCAL),
    "ReformerLM with LSH": partial(
        models.ReformerLM, **REFORMER, attention_type=tl.LSHSelfAttention
    ),
    "Reformer": partial(models.Reformer, **PAIR, exact_cross_attention=True),
    "convolving": convolving,
    "sometimes attending": sometimes_attending,
}


def randomised(model):
    return with_random_weights(model, (PROMPT, PROMPT) if model.n_in == 2 else PROMPT)


def following(logits, *layers, init_on="numpy"):
    """A model whose logits after id `i` are `logits[i]`."""
    table = np.float32(logits)
    embedding = tl.Embedding(*table.shape, kernel_initializer=lambda *_: table)
    model = tl.Serial(tl.ShiftRight(), embedding, layers)
    with fastmath.use_backend(init_on):
        model.init(shapes.ShapeDtype((1, 8), np.int32))
    return model


def counting(calls):
    return tl.Fn("Count", lambda x: calls.append(fastmath.backend_name()) or x)


def check_greedy(model, prompt=PROMPT, n=5):
    ids = generate(model, prompt, max_new_tokens=n, temperature=0)
    with fastmath.use_backend("numpy"):
        whole = model.with_mode("eval")
        if model.n_in == 2:
            logits = whole((prompt, ids))[0]
        else:
            logits = whole(np.concatenate([prompt, ids], axis=1))[:, prompt.shape[1] :]
    assert (type(ids), ids.dtype, ids.shape) == (np.ndarray, np.int32, (len(prompt), n))
    assert_array_equal(ids, logits.argmax(-1))


@pytest.mark.parametrize("mode", ["train", "predict"])
@pytest.mark.parametrize("name", MODELS)
def test_greedy_ids_are_those_of_a_whole_forward_pass(name, mode, on_numpy):
    check_greedy(randomised(MODELS[name](mode=mode)))


@pytest.mark.parametrize(
    "name",
    ["TransformerLM", "Transformer", "RNNLM", "Reformer", "convolving", "sometimes attending"],
)
def test_so_are_compiled_ones(name):
    check_greedy(randomised(MODELS[name](mode="train")))


@pytest.mark.slow
def test_so_are_those_on_tensorflow(on_tensorflow):
    check_greedy(randomised(MODELS["TransformerLM"](mode="eval")))


@pytest.mark.parametrize(("length", "n"), [(0, 1), (0, 8), (1, 1)])
def test_prompts_and_results_may_be_short(length, n, on_numpy):
    check_greedy(randomised(MODELS["TransformerLM"]()), PROMPT[:, :length], n)


def test_a_model_in_mid_sequence_starts_anew_and_stays_as_it_was(on_numpy):
    model = randomised(MODELS["Transformer"](mode="predict"))
    model((PROMPT[::-1], PROMPT))
    before = jax.tree.leaves((model.weights, model.state))
    check_greedy(model)
    after = jax.tree.leaves((model.weights, model.state))
    assert all(old is new for old, new in zip(before, after, strict=True))


def test_caches_fit_the_request_and_the_prompt_takes_one_pass(on_numpy):
    seen = []

    class Watched(tl.DotProductCausalAttention):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            seen.extend([(outputs.shape[1], self.state[0].shape[1])] if self.state else [])
            return outputs

    model = following(np.eye(7), tl.Select([0, 0, 0]), Watched())
    generate(model, [[1] * 2100], max_new_tokens=2)
    assert seen[-3:] == [(2100, 2102), (1, 2102), (1, 2102)]


@pytest.mark.parametrize("memory", [6, 64], ids=["sliding", "roomy"])
def test_hashing_attention_chooses_the_keys_of_its_own_memory(memory, on_numpy):
    lsh = partial(tl.LSHSelfAttention, chunk_len=2, predict_mem_len=memory, predict_drop_len=2)
    model = randomised(models.ReformerLM(**REFORMER | {"max_len": 32}, attention_type=lsh))
    view = model.with_mode("predict")
    expected = decoding.autoregressive_sample(view, PROMPT, 2, 0.0, eos_id=-1, max_length=24)
    assert_array_equal(generate(model, PROMPT, max_new_tokens=24, temperature=0), expected)


def test_the_encoder_runs_once_however_many_ids_follow(on_numpy):
    def n_encodings(max_new_tokens):
        calls.clear()
        generate(model, PROMPT, max_new_tokens=max_new_tokens)
        return len(calls)

    calls = []
    encoder = [tl.Embedding(7, 7), counting(calls), tl.Mean(axis=1, keepdims=True)]
    model = randomised(tl.Serial(tl.Parallel(encoder, tl.Embedding(7, 7)), tl.Add()))
    assert n_encodings(3) == n_encodings(9)
    with fastmath.use_backend("jax"):
        n_encodings(3)
    assert calls.count("jax") == 1  # Not traced again for the loop's body.


def test_draws_follow_the_tempered_distribution_and_the_seed():
    p = np.array([0.1, 0.0, 0.3, 0.6])
    model = following([[np.log(x) if x else -np.inf for x in p]] * 4)
    draw = partial(generate, model, np.zeros((100, 0)), max_new_tokens=100)
    for temperature in 1.0, 0.5:
        ids, expected = draw(seed=1, temperature=temperature), p ** (1 / temperature)
        for sample in ids, ids[:10], ids[:, :10]:  # Neither rows nor steps share their noise.
            shares = np.bincount(sample.ravel(), minlength=4) / sample.size
            assert_allclose(shares, expected / expected.sum(), atol=2 / np.sqrt(sample.size))
    assert_array_equal(draw(seed=2**32 - 1), draw(seed=2**32 - 1))
    assert (draw(seed=1) != draw(seed=2)).any()
    assert (draw() != draw()).any()


def test_it_stops_once_every_row_has_ended():
    count_up = partial(generate, following(np.roll(np.eye(7), 1, axis=1)), temperature=0)
    ids = count_up([[4], [2]], max_new_tokens=9, eos_id=5)
    assert ids.tolist() == [[5, 0, 0], [3, 4, 5]]
    assert count_up([[4], [2]], max_new_tokens=9, eos_id=0).shape == (2, 5)
    assert count_up([[4], [2]], max_new_tokens=0).shape == (2, 0)
    with fastmath.use_backend("numpy"):
        assert count_up([[]], max_new_tokens=2, start_id=3).tolist() == [[4, 5]]


def test_other_values_weights_and_views_need_no_compilation():
    calls = []
    model = following(np.eye(7), counting(calls))
    generate(model, PROMPT, max_new_tokens=2, seed=0)
    n_traced = calls.count("jax")
    model.weights = jax.tree.map(lambda table: 99 * np.roll(table, 1, axis=1), model.weights)
    options = {"seed": 1, "temperature": 0.5, "eos_id": 6, "start_id": 2}
    ids = generate(model.with_mode("eval"), PROMPT[::-1], max_new_tokens=2, **options)
    assert ids.tolist() == [[1, 2], [5, 6]]
    assert calls.count("jax") == n_traced > 0


def test_new_state_that_is_no_cache_is_used():
    class Offset(tl.Layer):
        def __init__(self, mode):
            super().__init__()
            self.mode = mode

        def forward(self, x):
            return x + self.state

    offset = Offset("train")
    model = tl.Serial(following(np.eye(7)), offset)
    for favourite in 2, 5:
        offset.state = 9 * np.eye(7, dtype=np.float32)[favourite]
        assert generate(model, [[]], max_new_tokens=1, temperature=0) == favourite


def test_traxs_sampling_compiles_again_only_for_a_changed_layer():
    class Rolling(tl.Layer):
        shift = 0

        def forward(self, x):
            calls.append(x.shape)
            return fnp.roll(x, self.shift, axis=-1)

    def sample():
        view = model.with_mode("predict")
        return decoding.autoregressive_sample(view, temperature=0, max_length=2).tolist()

    calls, rolling = [], Rolling()
    model = following(np.eye(7), rolling)
    calls.clear()
    assert (sample(), sample(), len(calls)) == ([[0, 0]], [[0, 0]], 1)
    rolling.shift = 2
    assert sample() == [[2, 4]]


@pytest.mark.parametrize("is_reversible", [False, True])
def test_no_model_is_kept_alive(is_reversible):
    model = randomised(MODELS["ReformerLM"]()) if is_reversible else following(np.eye(7))
    generate(model, PROMPT, max_new_tokens=2)
    decoding.autoregressive_sample(model.with_mode("predict"), max_length=1)
    references = [weakref.ref(x) for x in (model, *jax.tree.leaves(model.weights))]
    del model
    for _ in range(3):  # Each collection may drop a cache entry that holds the next.
        gc.collect()
    assert not any(reference() is not None for reference in references)


def test_going_beyond_max_len_is_refused():
    model = randomised(models.TransformerLM(**ONE | {"max_len": 20}))
    with pytest.raises(tl.LayerError, match=r"(?s)max_len=20.*21 positions.*max_new_tokens=18"):
        generate(model, PROMPT, max_new_tokens=18)


@pytest.mark.parametrize("row", [[0, np.nan, 0, 0], [0, np.inf, 0, 0], [-np.inf] * 4])
def test_unusable_logits_are_refused_unless_their_row_has_ended(row, on_numpy):
    model = following([row, [0, 0, 1, 0], [0, 0, 0, 1], [1, 0, 0, 0]])
    with pytest.raises(ValueError, match="NaN or infinite logits for new token 2"):
        generate(model, [[3]], max_new_tokens=9, temperature=0)
    ids = generate(model, [[3], [1]], max_new_tokens=9, temperature=0, eos_id=0)
    assert ids.tolist() == [[0, 0, 0], [2, 3, 0]]


def test_a_model_without_the_caches_that_it_needs_is_refused(on_numpy):
    model = following(np.zeros((7, 7)), running_sum())
    generate(model, PROMPT, max_new_tokens=2)  # With these weights it does no harm.
    model.weights = ((), np.eye(7, dtype=np.float32), ())
    with pytest.raises(ValueError, match="cannot predict step by step"):
        generate(model, PROMPT, max_new_tokens=2)


def test_a_layer_that_needs_jax_is_tried_there():
    model = following(
        np.eye(7), tl.Fn("FavourFive", lambda x: x.at[..., 5].set(9.0)), init_on="jax"
    )
    assert generate(model, [[1]], max_new_tokens=1, temperature=0) == 5


def test_a_growing_cache_is_refused(on_numpy):
    class Growing(tl.Layer):
        def forward(self, x):
            self.state = fnp.concatenate([*self.state, x], axis=1)[None]
            return x

    with pytest.raises(ValueError, match="changes shape"):
        generate(following(np.eye(7), Growing()), PROMPT, max_new_tokens=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt", [1, 2]),
        ("prompt", [[1.5]]),
        ("prompt", [[-1]]),
        ("max_new_tokens", -1),
        ("max_new_tokens", 2.0),
        ("temperature", -1),
        ("temperature", np.nan),
        ("seed", 2**32),
        ("eos_id", [1, 2]),
        ("start_id", None),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        generate(tl.Relu(), **{"prompt": PROMPT, "max_new_tokens": 1, name: value})


def test_a_model_must_be_initialised_and_give_logits(on_numpy):
    with pytest.raises(tl.LayerError, match="not been initialised"):
        generate(models.TransformerLM(**ONE), PROMPT, max_new_tokens=1)
    with pytest.raises(ValueError, match="first output must be logits"):
        generate(following(np.eye(7), tl.Mean(axis=1)), PROMPT, max_new_tokens=1)


@pytest.mark.parametrize("name", ["TransformerLM", "RNNLM"])
def test_unequal_prompts_are_continued_as_each_would_be_alone(name):
    model, prompts = MODELS[name](), [[3, 1, 4], [], [2]]
    model.init(shapes.signature(PROMPT))
    options = {"max_new_tokens": 4, "temperature": 0}
    alone = [generate(model, [prompt], **options)[0].tolist() for prompt in prompts]
    assert generate(model, prompts, **options).tolist() == alone
    eos = alone[1][1]
    ended = [row[: row.index(eos) + 1] if eos in row else row for row in alone]
    padded = [row + [0] * (max(map(len, ended)) - len(row)) for row in ended]
    assert generate(model, prompts, eos_id=eos, **options).tolist() == padded


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_k": 3}, [1, 0, 4, 2]),
        ({"top_p": 0.7}, [0, 0, 4, 2]),
        ({"top_k": 2, "top_p": 0.6}, [0, 0, 1, 0]),
        ({"top_p": 0.8, "temperature": 0.5}, [0, 0, 16, 4]),
    ],
)
def test_top_k_and_top_p_draw_among_the_likeliest(options, expected):
    logits = np.log(np.float32([1, 0.5, 4, 2]))
    model = tl.Fn("Fixed", lambda ids: fnp.broadcast_to(logits, (*ids.shape, 4)))
    ids = generate(model, np.zeros((1000, 0), int), max_new_tokens=4, seed=0, **options)
    shares = np.bincount(ids.ravel(), minlength=4) / ids.size
    assert_allclose(shares, np.divide(expected, sum(expected)), atol=0.025)
    assert_array_equal(shares == 0, np.equal(expected, 0))


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:, :0]])
def test_a_stream_yields_what_generate_returns(prompt):
    model, options = MODELS["TransformerLM"](), {"max_new_tokens": 4, "seed": 1, "eos_id": 2}
    model.init(shapes.signature(PROMPT))
    columns = list(decoding.generate_stream(model, prompt, **options))
    assert_array_equal(np.transpose(columns), generate(model, prompt, **options))
