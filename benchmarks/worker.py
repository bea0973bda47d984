"""One measurement, in a process of its own: `python -m benchmarks.worker WORKLOAD CONTENDER`."""

import contextlib
import json
import sys

import stackwise


def main(workload_name: str, contender_name: str) -> None:
    stackwise.tune_allocator()  # For every contender, and before anything heavy is imported.

    from benchmarks import measures
    from benchmarks.contenders import import_contender
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS[workload_name]
    with contextlib.redirect_stdout(sys.stderr):
        values = getattr(measures, workload.measure)(import_contender(contender_name), workload)
    print(json.dumps(values))


if __name__ == "__main__":
    main(*sys.argv[1:])
