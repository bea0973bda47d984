"""Counts of the examples read, with which a restarted run skips what it has seen."""

import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path

from stackwise.checkpoints.files import replacing
from stackwise.checkpoints.pickles import load_pickle
from stackwise.config import configurable
from stackwise.data.stages.pipelines import Stage
from stackwise.data.streams.positions import Example, StageState, Stream, run_stateful
from stackwise.errors import CheckpointError
from stackwise.storage import as_path

data_counters: dict[str, int] = {}  # By name, for the whole process, as in Trax.


def count_and_skip(generator: Stream, name: str) -> Iterator[Example]:
    """Yields the examples beyond the first `data_counters[name]`, and counts them there.

    The count is read anew for each example, so it may be restored after the stream has started.
    Streams with the same name share it.
    """

    def run(source: Iterator[Example], state: StageState) -> Iterator[Example]:
        for example in source:
            state["n_read"] += 1
            if state["n_read"] > data_counters.get(name, 0):
                data_counters[name] = state["n_read"]
                yield example

    return run_stateful(run, generator, kind="a count", state={"n_read": 0})


@configurable("trax.data")
def CountAndSkip(name: str) -> Stage:
    """The stage for `count_and_skip`."""
    return lambda stream: count_and_skip(stream, name)


def get_data_counters() -> dict[str, int]:
    """Returns a copy of the counts, which JSON can hold."""
    return dict(data_counters)


def set_data_counters(counters: Mapping[str, int]) -> None:
    """Replaces all the counts."""
    counters = _checked_copy(counters)  # The argument may be `data_counters` itself.
    data_counters.clear()
    data_counters.update(counters)


def save_data_counters(output_dir: str | os.PathLike[str], host_id: int | None = None) -> None:
    """Writes the counts to `data_counters<host_id>.pkl`, as Trax does. The default host is 0."""
    with replacing(_counters_file(output_dir, host_id)) as file:
        file.write_bytes(pickle.dumps(get_data_counters()))


def load_data_counters(output_dir: str | os.PathLike[str], host_id: int | None = None) -> None:
    """Replaces the counts with the saved ones, if there are any. Reading them runs no code."""
    if _counters_file(output_dir, host_id).exists():
        set_data_counters(read_data_counters(output_dir, host_id))


def read_data_counters(
    output_dir: str | os.PathLike[str], host_id: int | None = None
) -> dict[str, int]:
    """Returns the saved counts, or none if there is no file."""
    path = _counters_file(output_dir, host_id)
    if not path.exists():
        return {}
    try:
        return _checked_copy(load_pickle(path.read_bytes(), path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise CheckpointError(
            f"{path} does not hold data counters ({error}). Restore it from a copy, or delete it "
            "to read the data from its start."
        ) from error


def _checked_copy(counters: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(counters, Mapping) or not all(isinstance(n, int) for n in counters.values()):
        raise ValueError(f"Data counters must map names to integers; got {counters!r}.")
    return dict(counters)


def _counters_file(output_dir: str | os.PathLike[str], host_id: int | None) -> Path:
    return as_path(output_dir) / f"data_counters{host_id or 0}.pkl"
