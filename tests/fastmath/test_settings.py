from concurrent.futures import ThreadPoolExecutor

import pytest

from stackwise import fastmath
from stackwise.fastmath import settings


def current():
    return settings.optimizations_are_on(), settings.declared_transformations()


def test_a_block_holds_for_one_thread_and_ends_with_an_exception():
    seen = []

    def fail():
        with settings.without_optimizations(), settings.under("vmap"), ThreadPoolExecutor() as pool:
            seen.extend([current(), pool.submit(current).result()])
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert [*seen, current()] == [(False, ("vmap",)), (True, ()), (True, ())]


def test_a_block_without_optimizations_leaves_the_switch_of_the_process_alone():
    with settings.without_optimizations():
        fastmath.set_optimizations(False)
    assert not settings.optimizations_are_on()


def test_an_unknown_transformation_is_refused():
    with pytest.raises(ValueError, match=r"'vmap'\]; got 'jit'"), settings.under("jit"):
        pass
