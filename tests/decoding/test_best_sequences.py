import numpy as np
from numpy.testing import assert_allclose, assert_equal

from stackwise import fastmath, models, shapes
from stackwise.decoding.beam_search import beam_search
from stackwise.decoding.best_sequences import best_sequences

SOURCE = np.int32([[3, 4, 2, 1], [5, 1, 0, 0], [2, 2, 1, 0]])


def test_it_finds_what_the_stepwise_search_does(monkeypatch):
    monkeypatch.setattr("stackwise.decoding.best_sequences._SHORTEST_CACHE", 3)
    model = models.Transformer(6, 9, 8, 8, 1, 1, 2, max_len=6, mode="eval")
    model.init(shapes.signature((SOURCE, SOURCE)), rng=fastmath.random.get_prng(0))
    ids, scores = best_sequences(model, SOURCE, n_beams=3, max_length=6, eos_id=2)
    (expected, expected_scores), *_ = beam_search(
        model.with_mode("predict"), SOURCE, 3, 3, eos_id=2, max_length=6, length_penalty=0
    )
    assert expected.shape[1] > 3  # So the caches had to grow.
    assert_equal(ids, np.pad(expected, [(0, 0), (0, 6 - expected.shape[1])]))
    assert_allclose(scores, expected_scores, rtol=1e-4)
    greedy, _ = best_sequences(model, SOURCE, n_beams=1, max_length=3, eos_id=2)
    assert not np.array_equal(greedy, ids[:, :3])
