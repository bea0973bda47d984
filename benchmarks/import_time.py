"""Compares the time to import Stackwise's layers with that to import JAX, in fresh processes."""

import statistics
import subprocess
import sys

STATEMENTS = ["import jax", "from stackwise import layers", "import jax, stackwise.layers"]
N_ROUNDS = 15


def seconds(statement: str) -> float:
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def main() -> None:
    # Interleaved, so that drift in the machine's speed affects every statement alike.
    rounds = [[seconds(statement) for statement in STATEMENTS] for _ in range(N_ROUNDS)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for statement, median in zip(STATEMENTS, medians, strict=True):
        print(f"{statement:<30} {median:.3f} s  {median / medians[0]:.2f}x")


if __name__ == "__main__":
    main()
