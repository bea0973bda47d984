"""Builds the C++ without XLA, with warnings as errors, for each instruction set that can run."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import run_command, run_python
from numpy.testing import assert_allclose

from stackwise.fastmath.kernels import native

HERE, SOURCES = Path(__file__).parent, Path(native.__file__).with_name("cpp")
KERNELS = [x for x in SOURCES.glob("*.cc") if x.stem not in ("handlers", "processor")]
FLAGS = ["-std=c++17", "-O1", "-ffp-contract=fast", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}"]
AVX2, SANITIZED = ["-mavx2", "-mfma"], ["-fsanitize=address,undefined", "-fno-sanitize-recover"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("native_kernels"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="compares with the build for AVX2"),
]


def checked(folder, compiler, flags, runner=()):
    """Builds and runs `check.cc`, and returns its results."""
    if not all(map(shutil.which, [compiler, *runner])):
        pytest.skip(f"needs {compiler} {' '.join(runner)}")

    def compiled(source):
        run_command(compiler, *FLAGS, *flags, "-c", source, cwd=folder)
        return f"{source.stem}.o"

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compiled, [HERE / "check.cc", *KERNELS]))
    run_command(compiler, *flags, *objects, "-pthread", "-o", "check", cwd=folder)
    # Finding leaks takes ptrace, which containers often forbid.
    variables = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    return np.frombuffer(subprocess.check_output([*runner, folder / "check"], env=variables), "f4")


@pytest.fixture(scope="module")
def with_avx2(tmp_path_factory):
    return checked(tmp_path_factory.mktemp("avx2"), "g++", [*AVX2, *SANITIZED])


def test_any_number_of_threads_gives_the_same_bits_within_bounds(with_avx2):
    assert with_avx2.size > 10**6
    assert np.isfinite(with_avx2).all()


def test_neon_agrees_with_avx2(with_avx2, tmp_path):
    results = checked(tmp_path, "aarch64-linux-gnu-g++", ["-static"], ["qemu-aarch64"])
    assert_allclose(results, with_avx2, rtol=1e-4, atol=1e-3)


def test_avx512_agrees_with_avx2(with_avx2, tmp_path):
    if "AVX-512" not in native.describe():
        pytest.skip("needs AVX-512")
    results = checked(tmp_path, "g++", ["-march=skylake-avx512", *SANITIZED])
    assert_allclose(results, with_avx2, rtol=1e-4, atol=1e-3)


def test_the_build_for_avx2_matches_the_definitions():
    """The other tests here compare with that build, and the default suite runs only the best."""
    result = run_python("-m", "pytest", "-q", HERE / "test_values.py", STACKWISE_KERNELS="avx2")
    assert "skipped" not in result.stdout


def test_the_entry_points_compile_without_warnings():
    sources = SOURCES / "handlers.cc", SOURCES / "processor.cc"
    headers = "-isystem", jax.ffi.include_dir()
    assert not run_command("g++", *FLAGS, *AVX2, *headers, "-fsyntax-only", *sources).stderr
