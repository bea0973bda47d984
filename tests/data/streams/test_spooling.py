import functools
import re
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from data.helpers import written

from stackwise import data


@pytest.mark.parametrize(
    ("read", "name"), [(data.text_inputs, "a.txt"), (data.array_inputs, "a.csv")]
)
def test_memory_does_not_grow_with_the_file(read, name, tmp_path, monkeypatch):
    def peak(n_rows):
        path = written(tmp_path, name, "x,label\n" + "0.125,a\n0.25,b\n" * (n_rows // 2))
        tracemalloc.start()
        next(read(path).train_stream(1))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    monkeypatch.setattr("stackwise.data.streams.orders._LONGEST_LISTED_ORDER", 100)
    peak(5_000)  # The first call also imports and starts the backend.
    assert peak(50_000)[0] < peak(5_000)[0] + 100_000


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It stands in for a full disk.")
@pytest.mark.parametrize("read", [data.text_inputs, data.array_inputs])
@pytest.mark.parametrize("n_rows", [2, 5000])
def test_a_full_disk_names_the_folder(read, n_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", functools.partial(open, "/dev/full", "wb"))
    with pytest.raises(OSError, match=f"{re.escape(tempfile.gettempdir())} .*No space.*TMPDIR"):
        read(written(tmp_path, "a.csv", "x,label\n" + "1,a\n" * n_rows))
