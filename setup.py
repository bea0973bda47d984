"""Builds the native kernels, and ships `configs/` as a package. The rest is in pyproject.toml."""

import copy
import importlib.util
import os
import platform
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# The libraries go beside their sources. That folder is no package, so nothing tries to import them.
FOLDER = "stackwise.fastmath.kernels.native.cpp"
SOURCES = Path(*FOLDER.split("."))
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
INSTRUCTION_SETS = {
    "x86_64": {"avx2": AVX2, "avx512": AVX512},
    "aarch64": {"neon": []},
    "arm64": {"neon": []},
}
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]


def native_libraries() -> list[Extension]:
    """Returns a library for each instruction set, and one that tells which the processor has.

    All are optional: without a compiler, the installation goes on.
    """
    sets, jaxlib = INSTRUCTION_SETS.get(platform.machine()), importlib.util.find_spec("jaxlib")
    if not (sets and jaxlib and jaxlib.origin):
        return []
    headers = ["-isystem", str(Path(jaxlib.origin).with_name("include"))]
    probe = [str(SOURCES / "processor.cc")]
    kernels = sorted({*map(str, SOURCES.glob("*.cc"))} - {*probe})
    return [
        Extension(
            f"{FOLDER}._{name}",
            probe if name == "processor" else kernels,
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=[*FLAGS, *headers, *flags],
            optional=True,
        )
        for name, flags in {"processor": [], **sets}.items()
    ]


class BuildApart(build_ext):
    """Keeps each library's object files apart, since the libraries have the same sources."""

    def build_extension(self, extension: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


setup(
    packages=[*find_packages(include=["stackwise", "stackwise.*"]), "stackwise.configs"],
    package_dir={"stackwise.configs": "configs"},
    package_data={"stackwise": ["py.typed"], "stackwise.configs": ["*.gin"]},
    ext_modules=native_libraries(),
    cmdclass={"build_ext": BuildApart},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
