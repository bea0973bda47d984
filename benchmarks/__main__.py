"""Measures Stackwise beside its peers on the CPU or a GPU, and reports on the targets.

It needs the extra `bench`. The tables go to standard output; results.json, report.md and chart.svg
go to the output folder. The exit status is 1 if a process failed or the contenders' results differ.
"""

import argparse
import importlib.util
import shlex
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import runner
from benchmarks.agreement import disagreements
from benchmarks.contenders import CONTENDERS
from benchmarks.report import report
from benchmarks.results import Results, Run
from benchmarks.workloads import WORKLOADS, workloads_on


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    jobs = list(
        runner.schedule(
            options.workloads or workloads_on(options.device), options.contenders, options.rounds
        )
    )
    if not jobs:
        parser.error("Nothing to measure: these contenders have no round in these workloads.")
    options.output.mkdir(parents=True, exist_ok=True)
    file = options.output / "results.json"

    if options.report:
        try:
            results, problems = Results.read(options.report), []
        except (OSError, ValueError) as error:
            parser.error(str(error))
        results.write(file)
    else:
        results, problems = _measure(jobs, f"python -m benchmarks {shlex.join(arguments)}", file)
    problems += disagreements(results.samples)

    text = "\n\n".join([*(f"**Failed.** {problem}" for problem in problems), report(results)])
    (options.output / "report.md").write_text(text + "\n")
    _draw(results, options.output, ("svg", "png") if options.png else ("svg",))
    print(text)
    for problem in problems:
        print(f"FAILED: {problem}", file=sys.stderr)
    return 1 if problems else 0


def _measure(jobs: list[tuple[str, str]], command: str, file: Path) -> tuple[Results, list[str]]:
    """Goes on after a failure, and writes the file as it goes, so that no result is lost."""
    run = Run(command.strip(), runner.revision(), runner.setting(), [])
    results, problems = Results([run]), []
    for number, (workload, contender) in enumerate(jobs, 1):
        print(
            f"[{number}/{len(jobs)}] {workload}, {contender}", end="", file=sys.stderr, flush=True
        )
        began = time.perf_counter()
        try:
            run.samples.append(runner.measure(workload, contender))
            print(f": {time.perf_counter() - began:.0f} s", file=sys.stderr)
        except subprocess.CalledProcessError as error:
            print(f": failed\n{error.stderr}", file=sys.stderr)
            problems.append(f"{workload}: {contender} ended with status {error.returncode}.")
        results.write(file)
    return results, problems


def _draw(results: Results, folder: Path, suffixes: tuple[str, ...]) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("There is no chart, as matplotlib is missing. Install `.[bench]`.", file=sys.stderr)
        return
    from benchmarks import chart

    for suffix in suffixes:
        chart.draw(results, folder / f"chart.{suffix}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "-w",
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        metavar="NAME",
        help="any of %(choices)s; by default all for the device",
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="by default cpu")
    parser.add_argument(
        "-c",
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        metavar="NAME",
        help="any of %(choices)s; by default those that a target needs. plain is Stackwise "
        "without its optimisations",
    )
    parser.add_argument(
        "-r", "--rounds", type=int, default=3, help="processes per figure; by default %(default)s"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("runs/benchmark"),
        metavar="FOLDER",
        help="by default %(default)s",
    )
    parser.add_argument("--png", action="store_true", help="also write chart.png")
    parser.add_argument(
        "--report",
        nargs="+",
        type=Path,
        metavar="JSON",
        help="measure nothing; merge these results, pooling their rounds, and report on them",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
