"""A typed `gin.configurable`, which also lets gin files give a combinator its sublayers."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import gin

from stackwise.config import registry

Target = TypeVar("Target", bound=Callable[..., Any])
Function = Callable[..., Any]


def configurable(module: str, *, denylist: Sequence[str] = ()) -> Callable[[Target], Target]:
    """Registers a function or class with gin as `<module>.<its name>`.

    Bindings then reach calls made from Python too. A class stays the same class, so
    `isinstance` and pickling work. Parameters in `denylist` cannot be bound.
    """
    register_with_gin: Function = gin.configurable(module=module, denylist=list(denylist) or None)

    def register(target: Any) -> Any:
        registered = register_with_gin(target)
        if inspect.isclass(target):
            registered.__init__ = _with_plain_errors(registered.__init__)
            return registered
        wrapper = _with_plain_errors(registered)
        registry.replace_wrapper(target, wrapper)
        return wrapper

    def decorate(target: Any) -> Any:
        is_class = inspect.isclass(target)
        function = target.__init__ if is_class else target
        if "sublayers" not in (function.__kwdefaults__ or ()):
            return register(target)
        if not is_class:
            return _unpacked(register(_packed(function, n_self=0)), function, n_self=0)
        target.__init__ = _packed(function, n_self=1)
        target.__init__ = _unpacked(register(target).__init__, function, n_self=1)
        return target

    return cast("Callable[[Target], Target]", decorate)


def _with_plain_errors(registered: Function) -> Function:
    """Gin replaces an error with a subclass that has no `args`, and a note on the call in its text.

    This gives the `args` back. If nothing is bound, the note is of no use, so it raises the
    original error.
    """

    @functools.wraps(registered)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return registered(*args, **kwargs)
        except Exception as error:
            original = error.__context__
            if original is None or type(error).__bases__ != (type(original),):
                raise  # It is gin's own error, such as that for a missing binding.
            # If the call itself failed, gin's note says which arguments are missing.
            has_entered = original.__traceback__ and original.__traceback__.tb_next
            if registry.is_in_use() or not has_entered:
                error.args = original.args
                raise
        raise original  # Out here, gin's error does not become its context.

    return call


# Gin cannot bind `*layers`, so a combinator also has the keyword `sublayers`. But gin evaluates a
# binding even when the caller overrides it by keyword, so under `Serial.sublayers = [@Relu()]` the
# `Serial` inside `Relu` would build `Relu` again, for ever. Only a positional argument turns a
# binding off. Hence gin gets the combinator with `sublayers` as its first positional parameter
# (`_packed`), and callers get the declared signature back (`_unpacked`).
# `n_self` is 1 for an `__init__` and 0 for a function.


def _packed(function: Function, n_self: int) -> Function:
    @functools.wraps(function)
    def packed(*args: Any, **kwargs: Any) -> Any:
        layers = args[n_self] if len(args) > n_self else kwargs.pop("sublayers", ())
        return function(*args[:n_self], sublayers=_as_list(layers), **kwargs)

    declared = inspect.signature(function).parameters
    sublayers = declared["sublayers"].replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    options = [p for p in declared.values() if p.kind is p.KEYWORD_ONLY and p.name != "sublayers"]
    signature = inspect.Signature([*list(declared.values())[:n_self], sublayers, *options])
    packed.__signature__ = signature  # type: ignore[attr-defined]
    return packed


def _unpacked(registered: Function, function: Function, n_self: int) -> Function:
    @functools.wraps(function)
    def unpacked(*args: Any, **kwargs: Any) -> Any:
        layers = args[n_self:]
        if "sublayers" in kwargs:
            if layers:
                raise TypeError("Give the layers as arguments or as `sublayers=`, but not both.")
            return registered(*args, kwargs.pop("sublayers"), **kwargs)
        if layers:
            return registered(*args[:n_self], layers, **kwargs)
        return registered(*args, **kwargs)  # Leaves `sublayers` to gin.

    return unpacked


def _as_list(layers: Any) -> list[Any]:
    return list(layers) if isinstance(layers, (list, tuple)) else [layers]
