import itertools

import numpy as np
import pytest
from data.helpers import take

from stackwise import data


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
