import pytest
from data.helpers import letters, take

from stackwise import data

GRADUAL = {"gradually_reweight": True}
REMAINDERS = {**GRADUAL, "use_remainders": True}


@pytest.mark.parametrize(
    ("counters", "options", "order"),
    [  # Recorded from Trax.
        ((2, 4, 9), {}, "abcabcbcbcccccc" * 2),
        ((9, 4, 2), {}, "abcabcababaaaaa" + "bcabcababaaaaaa"),
        ((0, 2, 1), {}, "bcb" + "cbb" * 2),
        ((2, 4, 9), {"reweight_by_minimum": True}, "abcbccc" * 2),
        ((0.25, 0.75), {"reweight_by_minimum": True}, "abbb" * 2),
        ((2, 4, 9), GRADUAL, "abccbcc" * 2),
        ((1, 2, 4, 8), GRADUAL, "abcddcddbcddcdd" * 2),
        ((2, 4, 9), REMAINDERS, "abccbccabbccccc" * 2),
        ((4, 9, 2), REMAINDERS, "cabbabbcaabbbbb" * 2),
        ((10**12, 2 * 10**12), REMAINDERS, "abbaaaa"),
    ],
)
def test_parallel_order(counters, options, order):
    mixed = data.Parallel(letters(len(counters)), counters, **options)()
    assert "".join(take(mixed, len(order))) == order


def test_parallel_hands_its_stream_to_every_source_and_ends_with_the_first():
    assert list(data.Parallel([iter, lambda text: text.upper() * 9])("ab")) == list("aAbB")
    assert list(data.Parallel([lambda _: "ab", lambda: "AB"])()) == list("aAbB")


@pytest.mark.parametrize("counters", [(1,), (0, 0), (1, -1), (1, 1.5)])
def test_parallel_refuses_unusable_counters(counters):
    with pytest.raises(ValueError, match="counter"):
        data.Parallel(letters(2), counters)
