"""What a backend provides. A method without a docstring is described by its public function."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, Literal, Protocol

from stackwise import shapes
from stackwise.fastmath.types import (
    Array,
    BackendName,
    Device,
    DType,
    Function,
    Index,
    Key,
    Pairs,
    Shape,
    Transformation,
    Tree,
)

Collective = Literal["psum", "pmean", "pmax", "all_gather", "all_to_all", "axis_index"]
IndexOperation = Literal["set", "add", "min", "max"]
Pooling = Literal["max", "sum"]


class Operations(Protocol):
    """One array library behind fastmath."""

    name: BackendName
    numpy: ModuleType
    special: ModuleType  # Like `scipy.special`: `logsumexp`, `expit` and `erf`.

    def __getitem__(self, key: str) -> Any:
        """Looks up 'name', 'np' or a function, such as 'random_normal', as Trax's dicts allow."""
        from stackwise import fastmath  # It imports this module.

        if key == "name":
            return self.name
        if key == "np":
            return self.numpy
        module = fastmath.random if key.startswith("random_") else fastmath
        if (name := key.removeprefix("random_")) not in module.__all__:
            raise KeyError(key)
        return fastmath.use_backend(self.name)(getattr(module, name))

    # Arrays

    def top_k(self, x: Array, k: int) -> tuple[Array, Array]: ...
    def index_apply(self, operation: IndexOperation, x: Array, index: Index, y: Array) -> Array:
        """Returns a copy of `x` in which `operation` combines `x[index]` with `y`."""

    def dynamic_slice(self, x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array: ...
    def dynamic_update_slice(self, x: Array, update: Array, starts: Sequence[Array]) -> Array: ...

    # Windows, on `[batch, ..., channels]` and with filters of `[..., channels, outputs]`

    def conv(
        self,
        x: Array,
        w: Array,
        strides: Shape,
        padding: Pairs,
        x_dilation: Shape,
        w_dilation: Shape,
    ) -> Array: ...
    def pool(
        self, kind: Pooling, x: Array, window: Shape, strides: Shape, padding: Pairs
    ) -> Array: ...

    # Random numbers

    def make_key(self, seed: int) -> Key: ...
    def split(self, key: Key, num: int) -> Array: ...
    def fold_in(self, key: Key, data: Array) -> Key: ...
    def raw_key(self, key: Key) -> Key:
        """Returns any key that the backend accepts as a `uint32[2]`."""

    def uniform(self, key: Key, shape: Shape, dtype: DType, low: Array, high: Array) -> Array: ...
    def randint(self, key: Key, shape: Shape, dtype: DType, low: Array, high: Array) -> Array: ...
    def normal(self, key: Key, shape: Shape, dtype: DType) -> Array: ...
    def truncated_normal(self, key: Key, low: float, high: float, shape: Shape) -> Array: ...

    # Control flow

    def cond(self, pred: Array, if_true: Function, if_false: Function, *operands: Tree) -> Tree: ...
    def scan(
        self, f: Function, init: Tree, xs: Tree, length: int | None, reverse: bool, unroll: int
    ) -> tuple[Tree, Tree]: ...
    def fori_loop(self, lower: Array, upper: Array, body: Function, init: Tree) -> Tree: ...
    def while_loop(self, condition: Function, body: Function, init: Tree) -> Tree: ...

    # Transformations

    def jit(self, f: Function, **options: Any) -> Function: ...
    def vmap(self, f: Function, in_axes: Tree, out_axes: Tree, axis_name: Hashable) -> Function: ...
    def remat(self, f: Function, **options: Any) -> Function: ...
    def abstract_eval(self, f: Function, *signatures: Tree) -> Tree: ...
    def value_and_grad(
        self, f: Function, argnums: int | Sequence[int], has_aux: bool, allow_int: bool
    ) -> Function: ...
    def vjp(self, f: Function, *primals: Tree, has_aux: bool) -> tuple[Any, ...]: ...
    def custom_vjp(self, f: Function, forward: Function, backward: Function) -> Function: ...
    def stop_gradient(self, x: Tree) -> Tree: ...

    # Tracing

    def is_traced(self, x: Array) -> bool: ...
    def current_trace(self) -> object:
        """Returns a value that differs between transformations, and is None outside them all."""

    def detects(self, transformation: Transformation, arguments: Sequence[object]) -> bool:
        """Tells whether a call's arguments show that it runs under a transformation."""
        return False

    def trace_for_loop(self, jitted: Function, *args: Tree) -> tuple[Tree, bool]:
        """Traces a call; returns the signature of its results, and whether to loop over such calls.

        One compiled loop beats separate calls if they are short, and can replace them if they have
        no side effects.
        """
        return self.abstract_eval(jitted, *shapes.signature(args)), False

    def outside_traces(self) -> AbstractContextManager[None]:
        """Makes operations run eagerly inside a `with` block, even during a trace."""
        return nullcontext()

    def named_scope(self, name: str) -> AbstractContextManager[None]:
        """Gives what is traced inside a `with` block a name in the profiler."""
        return nullcontext()

    def callback(self, f: Function, *args: Array) -> None:
        """Makes compiled code call `f` on the host, asynchronously, with the values of `args`."""
        message = f"The {self.name!r} backend cannot call back. Use 'jax'."
        raise NotImplementedError(message)

    def wait_for_callbacks(self) -> None:
        """Blocks until every pending `callback` has run."""
        return

    # Devices

    def default_device(self) -> Device:
        """Returns the kind of device that computes unless an array is placed elsewhere."""
        return "cpu"

    def can_compute_on_host(self) -> bool:
        """Tells whether NumPy would compute the same here, random numbers too, and faster."""
        return False

    def from_host(self, x: Array) -> Array:
        """Converts one of NumPy's arrays."""
        return self.numpy.asarray(x)

    def own_copy(self, x: Array) -> Array:
        """Returns a copy, placed alike, that a compiled function may use up."""
        return x

    def calls_the_host(self, jitted: Function, *args: Tree) -> bool:
        """Tells whether a compiled call may run Python code, which can fail in its midst."""
        return True

    def stack(self, arrays: Sequence[Array]) -> Array:
        """Stacks concrete arrays along a new first axis, and keeps their sharding."""
        return self.numpy.stack(arrays)

    def unstack(self, x: Array) -> Sequence[Array]:
        """Undoes `stack`."""
        return list(x)

    def pmap(self, f: Function, axis_name: Hashable, **options: Any) -> Function: ...
    def collective(self, name: Collective, *args: Any, **options: Any) -> Tree:
        """Applies the function that has this name in `collectives` and in `jax.lax`."""

    def axis_is_bound(self, axis_name: Hashable) -> bool:
        """Tells whether collectives can use the named axis here."""

    def abstract_eval_on_axis(self, f: Function, x: Tree, axis_name: Hashable, size: int) -> Tree:
        """Like `abstract_eval`, with the named axis bound as if by `size` devices."""
        return self.abstract_eval(f, x)

    def device_count(self, local: bool) -> int: ...
    def process_count(self) -> int:
        return 1

    def process_index(self) -> int:
        return 0

    def placed_like(self, like: Array, x: Array, dtype: DType) -> Array:
        """Converts `x` to `dtype`, and gives it the sharding of `like` if their shapes match."""
        return self.numpy.asarray(x, dtype)

    def move(self, x: Tree, to_cpu: bool) -> Tree:
        """Moves arrays to the CPU, or without `to_cpu` to the first accelerator, if any."""

    def spread(self, x: Tree, n_devices: int, split: bool) -> Tree:
        """Copies arrays to several devices; with `split`, divides their first axis if it can."""

    def is_ready(self, x: Array) -> bool:
        """Tells whether reading `x` would return without waiting for a device."""
