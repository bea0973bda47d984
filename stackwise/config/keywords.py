"""Keeps a function's old keywords working, from Python and from gin."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
# The new keyword, or a function from the old one's value to new keyword arguments.
Translation: TypeAlias = str | Callable[[Any], dict[str, Any]]


def old_keywords(**translations: Translation) -> Callable[[Function], Function]:
    """Lets a function, or an `__init__`, take keywords that it had in Trax before 1.4.1."""

    def decorate(function: Function) -> Function:
        owner = function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def translating(*args: Any, **kwargs: Any) -> Any:
            for old in translations.keys() & kwargs.keys():
                new, value = translations[old], kwargs.pop(old)
                translated = {new: value} if isinstance(new, str) else new(value)
                for name, item in translated.items():
                    if kwargs.setdefault(name, item) != item:
                        problem = f"{owner} got both {name} and its old form {old}. Keep {name}."
                        raise TypeError(problem)
            return function(*args, **kwargs)

        # Gin follows `__wrapped__`, and binds only the parameters of the function that it ends at.
        # So the wrapper drops that link, and lists the old keywords in a signature of its own.
        signature, kind = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, kind, default=...) for name in translations]
        parameters = [*signature.parameters.values(), *added]
        vars(translating)["__signature__"] = signature.replace(parameters=parameters)
        del translating.__wrapped__
        return cast(Function, translating)

    return decorate
