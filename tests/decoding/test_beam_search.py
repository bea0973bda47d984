import itertools

import numpy as np
import pytest
from decoding.helpers import PROMPT, greedy, language_model
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import layers as tl
from stackwise import models, shapes
from stackwise.supervised import decoding


def every_continuation(model, prompt, eos_id, max_length, length_penalty):
    """Scores each possible continuation of one prompt with a whole forward pass; best first."""
    rows = np.array([(*prompt, *ids) for ids in itertools.product(range(3), repeat=max_length)])
    log_probs = np.asarray(tl.log_softmax(model(rows)))
    picked = np.take_along_axis(log_probs, rows[..., None], -1)[:, len(prompt) :, 0]
    scores = {}
    for ids, terms in zip(rows[:, len(prompt) :].tolist(), picked, strict=True):
        length = ids.index(eos_id) + 1 if eos_id in ids else max_length
        scores[tuple(ids[:length])] = terms[:length].sum()
    return sorted(scores.items(), key=lambda item: -item[1] / len(item[0]) ** length_penalty)


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("make_model", [language_model, lambda n: models.GRULM(n, 8, mode="eval")])
def test_a_wide_beam_ranks_every_continuation_of_every_row(make_model, length_penalty):
    model, prompts = make_model(3), np.array([[0, 2], [2, 1]], np.int32)
    model.init(shapes.signature(prompts))
    beams = decoding.beam_search(
        model.with_mode("predict"), prompts, 2, 99, 0, 1, 3, length_penalty=length_penalty
    )
    for row, prompt in enumerate(prompts):
        expected = every_continuation(model, prompt, 1, 3, length_penalty)
        for (ids, score), (best_ids, best_score) in zip(beams, expected, strict=True):
            assert ids[row].tolist() == [*best_ids, *[0] * (ids.shape[1] - len(best_ids))]
            assert_allclose(score[row], best_score, atol=1e-4)


def test_one_beam_is_greedy_and_a_search_can_be_repeated():
    view = language_model().with_mode("predict")
    for _ in range(2):
        [(ids, _)] = decoding.beam_search(view, PROMPT, 2, n_beams=1, eos_id=-1, max_length=5)
        assert_array_equal(ids, greedy(view))


def test_a_search_ends_once_every_beam_has():
    always_eos = tl.Embedding(3, 3, kernel_initializer=lambda *_: np.float32([[1, 9, 0]] * 3))
    always_eos.init(shapes.signature(PROMPT))
    beams = decoding.beam_search(always_eos, max_length=10**9)
    assert [ids.tolist() for ids, _ in beams] == [[[1]], [[0, 1]]]
