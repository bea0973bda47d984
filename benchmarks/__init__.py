"""Measures Stackwise beside its peers. `python -m benchmarks --help` tells how."""
