import threading

import pytest
from data.helpers import take

from stackwise import data


def test_shuffle_keeps_every_example():
    shuffled = list(data.Shuffle(8)(range(100)))
    assert shuffled != sorted(shuffled) == list(range(100))


def test_prefetch_keeps_the_order_ends_and_passes_errors_on():
    assert list(data.Prefetch(3)([None, *range(20)])) == [None, *range(20)]
    stream = data.Prefetch()(1 / n for n in (1, 2, 0))
    assert take(stream, 2) == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_prefetch_reads_ahead_while_the_reader_is_busy():
    has_read_ahead = threading.Event()

    def source():
        yield from (0, 1)
        has_read_ahead.set()
        yield 2

    stream = data.Prefetch(2)(source())
    assert next(stream) == 0
    assert has_read_ahead.wait(60)
