"""Starts the processes, and notes the setting that they run in."""

import contextlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.measures import CACHE_VARIABLE
from benchmarks.results import Sample
from benchmarks.workloads import WORKLOADS

_ROOT = Path(__file__).parents[1]
_VARIABLES = {"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"}
_LIBRARIES = ("jax", "optax", "flax", "equinox", "keras", "torch", "numpy")


def schedule(
    workloads: Sequence[str], contenders: Sequence[str] | None, n_rounds: int
) -> Iterator[tuple[str, str]]:
    """Yields each process's workload and contender.

    Those that are compared run back to back, and take turns to go first, so that drift in the
    machine's speed affects them alike. The GEMM limit is measured whenever training is.
    """
    if any(WORKLOADS[name].measure == "training" for name in workloads):
        workloads = ["gemm", *workloads]
    for turn in range(n_rounds):
        for name in dict.fromkeys(workloads):
            workload = WORKLOADS[name]
            chosen = workload.choose(None if name == "gemm" else contenders)
            if chosen and (workload.is_repeated or turn == 0):
                first = turn % len(chosen)
                yield from ((name, contender) for contender in chosen[first:] + chosen[:first])


def measure(workload: str, contender: str) -> Sample:
    """Raises `subprocess.CalledProcessError` if the process fails."""
    command = [sys.executable, "-m", "benchmarks.worker", workload, contender]
    with tempfile.TemporaryDirectory() as cache:
        variables = {**os.environ, **_VARIABLES, CACHE_VARIABLE: cache}
        variables.pop("JAX_COMPILATION_CACHE_DIR", None)  # Earlier runs must not help.
        for _ in range(2 if WORKLOADS[workload].measure == "cached_start" else 1):
            process = subprocess.run(
                command, cwd=_ROOT, env=variables, capture_output=True, text=True, check=True
            )
    return Sample(workload, contender, json.loads(process.stdout.splitlines()[-1]))


def setting() -> dict[str, str]:
    """Describes the hardware and the installed libraries."""
    n_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    found = {"CPU": _processor(), "cores": str(n_cores), "Python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found


def revision() -> str:
    """Names the commit that is measured."""
    command = ["git", "describe", "--always", "--dirty"]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, cwd=_ROOT, stderr=subprocess.PIPE).decode().strip()
    return "unknown"


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
