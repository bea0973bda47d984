"""The base class of all layers."""

from __future__ import annotations

import functools
import os
import random as python_random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from stackwise import fastmath, shapes
from stackwise.base import modes, nesting, running, saving
from stackwise.base.binding import current_binding, read, write, write_state
from stackwise.base.compiled import functional
from stackwise.base.errors import creation_site
from stackwise.base.initialising import infer_output_signature, initialise, initialising, is_done
from stackwise.base.modes import Mode
from stackwise.base.named import NamedWeights
from stackwise.base.paths import Selector
from stackwise.base.traits import Traits, has_code_beyond_its_traits
from stackwise.base.variables import Variable
from stackwise.fastmath.backends import active
from stackwise.fastmath.types import Key, Tree
from stackwise.storage import as_path

if TYPE_CHECKING:
    from stackwise.inspection import Summary

__all__ = ["Layer"]


def _upgrading(set_state: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Makes a `__setstate__` take the pickles of earlier releases too."""

    @functools.wraps(set_state)
    def set_and_upgrade(layer: Layer, state: Any) -> None:
        set_state(layer, state)
        if "own_weights" not in vars(layer):
            from stackwise.compat.pickles import upgrade_layer

            upgrade_layer(layer)

    return set_and_upgrade


class Layer:
    """A function of arrays, with trainable weights and with state that it updates itself.

    A layer takes `n_in` items from the top of the data stack and leaves `n_out`. One item is
    passed bare, and several as a tuple. Subclasses write `forward`, and `init_weights_and_state`
    if they have weights or state. A layer that holds others lists them in `self._sublayers`.

    >>> from stackwise.fastmath import numpy as np
    >>> class Scale(Layer):
    ...     def init_weights_and_state(self, input_signature):
    ...         self.weights = np.full(input_signature.shape[-1], 2.0)
    ...     def forward(self, x):
    ...         return x * self.weights
    >>> layer, x = Scale(), np.ones(3)
    >>> weights, state = layer.init(shapes.signature(x))
    >>> layer(x).tolist()
    [2.0, 2.0, 2.0]

    Args:
        n_in: The number of inputs.
        n_out: The number of outputs.
        name: What paths and `str` call the layer; by default its class's name.
        sublayers_to_print: What `str` shows in place of the sublayers.

    Attributes:
        traits: What the library may assume of the layer; see `Traits`.
        weight_names: What `named_weights` calls the layer's own arrays, in flat order; spare names
            are ignored. An array without one goes by its dict key or index, or else by 'weights'.
        init_signature: The input signature of the last `init`, or None.
        own_weights: The `Variable` that holds the layer's weights, without its sublayers'.
        own_state: The same for its state.
    """

    traits = Traits()
    weight_names: Sequence[str] = ()
    init_signature: shapes.Signature = None
    _mode = modes.ModeAlias()
    _view: modes.View | None = None  # Set on the copies that `with_mode` makes.

    def __init__(
        self,
        n_in: int = 1,
        n_out: int = 1,
        name: str | None = None,
        sublayers_to_print: Sequence[Any] | None = None,
    ) -> None:
        self._n_in, self._n_out = n_in, n_out
        self._name = type(self).__name__ if name is None else name
        self._sublayers: Sequence[Layer] = ()
        self._sublayers_to_print = sublayers_to_print
        self.own_weights, self.own_state = Variable(), Variable()
        # From Python's generator, so that `random.seed` makes a script repeatable.
        self._rng_seed = python_random.getrandbits(31)
        self._rng: Key | None = None
        self._made_at = creation_site(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not isinstance(cls.traits, Traits):
            raise TypeError(f"{cls.__name__}.traits must be like `Traits(is_pure=True)`.")
        if has_code_beyond_its_traits(cls):
            cls.traits = cls.traits.without_promises()
        if "__setstate__" in vars(cls):
            cls.__setstate__ = _upgrading(cls.__setstate__)  # type: ignore[method-assign]

    # What subclasses write

    def forward(self, inputs: Tree) -> Tree:
        """Computes the outputs from `self.weights`, `self.state` and `self.rng`.

        It may assign new values to `self.state`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `forward`.")

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        """Assigns `self.weights` and `self.state` for inputs with the given signature."""

    @property
    def matrix_axes(self) -> tuple[str | None, ...]:
        """Tells `Muon` which of the layer's own arrays it multiplies by, as matrices.

        For each array in flat order, it has a letter per axis: 'i' for inputs, 'o' for outputs.
        Other arrays have None, which may be left out at the end: for `(w, b)`, it is `("io",)`.
        """
        return ()

    @property
    def has_backward(self) -> bool:
        """Whether gradients come from `backward`, instead of from differentiating `forward`."""
        return False

    def backward(
        self,
        inputs: Tree,
        output: Tree,
        grad: Tree,
        weights: Tree,
        state: Tree,
        new_state: Tree,
        rng: Key,
    ) -> tuple[Tree, Tree]:
        """Returns the gradients for `inputs` and `weights`, given `grad`, that for `output`."""
        raise NotImplementedError(f"{type(self).__name__} must define `backward`.")

    def nest_state(self, sublayer_states: tuple[Tree, ...]) -> Tree:
        """Builds a combinator's state tree. One that has state of its own overrides this."""
        return sublayer_states

    def unnest_state(self, state: Tree) -> tuple[Tree, Sequence[Tree]]:
        """Undoes `nest_state`: returns the combinator's own state and that of its sublayers."""
        return (), state

    # What a layer is

    @property
    def name(self) -> str:
        """What paths and `str` call this layer."""
        return self._name

    @property
    def n_in(self) -> int:
        """The number of stack items that this layer takes."""
        return self._n_in

    @property
    def n_out(self) -> int:
        """The number of stack items that this layer leaves."""
        return self._n_out

    @property
    def sublayers(self) -> Sequence[Layer]:
        """The layers directly inside this one."""
        return self._sublayers

    @property
    def weights(self) -> Tree:
        """The trainable arrays. A combinator has a tuple, with one entry per sublayer."""
        return nesting.gather_weights(self, set())

    @weights.setter
    def weights(self, weights: Tree) -> None:
        write(nesting.assigned_weights(self, weights))

    def named_weights(self, selector: Selector = "*") -> NamedWeights:
        """Returns a live mapping from names to the arrays of weights, to read and to assign.

        A name is a layer's path and the array's name in it. A shared layer appears once. The
        selector picks layers, as for `find_layers`, or arrays, as '*/bias' does.

        >>> from stackwise import layers as tl
        >>> model = tl.Serial(tl.Dense(2), tl.RMSNorm())
        >>> _ = model.init(shapes.ShapeDtype((1, 3)))
        >>> model.named_weights()
        Serial/0.Dense_2/kernel  float32[3,2]
        Serial/0.Dense_2/bias    float32[2]
        Serial/1.RMSNorm/scale   float32[2]
        >>> model.named_weights()["Serial/0.Dense_2/bias"] = [1, 2]
        """
        return NamedWeights(self, selector)

    @property
    def state(self) -> Tree:
        """The arrays that calls update, such as running averages; nested like `weights`."""
        return nesting.gather_state(self, set())

    @state.setter
    def state(self, state: Tree) -> None:
        write_state(nesting.scatter_state(self, state))

    @property
    def rng(self) -> Key:
        """The random key. Within one call of a model, every use of every layer has its own."""
        binding = current_binding()
        return self._default_rng() if binding is None else binding.keys.key_of(self)

    @rng.setter
    def rng(self, rng: Key | None) -> None:
        key = None if rng is None else active().raw_key(rng)
        if binding := current_binding():
            binding.keys.assign(self, key)
        else:
            self._rng = key

    def __repr__(self) -> str:
        title = self.name
        title += f"_in{self.n_in}" if self.n_in != 1 else ""
        title += f"_out{self.n_out}" if self.n_out != 1 else ""
        shown = self.sublayers if self._sublayers_to_print is None else self._sublayers_to_print
        if not shown:
            return title
        lines = [f"  {line}" for item in shown for line in str(item).splitlines()]
        return "\n".join([f"{title}[", *lines, "]"])

    def summary(self, input_signature: shapes.Signature = None) -> Summary:
        """Returns a table of each layer's path, its weights, and the stack's shapes after it.

        Equal blocks are shown once, and no weights are made. The paths are indices, which serve as
        selectors. The signature defaults to that of the last `init`.

        Raises:
            LayerError: If a layer fails. The rows up to it are printed first.
        """
        from stackwise import inspection

        return inspection.summary(self, input_signature)

    def _repr_svg_(self) -> str:
        """What a notebook shows."""
        from stackwise import inspection

        return inspection.diagram(self)

    # Running

    def __call__(
        self, x: Tree, weights: Tree = None, state: Tree = None, rng: Key | None = None
    ) -> Tree:
        """Applies the layer, and keeps its new state.

        `weights` and `rng` replace the layer's own for this call; `state` replaces it for good.
        Without a new `rng`, every call draws the same random numbers. `jax.jit` fixes the layer's
        own weights when it traces a call, so compile with `Accelerate` or `as_function` instead.
        """
        binding = current_binding()
        if binding is not None and weights is None and state is None and rng is None:
            return running.run(self, x, binding)
        return running.call(self, x, weights, state, rng)

    def pure_fn(
        self, x: Tree, weights: Tree, state: Tree, rng: Key | None, use_cache: bool = False
    ) -> tuple[Tree, Tree]:
        """Returns the outputs and the new state, and changes no layer: use it under `jit`.

        A combinator that calls its sublayers this way passes `use_cache=True`, so that later uses
        of a shared layer see the state that this use leaves.
        """
        return running.pure_call(self, x, weights, state, rng, use_cache)

    def as_function(self) -> tuple[functional.Apply, functional.Variables]:
        """Returns a pure function and the model's present arrays, for `jit`, `grad` and `vmap`.

        `apply(variables, x, rng=None)` gives the outputs and the new state, in the model's mode.
        `variables` is a dict. Its 'weights' are the arrays to train, and 'frozen' has the other
        weights, both by name; 'state' is like `self.state`. `assign_variables` writes it back.
        """
        return functional.as_function(self)

    def assign_variables(self, variables: functional.Variables) -> None:
        """Stores variables like those of `as_function`; or nothing, if any does not fit."""
        functional.assign(self, variables)

    def with_mode(self, mode: Mode) -> Self:
        """Returns a view of this model in 'train', 'eval' or 'predict' mode.

        The view and the model have the same weights, now and after any later training or loading.
        A predict view has caches of its own, which it makes on its first call; its `init` empties
        them and keeps the weights. A layer switches if it has a public attribute `mode`. Layers
        built in eval mode inside a training model stay in eval mode when it trains.
        """
        return modes.view_in_mode(self, mode)

    # Initialising, saving and loading

    def init(
        self, input_signature: shapes.Signature, rng: Key | None = None, use_cache: bool = False
    ) -> tuple[Tree, Tree]:
        """Makes new weights and state for inputs of the given signature, and returns them.

        They are also stored, unless this runs under a transformation or fails. A combinator passes
        `use_cache=True` to its sublayers, so that a shared one is initialised once and returns
        markers afterwards.
        """
        signature = shapes.signature(input_signature)
        with initialising(self, rng) as binding:
            if use_cache and is_done(self, binding):
                return nesting.GET_WEIGHTS_FROM_CACHE, nesting.GET_STATE_FROM_CACHE
            initialise(self, signature, binding)
            weights_and_state = self.weights, self.state
        if binding.trace is None:
            self.init_signature = signature
        return weights_and_state

    def output_signature(self, input_signature: shapes.Signature) -> shapes.Signature:
        """Returns the signature of the outputs, without computing them."""
        return infer_output_signature(self, shapes.signature(input_signature))

    def weights_and_state_signature(
        self, input_signature: shapes.Signature, unsafe: bool = False
    ) -> tuple[shapes.Signature, shapes.Signature]:
        """Returns the signatures of what `init` would make. `unsafe` makes no difference."""

        def init() -> tuple[Tree, Tree]:
            with initialising(self, store=False, only_shapes=True) as binding:
                initialise(self, shapes.signature(input_signature), binding)
                return self.weights, self.state

        weights, state = fastmath.abstract_eval(init)()
        return weights, state

    def save_to_file(
        self,
        file_name: str | os.PathLike[str],
        weights_only: bool = False,
        input_signature: shapes.Signature = None,
    ) -> None:
        """Writes the weights, the state and the input signature to a file, atomically.

        A name that ends in `.pkl` or `.gz` gives a file that Trax can load; under the `trax` alias,
        so does any but `.safetensors`. The signature defaults to that of the last `init`.
        """
        saving.save(self, as_path(file_name), weights_only, input_signature)

    def init_from_file(
        self,
        file_name: str | os.PathLike[str],
        weights_only: bool = False,
        input_signature: shapes.Signature = None,
        *,
        averaged: bool = False,
    ) -> tuple[Tree, Tree]:
        """Loads weights and state from a checkpoint, a run folder, or Trax's `.pkl.gz`.

        The model is initialised first if it has not been or if `input_signature` is given; the
        file's own signature is the default. Returns the weights and the state. With `averaged`,
        the weights are their `MovingAverage`, where the run kept one.

        Raises:
            CheckpointError: If the file is damaged or does not fit. The model is then unchanged.
        """
        saving.load(self, as_path(file_name), weights_only, input_signature, averaged)
        return self.weights, self.state

    # Copying and pickling

    def __copy__(self) -> Self:
        """Gives the copy variables of its own; otherwise it would be a second use of this layer."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        copy.own_weights = self.own_weights.copy_holding(read(self.own_weights))
        copy.own_state = self.own_state.copy_holding(read(self.own_state))
        return copy

    @_upgrading
    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes)
        for name, value in slots.items():  # A subclass may have `__slots__`.
            setattr(self, name, value)

    # For the other files of this package

    def _default_rng(self) -> Key:
        """The key outside any call."""
        return fastmath.random.get_prng(self._rng_seed) if self._rng is None else self._rng

    def _has_init(self) -> bool:
        """Whether the layer's class defines `init_weights_and_state`."""
        return type(self).init_weights_and_state is not Layer.init_weights_and_state

    def _captured_mode(self) -> object:
        """A mode that the layer depends on without having it as an attribute, if any."""
        return None
