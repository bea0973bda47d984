"""Settings for a whole process, so each test starts one."""

import platform

import pytest
from helpers import run_python


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_only_a_tuned_allocator_reuses_the_pages_of_large_blocks():
    code = """
import resource, stackwise, stackwise.layers
def page_faults():
    bytearray(2**27)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(2**27)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(page_faults(), stackwise.tune_allocator(), page_faults())
"""
    before, did_it, after = run_python("-c", code).stdout.split()
    assert did_it == "True"
    assert int(after) < int(before) / 10


@pytest.mark.slow
def test_a_second_process_finds_the_compiled_step(tmp_path):
    code = """
import jax, numpy as np, stackwise
from stackwise import layers as tl, optimizers, supervised
jax.numpy.ones(3)  # It may be called late.
stackwise.cache_compilations()
jax.monitoring.register_event_listener(lambda event, **details: print(event.rpartition("/")[2]))
task = supervised.TrainTask([(np.ones((2, 3)),)], tl.Sum(), optimizers.Adam())
supervised.Loop(tl.Serial(tl.Dense(2), tl.Dropout(0.1)), task).run(1)
"""
    first, second = (
        run_python("-c", code, XDG_CACHE_HOME=str(tmp_path)).stdout.split() for _ in range(2)
    )
    assert any((tmp_path / "stackwise").iterdir())
    assert "cache_misses" in first
    assert "cache_hits" in second
    assert "cache_misses" not in second
