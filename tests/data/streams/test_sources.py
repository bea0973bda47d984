import itertools

import numpy as np
import pytest
from data.helpers import take
from helpers import BATCH, X, make_loop
from numpy.testing import assert_array_equal

from stackwise import data
from stackwise import layers as tl


def test_each_pass_has_every_example_once_in_a_new_order():
    first, second = np.reshape(take(data.FromSequence(range(50))(), 100), (2, 50)).tolist()
    assert sorted(first) == sorted(second) == list(range(50))
    assert list(range(50)) != first != second


def test_an_iterable_repeats_as_arrays():
    stream = data.FromIterable([{"x": [1], "y": 2}, {"y": 4, "x": [3]}], ["x", "y"])()
    assert [(x.tolist(), int(y)) for x, y in itertools.islice(stream, 3)] == [
        ([1], 2),
        ([3], 4),
        ([1], 2),
    ]
    assert len(list(data.FromIterable(iter([(1,), (2,)]))())) == 2


@pytest.mark.slow
def test_a_pytorch_loader_gives_arrays_unless_its_axes_are_unclear():
    loader = pytest.importorskip("torch.utils.data").DataLoader
    x, y = next(data.FromIterable(loader([({"a": np.ones(3)}, 1)] * 2, 2))())
    assert (type(x["a"]), x["a"].shape, y.tolist()) == (np.ndarray, (2, 3), [1, 1])
    with pytest.raises(ValueError, match="batch axis is unclear"):
        next(data.FromIterable(loader([([1.0, 2.0], 1)] * 2, 2))())


class Sampler:
    """Like PyTorch's, it has one order until it is told of another epoch."""

    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(5))


class Loader:
    def __init__(self, **parts):
        vars(self).update(parts)
        (self._part,) = parts.values()

    def __iter__(self):
        return iter(self._part)


@pytest.mark.parametrize(
    "make_loader",
    [
        Sampler,
        lambda: Loader(sampler=Sampler()),
        lambda: Loader(batch_sampler=Loader(sampler=Sampler())),
        lambda: Loader(dataset=Loader(dataset=Sampler())),
    ],
)
@pytest.mark.parametrize("n_before", [0, 3, 5, 7])
def test_a_loader_is_told_each_epoch_also_after_resuming(make_loader, n_before):
    expected = np.concatenate([np.random.default_rng(epoch).permutation(5) for epoch in range(3)])
    first, second = (data.FromIterable(make_loader())() for _ in range(2))
    seen = take(first, n_before)
    take(second, 1)
    second.set_state(first.get_state())
    assert_array_equal(seen + take(second, 15 - n_before), expected)


def test_a_loop_resumes_a_loader_in_its_epoch(tmp_path):
    class Batches(Sampler):
        def __iter__(self):
            return ((X[i : i + 4], BATCH[1][:4], BATCH[2][:4]) for i in super().__iter__())

    make_loop(tl.Dense(2), Batches(), output_dir=tmp_path).run(6)
    task = make_loop(tl.Dense(2), Batches(), output_dir=tmp_path).tasks[0]
    i = np.random.default_rng(1).permutation(5)[2]  # The first batch only showed the shapes.
    assert_array_equal(task.next_batch()[0], X[i : i + 4])


@pytest.mark.slow
def test_a_distributed_sampler_gives_the_orders_of_a_plain_pytorch_loop():
    torch_data = pytest.importorskip("torch.utils.data")
    sampler = torch_data.DistributedSampler(range(8), 1, 0)
    loader = torch_data.DataLoader(
        range(8), batch_sampler=torch_data.BatchSampler(sampler, 2, False)
    )
    found, expected = take(data.FromIterable(loader)(), 12), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected += [batch.numpy() for batch in loader]
    assert_array_equal(found, expected)
