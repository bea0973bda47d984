import numpy as np

from stackwise import data


def test_a_length_may_have_no_upper_limit():
    examples = [(np.ones(n),) for n in (4, 5, 10_000)]
    kept = data.FilterByLength(None, min_length=5)(iter(examples))
    assert [len(x) for (x,) in kept] == [5, 10_000]
