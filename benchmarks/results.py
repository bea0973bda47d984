"""Raw measurements, their file, and their summaries."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import WORKLOADS


class Summary(NamedTuple):
    """One value over the rounds."""

    median: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Sample:
    """What one process measured."""

    workload: str
    contender: str
    values: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Run:
    """One invocation. `setting` holds the hardware and the versions of the libraries."""

    command: str
    revision: str
    setting: dict[str, str]
    samples: list[Sample]

    def values(self, workload: str, contender: str, name: str) -> list[Any]:
        chosen = (s for s in self.samples if (s.workload, s.contender) == (workload, contender))
        return [sample.values[name] for sample in chosen if name in sample.values]


@dataclasses.dataclass(frozen=True)
class Results:
    """Invocations in one setting, whose rounds are pooled."""

    runs: Sequence[Run]

    def __post_init__(self) -> None:
        for name in {name for run in self.runs for name in run.setting}:
            found = {run.setting[name] for run in self.runs if name in run.setting}
            if len(found) > 1:
                raise ValueError(
                    f"These results differ in {name} ({' and '.join(sorted(found))}), so their "
                    "times cannot be compared. Report them separately."
                )

    @classmethod
    def read(cls, paths: Sequence[Path]) -> "Results":
        """Merges files. An invocation that is in several of them counts once."""
        runs: list[Run] = []
        for path in paths:
            for fields in json.loads(path.read_text())["runs"]:
                run = Run(**{**fields, "samples": [Sample(**s) for s in fields["samples"]]})
                if run not in runs:
                    runs.append(run)
        return cls(runs)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    @property
    def samples(self) -> list[Sample]:
        return [sample for run in self.runs for sample in run.samples]

    def summary(self, workload: str, contender: str, name: str) -> Summary | None:
        """Returns None for what was not measured.

        The name `gemm_share` gives a step's rate of arithmetic over its own invocation's limit.
        """
        if name == "gemm_share":
            values = [x for run in self.runs for x in _gemm_shares(run, workload, contender)]
        else:
            values = [x for run in self.runs for x in run.values(workload, contender, name)]
        return Summary(statistics.median(values), min(values), max(values)) if values else None


def _gemm_shares(run: Run, workload: str, contender: str) -> list[float]:
    limits, steps = (
        run.values(WORKLOADS[workload].gemm, "jax", "flops"),
        run.values(workload, contender, "step"),
    )
    flops = WORKLOADS[workload].flops_per_step
    return [flops / seconds / max(limits) for seconds in steps] if limits else []
