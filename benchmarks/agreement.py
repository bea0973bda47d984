"""The check that all contenders computed the same thing."""

from collections.abc import Iterable, Iterator

import numpy as np

from benchmarks.results import Sample
from benchmarks.workloads import WORKLOADS

# The first two losses check the model and one update. The last checks that the timed steps
# trained; by then rounding errors have grown, and dropout has had different masks. Keras scales
# Adam's epsilon differently, which moves the second loss of gpt-vocab by 5e-5.
_RELATIVE_TOLERANCES = {
    "first_losses": 1e-4,
    "last_loss": 5e-2,
    "tokens": 0.0,
    "perplexity": 1e-3,
    "distances": 1e-3,
}
_BFLOAT16_TOLERANCE = 2e-2


def disagreements(samples: Iterable[Sample]) -> Iterator[str]:
    """Describes each result that differs from the first of its workload, or is not finite."""
    references: dict[str, Sample] = {}
    for sample in samples:
        reference = references.setdefault(sample.workload, sample)
        for name, tolerance in _RELATIVE_TOLERANCES.items():
            is_random = name == "first_losses" and WORKLOADS[sample.workload].has_dropout
            if name not in sample.values or is_random:
                continue
            found, expected = sample.values[name], reference.values[name]
            if WORKLOADS[sample.workload].precision == "bfloat16":
                tolerance = max(tolerance, _BFLOAT16_TOLERANCE)
            if not np.allclose(found, expected, rtol=tolerance, atol=0):
                yield (
                    f"{sample.workload}: {name} is {found} for {sample.contender}, "
                    f"but {expected} for {reference.contender}."
                )
