import itertools

import jax
import ml_dtypes
import numpy as np
import pytest
from data.helpers import take
from helpers import make_loop
from numpy.testing import assert_equal

from stackwise import data
from stackwise import layers as tl
from stackwise.checkpoints.packing import pack, unpack

TEXTS = [("ab" * (1 + i % 7) + str(i), str(i) * (1 + i % 3)) for i in range(40)]
IDS = [np.arange(2, 5 + i % 9) + i for i in range(30)]


def pairs():
    return [data.FromSequence(TEXTS), data.Tokenize(vocab_type="char")]


PIPELINES = {
    "buckets": lambda: data.Serial(
        pairs(),
        data.Shuffle(9),
        data.FilterByLength(14),
        data.AppendValue({0: [1]}),
        data.BucketByLength([6, 10], [4, 3, 2]),
        data.AddLossWeights(0),
    )(),
    "texts in the queue": lambda: data.Serial(
        data.FromSequence(TEXTS),
        data.Shuffle(4),
        data.Map(str),
        data.Filter(lambda x: "7" not in x),
    )(),
    "prefetch": lambda: data.Serial(
        pairs(), data.Shuffle(3), data.Prefetch(4), data.Batch(3), data.UnBatch(), data.Dup()
    )(),
    "spans": lambda: data.Serial(
        data.FromSequence(IDS), data.UniformlySeek("", 1, 2, 10), data.MLM(99, 4, 0.5, 1)
    )(),
    "mix": lambda: data.Parallel([data.FromSequence(x) for x in (IDS, TEXTS, "ab")], [2, 5, 3])(),
    "batcher": lambda: data.batcher(
        [data.Serial(pairs())] * 2, batch_size=2, bucket_length=4, batch_shuffle_size=3
    ).train_stream(1),
    "synthetic": lambda: data.sequence_copy_inputs(9, 2, 8, 4, 6, pad_to_multiple=2).train_stream(
        1
    ),
    "text": lambda: data.text_inputs(length=4, batch_size=2).train_stream(1),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("n_read", [0, 1, 53])
def test_a_new_stream_goes_on_where_the_old_one_stood(name, n_read):
    stream = PIPELINES[name]()
    take(stream, n_read)
    saved = pack(stream.get_state())
    expected = take(stream, 50)
    fresh = PIPELINES[name]()  # With other seeds, since the global generator has moved on.
    take(fresh, 2)
    fresh.set_state(unpack(saved))
    assert_equal(take(fresh, 50), expected)


def test_resuming_reads_nothing_again():
    class Counted(list):
        n_reads = 0

        def __getitem__(self, i):
            Counted.n_reads += 1
            return super().__getitem__(i)

    pipeline = data.Serial(data.FromSequence(Counted(IDS)), data.Shuffle(8), data.Batch(2))
    old, new = pipeline(), pipeline()
    take(old, 2000)
    Counted.n_reads = 0
    new.set_state(old.get_state())
    next(new)
    assert Counted.n_reads == 2


def test_a_generator_among_the_stages_ends_the_position():
    stream = data.Serial(data.FromSequence(IDS), lambda xs: (x for x in xs), data.Batch(2))()
    assert not hasattr(stream, "get_state")


def test_packing_keeps_types():
    arrays = [np.ones((2, 0)), np.array(["é", "bc"]), np.array([b"a", 1], object), np.array(2)]
    value = {
        1: (np.int8(3), b"\n", [None, 2**100, "x"]),
        "a": [*arrays, np.ones(2, ml_dtypes.bfloat16)],
    }
    assert repr(unpack(pack(value))) == repr(value)


X = np.random.default_rng(0).standard_normal((24, 3), np.float32)
EXAMPLES = [(x, np.int32(x[0] > 0)) for x in X]
BATCHES = list(data.batch(EXAMPLES, 4))


def loop_on(batches, folder):
    return make_loop(tl.Dense(2), batches, tl.CategoryCrossEntropy(), output_dir=folder)


def grain_batches():
    grain = pytest.importorskip("grain")
    return grain.MapDataset.source(BATCHES).shuffle(0).repeat()


def own_batches(queue_size=5):
    np.random.seed(0)
    return data.Serial(data.FromSequence(EXAMPLES), data.Shuffle(queue_size), data.Batch(4))()


@pytest.mark.parametrize("batches", [lambda: BATCHES, own_batches, grain_batches])
def test_a_loop_saves_the_position(batches, tmp_path, capsys):
    straight = loop_on(batches(), None)
    straight.run(12)
    loop_on(batches(), tmp_path).run(8)
    resumed = loop_on(batches(), tmp_path)
    resumed.run(4)
    assert_equal(jax.device_get(resumed.model.weights), jax.device_get(straight.model.weights))
    assert "cannot be restored" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("batches", "reason"),
    [
        (lambda: itertools.cycle(BATCHES), "its iterator has no `get_state`"),
        (lambda: own_batches(6), "the stream has changed: it was saved from a shuffle of 5, not"),
    ],
)
def test_a_loop_says_why_a_position_is_lost(batches, reason, tmp_path, capsys):
    loop_on(own_batches(), tmp_path).run(1)
    assert loop_on(batches(), tmp_path).step == 1
    assert f"position cannot be restored ({reason}" in capsys.readouterr().out
