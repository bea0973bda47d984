"""Loads the compiled kernels, and calls them through XLA's foreign function interface."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, ParamSpec

import numpy

from stackwise.fastmath.backends.jax.lazy import jax, jnp
from stackwise.fastmath.kernels.registry import faster_form
from stackwise.fastmath.settings import optimizations_are_on
from stackwise.fastmath.types import Array, DType
from stackwise.shapes import ShapeDtype

P = ParamSpec("P")

VARIABLE = "STACKWISE_KERNELS"  # Of the environment: 'xla', or 'avx2' in place of 'avx512'.
_FOLDER = Path(__file__).with_name("cpp")
_NAMES = {"avx2": "AVX2", "avx512": "AVX-512", "neon": "NEON"}


class _Loaded(NamedTuple):
    is_usable: bool
    description: str


def describe() -> str:
    """Says which kernels a model on one CPU runs on, and if they are XLA's, why."""
    return (
        _load().description if optimizations_are_on() else "XLA's kernels (optimizations are off)"
    )


@functools.cache
def _load() -> _Loaded:
    """Registers the build that suits this processor with XLA."""

    def without(cause: str) -> _Loaded:
        return _Loaded(False, f"XLA's kernels ({cause})")

    wanted = os.environ.get(VARIABLE)
    if wanted == "xla":
        return without(f"{VARIABLE} is xla")
    if not (probe := _built("processor")):
        return without("for faster ones, install Stackwise again with a C++ compiler at hand")
    try:
        ask = ctypes.CDLL(probe).stackwise_instruction_set
        ask.restype = ctypes.c_char_p
        if not (supported := ask().decode().split()):
            return without("the native ones need AVX2")
        if wanted and wanted not in supported:
            raise ValueError(f"{VARIABLE} must be one of {['xla', *supported]}; got {wanted!r}.")
        if not (path := _built(chosen := wanted or supported[0])):
            return without(f"the compiler failed on those for {_NAMES[chosen]}")
        _register(ctypes.CDLL(path))
    except (AttributeError, OSError, RuntimeError) as error:
        return without(f"the native ones did not load, so install Stackwise again: {error}")
    return _Loaded(True, f"native kernels for {_NAMES[chosen]}")


def _built(name: str) -> str | None:
    return next(map(str, _FOLDER.glob(f"_{name}.*so")), None)


def _register(library: ctypes.CDLL) -> None:
    """Raises a `RuntimeError` if this JAX refuses the interface that they were built for."""
    jax.devices("cpu")  # Otherwise JAX would put off registering, and then fail to start.
    library.stackwise_handler_names.restype = ctypes.c_char_p
    for name in library.stackwise_handler_names().decode().split():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")


def native_form(
    of: Callable[P, Array], applies: Callable[P, bool]
) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """Is `faster_form` for a function that calls an `Operation`.

    Those work under every transformation. But where one is declared, the other forms are faster
    than the plain definition that an operation falls back on.
    """

    def is_chosen(*args: P.args, **kwargs: P.kwargs) -> bool:
        arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, jax.Array)]
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
        has_no_mesh = all(mesh.empty for mesh in meshes)
        return has_no_mesh and applies(*args, **kwargs) and _load().is_usable

    return faster_form(of, backend="jax", device="cpu", applies=is_chosen, supports={"gradient"})


def call(
    name: str,
    arrays: Sequence[Array],
    results: Sequence[ShapeDtype],
    option: bool | numpy.floating | None = None,
    in_place: dict[int, int] | None = None,
) -> Sequence[Array]:
    """Calls a function of `cpp/handlers.cc`.

    `results` may be anything with shapes and dtypes. `in_place` maps the index of an input to that
    of the result which overwrites it; XLA copies such an input if it is still needed.
    """
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    options = {} if option is None else {"option": option}
    function = jax.ffi.ffi_call(f"stackwise_{name}", shapes, input_output_aliases=in_place)
    return function(*arrays, **options)


def or_empty(x: Array, dtype: DType = numpy.float32) -> Array:
    """Returns `x`, or for None the empty array that stands for it in a call."""
    return jnp.zeros(0, dtype) if x is None else x


def are_floats(*arrays: Array) -> bool:
    """Tells whether all are float32 arrays, and none is empty."""
    return all(getattr(x, "dtype", None) == numpy.float32 and x.size for x in arrays)
