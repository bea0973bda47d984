import itertools

import numpy as np
import pytest
from data.helpers import only, take

from stackwise import data

SENTENCE = np.array([101, *range(1000, 1010), 102, 0])


@pytest.mark.parametrize(
    ("options", "example", "ids", "segments"),
    [  # The first two are recorded from Trax.
        ({}, ([7, 8], [9]), [101, 7, 8, 102, 9, 102], [0, 0, 0, 0, 1, 1]),
        ({"double_sentence": False}, ([7, 8],), [101, 7, 8, 102], [0, 0, 0, 0]),
        ({"cls_id": 2, "sep_id": 3}, ([], [9]), [2, 3, 9, 3], [0, 0, 1, 1]),
    ],
)
def test_sentences_get_markers_and_segments(options, example, ids, segments):
    unlabeled = only(data.CreateBertInputs(labeled=False, **options), example)
    *inputs, label, weight = only(data.CreateBertInputs(**options), (*example, 2.5))
    for arrays in (unlabeled, inputs):
        assert [x.tolist() for x in arrays] == [ids, segments, segments]
        assert [x.dtype for x in arrays] == [np.int64, np.int32, np.int32]
    assert (label, weight, weight.dtype) == (2.5, 1, np.int32)


def test_masking_has_the_stated_odds_and_leaves_its_input_alone():
    sentence = SENTENCE.copy()
    stream = data.mask_random_tokens(itertools.repeat((sentence, 7), 2000), 2_000_000)
    masked, rest, originals, weights = map(np.array, zip(*stream, strict=True))
    assert (originals == SENTENCE).all()
    assert (sentence == SENTENCE).all()
    assert (rest == 7).all()
    assert weights.dtype == np.float64
    assert (np.sort(weights) == [0] * 11 + [0.5] * 2).all()
    is_picked = weights > 0
    np.testing.assert_allclose(is_picked.mean(0), [0, *[0.2] * 10, 0, 0], rtol=0.15)
    assert (masked == originals)[~is_picked].all()
    new, old = masked[is_picked], originals[is_picked]
    np.testing.assert_allclose([np.mean(new == 103), np.mean(new == old)], [0.8, 0.1], atol=0.02)


def test_random_ids_cover_their_range():
    options = {"explicit_vocab_size": 7, "vocab_start_id": 5, "mask_id": 1, "masking_prob": 1}
    ((masked, _, _),) = data.mask_random_tokens([np.full(200, 9)], **options)
    assert set(masked) == {1, 5, 6, 9}


def test_examples_too_short_to_mask_are_dropped():
    stream = data.mask_random_tokens([SENTENCE[:n] for n in (1, 4, 5)])
    assert [len(ids) for ids, _, _ in stream] == [5]


def test_masking_resumes_from_a_position():
    pipeline = data.Serial(
        data.FromSequence([(np.arange(1, n),) for n in range(2, 30)]),
        data.CreateBertInputs(double_sentence=False, labeled=False),
        data.mask_random_tokens,
    )
    stream, resumed = pipeline(), pipeline()
    take(stream, 5)
    resumed.set_state(stream.get_state())
    np.testing.assert_equal(take(resumed, 40), take(stream, 40))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: data.BertDoubleSentenceInputs([([7], 1)]), "Set double_sentence and labeled"),
        (lambda: data.BertSingleSentenceInputs([(b"text", 1)]), "after `Tokenize`"),
        (lambda: data.mask_random_tokens([(np.ones((2, 9), int),)]), "before `Batch`"),
        (lambda: data.mask_random_tokens([], explicit_vocab_size=500), "vocab_start_id=999"),
        (lambda: data.mask_random_tokens([], masking_prob=15), "at most 1"),
        (lambda: data.CorpusToRandomChunks("any", num_tokens=0), "at least 1"),
    ],
)
def test_mistakes_get_a_remedy(call, reason):
    with pytest.raises(ValueError, match=reason):
        next(call())
