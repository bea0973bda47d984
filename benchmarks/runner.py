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

from benchmarks.measures import FOLDER_VARIABLE
from benchmarks.results import Sample
from benchmarks.workloads import WORKLOADS

_ROOT = Path(__file__).parents[1]
_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu"}
_IN_TWO_PROCESSES = ("cached_start", "peak_memory")  # The first fills a folder for the second.
_LIBRARIES = ("jax", "optax", "flax", "equinox", "keras", "torch", "transformers", "numpy")


def schedule(
    workloads: Sequence[str], contenders: Sequence[str] | None, n_rounds: int
) -> Iterator[tuple[str, str]]:
    """Yields each process's workload and contender.

    Those that are compared run back to back, and take turns to go first, so that drift in the
    machine's speed affects them alike. The GEMM limit is measured whenever training is.
    """
    trained = [WORKLOADS[name] for name in workloads if WORKLOADS[name].measure == "training"]
    workloads = [*(workload.gemm for workload in trained), *workloads]
    for turn in range(n_rounds):
        for name in dict.fromkeys(workloads):
            workload = WORKLOADS[name]
            chosen = workload.choose(None if workload.measure == "gemm" else contenders)
            if chosen and (workload.is_repeated or turn == 0):
                first = turn % len(chosen)
                yield from ((name, contender) for contender in chosen[first:] + chosen[:first])


def measure(workload: str, contender: str) -> Sample:
    """Raises `subprocess.CalledProcessError` if the process fails."""
    command = [sys.executable, "-m", "benchmarks.worker", workload, contender]
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, "KERAS_BACKEND": "jax", FOLDER_VARIABLE: folder}
        variables["JAX_PLATFORMS"] = _PLATFORMS[WORKLOADS[workload].device]
        variables.pop("JAX_COMPILATION_CACHE_DIR", None)  # Earlier runs must not help.
        for _ in range(2 if WORKLOADS[workload].measure in _IN_TWO_PROCESSES else 1):
            process = subprocess.run(
                command, cwd=_ROOT, env=variables, capture_output=True, text=True, check=True
            )
    return Sample(workload, contender, json.loads(process.stdout.splitlines()[-1]))


def setting() -> dict[str, str]:
    """Describes the hardware and the installed libraries."""
    found = {"CPU": _processor(), "cores": str(n_cores()), "Python": platform.python_version()}
    if gpu := _gpu():
        found["GPU"] = gpu
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found


def n_cores() -> int | None:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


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


def _gpu() -> str:
    """Asks the driver, since JAX would reserve the card's memory in this process."""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        names = subprocess.check_output(command, stderr=subprocess.PIPE, text=True).splitlines()
        return ", ".join(dict.fromkeys(names))
    return ""
