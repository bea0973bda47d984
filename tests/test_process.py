"""Settings for a whole process, so most tests start one."""

import os
import platform
import zlib

import jax
import numpy as np
import pytest
from helpers import run_python

from stackwise.process import cache_compilations


@pytest.fixture
def cache(tmp_path):
    """A folder for a compilation cache; afterwards the other tests get theirs back."""
    usual = jax.config.jax_compilation_cache_dir
    yield tmp_path
    cache_compilations(usual)


def test_a_truncated_program_is_replaced(cache):
    def start_and_compile():
        cache_compilations(cache)
        return float(jax.jit(lambda x: 3 * x)(np.float32(2)))  # JAX warns of a damaged entry.

    assert start_and_compile() == start_and_compile() == 6
    (entry,) = cache.glob("*-cache")
    entry.write_bytes(cut := entry.read_bytes()[:-9])
    assert start_and_compile() == 6
    assert entry.read_bytes() != cut
    assert start_and_compile() == 6


def test_the_least_recently_used_programs_make_room(cache):
    content = zlib.compress(b"program")
    for name, used_at in [("a", 30), ("b", 10), ("c", 20)]:
        (path := cache / f"jit_f-{name * 64}-cache").write_bytes(content)
        os.utime(path, (used_at, 1))
    (cache / "my-cache").write_text("This is not JAX's.")
    cache_compilations(cache, max_bytes=2 * len(content))
    assert sorted(x.name[:7] for x in cache.glob("*-cache")) == ["jit_f-a", "jit_f-c", "my-cach"]


def test_a_url_in_jaxs_variable_is_named_and_not_used(cache, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "store://bucket/cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    with pytest.warns(UserWarning, match="store://bucket/cache is a URL"):
        assert cache_compilations() == cache / "stackwise"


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
