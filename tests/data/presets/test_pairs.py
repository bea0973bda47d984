import numpy as np
import pytest
from data.helpers import take
from numpy.testing import assert_equal

from stackwise import data

pytest.importorskip("tokenizers")

SEQUENCES = [{"source": "Ab " * (i % 9) + str(i), "target": f"{i}!"} for i in range(60)]
GROUPS = [{"text": f"topic{i % 6} case{i}", "label": i % 6} for i in range(120)]
PAIRS = [{"a": f"first{i}", "b": f"second{i}", "same": i % 3 > 0} for i in range(90)]
PRESETS = {
    "sequences": lambda: data.seq2seq_inputs(SEQUENCES, batch_size=4, seed=0),
    "groups": lambda: data.matching_inputs(GROUPS, batch_size=4, seed=0),
    "pairs": lambda: data.matching_inputs(
        PAIRS, input_columns=["a", "b"], label_column="same", batch_size=4, seed=0
    ),
}


def texts(inputs, ids):
    return [inputs.tokenizer.decode(row[row > 1].tolist()).strip() for row in ids]


def test_sequences_come_whole_in_buckets():
    inputs, seen, lengths = PRESETS["sequences"](), {}, set()
    for sources, targets, weights in take(
        inputs.train_stream(1), -(-len(inputs.examples.training) // 4)
    ):
        assert_equal(weights, targets != 0)
        assert_equal([(x == 1).sum(axis=1) for x in (sources, targets)], np.ones((2, 4)))
        lengths.add(sources.shape[1])
        decoded = (x["prediction"] for x in inputs.decode(targets))
        seen |= dict(zip(texts(inputs, sources), decoded, strict=True))
    assert lengths == {16, 32}
    assert len(seen) == len(inputs.examples.training)
    assert seen.items() <= {(row["source"], row["target"]) for row in SEQUENCES}


def test_a_cut_sequence_is_named():
    with pytest.warns(UserWarning, match="'source' are cut at length=8"):
        take(data.seq2seq_inputs(SEQUENCES, length=8).train_stream(1), 1)


def test_a_batch_pairs_two_texts_of_each_of_its_groups():
    inputs = PRESETS["groups"]()
    held_out = {values[0][0] for values, _ in inputs.examples.others}
    for batch in take(inputs.train_stream(1), 30):
        firsts, seconds = ([x.split() for x in texts(inputs, ids)] for ids in batch)
        assert len({topic for topic, _ in firsts}) == 4
        assert all(a[0] == b[0] and a[1] != b[1] for a, b in zip(firsts, seconds, strict=True))
        assert not held_out & set(map(" ".join, firsts + seconds))


def test_only_matching_pairs_are_trained_on_and_the_others_are_counted():
    inputs = PRESETS["pairs"]()
    matching = {(row["a"], row["b"]) for row in PAIRS if row["same"]}
    for firsts, seconds in take(inputs.train_stream(1), 20):
        assert set(zip(texts(inputs, firsts), texts(inputs, seconds), strict=True)) <= matching
    n_others = sum(not values[-1] for values, _ in inputs.examples.training)
    assert f"{n_others} pairs do not match" in inputs.examples.describe()


def test_a_column_that_may_mark_the_matches_is_not_passed_over():
    with pytest.raises(ValueError, match="pass --label-column 'same'"):
        data.matching_inputs(PAIRS, input_columns=["a", "b"])
    inputs = data.matching_inputs(PAIRS, input_columns=["a", "b"], label_column="")
    assert inputs.examples.epoch()[0] == len(inputs.examples.training)


@pytest.mark.parametrize("name", PRESETS)
def test_a_stream_goes_on_from_its_position(name):
    stream, resumed = (PRESETS[name]().train_stream(1) for _ in range(2))
    take(stream, 7)
    resumed.set_state(stream.get_state())
    assert_equal(take(resumed, 20), take(stream, 20))
