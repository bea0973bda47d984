"""Shows how the time and the memory to read a file grow when it is ten times larger, and
the time to read a table as large as MNIST."""

import gzip
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

from stackwise import data

N_ROWS = 100_000
READERS = {
    "text.txt": (data.text_inputs, "", "A line of text, of about the usual length.\n"),
    "table.csv": (lambda path: data.read_table(path, "x"), "x,label\n", '"Some, text",yes\n'),
    "table.jsonl.gz": (lambda path: data.read_table(path, "x"), "", '{"x": "Text", "y": 1}\n'),
}


def seconds(read: Callable[[Path], object], path: Path) -> float:
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def peak_megabytes(read: Callable[[Path], object], path: Path) -> float:
    """Counts what Python and NumPy allocate. Mapped files are the system's to page out."""
    tracemalloc.start()
    read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def time_a_wide_table(path: Path, n_rows: int = 60_000, n_columns: int = 784) -> None:
    generator = np.random.default_rng(0)
    with path.open("w") as file:
        file.write(",".join([*(f"pixel{i}" for i in range(n_columns)), "label"]) + "\n")
        for _ in range(n_rows):
            file.write(
                ",".join(map(str, generator.integers(256, size=n_columns + 1).tolist())) + "\n"
            )
    start = time.process_time()
    data.array_inputs(path)
    print(
        f"{n_rows:,} rows of {n_columns} numbers: {time.process_time() - start:.0f} s of CPU time"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, (read, header, row) in READERS.items():
            path, results = Path(folder, name), []
            for n_rows in (N_ROWS // 10, N_ROWS, 10 * N_ROWS):  # The first warms up.
                content = (header + row * n_rows).encode()
                path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
                results.append(
                    (min(seconds(read, path) for _ in range(2)), peak_megabytes(read, path))
                )
            _, (short, small), (long, large) = results
            print(f"{name:<15} {long / short:4.1f}x the time; {small:.2f} MB, then {large:.2f} MB")
        time_a_wide_table(Path(folder, "wide.csv"))


if __name__ == "__main__":
    main()
