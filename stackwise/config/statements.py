"""Reads the statements of gin files, following includes, without binding or importing anything."""

import dataclasses
import io
import os
import tokenize
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from gin import config_parser

from stackwise.config.registry import find_as_gin_does, suggestion
from stackwise.errors import ConfigError
from stackwise.storage import as_path, is_file, is_url
from stackwise.text_files import decode_text


@dataclasses.dataclass(frozen=True)
class Reference:
    """An `@name` or `@name()` in a value."""

    name: str
    is_called: bool
    line: str = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Macro:
    """A `%name` in a value."""

    name: str
    line: str = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Assignment:
    """`scope/name.parameter = value`; a macro's definition has no parameter."""

    scope: str
    name: str
    parameter: str
    value: Any
    line: str


@dataclasses.dataclass(frozen=True)
class Import:
    """`import module`, in a file that lies in `folder`."""

    module: str
    folder: Path
    line: str


def shipped_configs() -> dict[str, Path]:
    """Returns the gin files that come with Stackwise, by name."""
    paths = sorted(Path(str(entry)) for entry in files("stackwise.configs").iterdir())
    return {path.stem: path for path in paths if path.suffix == ".gin"}


def read_config(
    config: str | os.PathLike[str],
    folders: Sequence[Path] = (Path(),),
    *,
    allow_imports: bool = True,
    including: tuple[str, ...] = (),
    line: str | None = None,
) -> Iterator[Assignment | Import]:
    """Yields the statements of the file `config`.

    That is the first one in `folders`, or else where gin would look, or else the shipped config.

    Args:
        config: The file's name, path or URL.
        folders: Where to look first.
        allow_imports: Whether to look in Python's packages, which runs them.
        including: The files whose includes led to it.
        line: The `file:line` of the last of those includes.
    """
    place = f"{line}: " if line else ""
    name = str(config) if is_url(config) else os.fspath(config)
    shipped = shipped_configs()
    if is_url(config):
        found = find_as_gin_does(name, in_packages=False) or _first_file([as_path(config)])
    else:
        found = (
            _first_file([folder / as_path(name) for folder in folders])
            or find_as_gin_does(name, in_packages=allow_imports)
            or shipped.get(name.removesuffix(".gin"))
        )
    if found is None:
        nearby = [path.name for folder in folders for path in folder.glob("*.gin")]
        advice = (
            suggestion(name, [*shipped, *nearby]) or f" The shipped ones: {', '.join(shipped)}."
        )
        raise ConfigError(f"{place}'{name}' is neither a gin file nor a shipped config.{advice}")
    identity = found[0] if isinstance(found, tuple) else str(found.resolve())
    if identity in including:
        raise ConfigError(f"{place}'{name}' ends up including itself. Remove or rename one file.")
    including = (*including, identity)
    if not isinstance(found, tuple):
        yield from read_file(found, including, allow_imports)
    else:
        source, content = found
        text = _decoded(content.encode() if isinstance(content, str) else content, source)
        yield from read_text(text, source, Path(), including, allow_imports)


def read_file(
    path: Path, including: tuple[str, ...] = (), allow_imports: bool = True
) -> Iterator[Assignment | Import]:
    """Yields the statements of a file. The other arguments are those of `read_config`."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(str(error)) from error
    text = _decoded(content, str(path))
    yield from read_text(text, str(path), path.parent, including, allow_imports)


def _first_file(paths: list[Path]) -> Path | None:
    return next(filter(is_file, paths), None)


def _decoded(content: bytes, source: str) -> str:
    try:
        return decode_text(content, source)
    except ValueError as error:
        raise ConfigError(str(error)) from error


def read_text(
    text: str,
    source: str,
    folder: Path,
    including: tuple[str, ...] = (),
    allow_imports: bool = True,
) -> Iterator[Assignment | Import]:
    """Yields the statements in `text`, which messages call `source`."""
    for statement in _Parser(text, source).statements():
        line = f"{source}:{statement.location.line_num}"
        if isinstance(statement, config_parser.BindingStatement):
            scope, name, parameter, value, _ = statement
            yield Assignment(scope, name, parameter, value, line)
        elif isinstance(statement, config_parser.ImportStatement):
            yield Import(statement.module, folder, line)
        elif isinstance(statement, config_parser.IncludeStatement):
            yield from read_config(
                statement.filename,
                [folder, Path()],
                allow_imports=allow_imports,
                including=including,
                line=line,
            )


class _Parser:
    """Runs gin's parser, with itself as the delegate, so references and macros stay unresolved."""

    def __init__(self, text: str, source: str) -> None:
        self._lines = text.split("\n")
        self._source = source
        self._text = io.StringIO(text + "\n")

    def statements(self) -> list[Any]:
        statements: list[Any] = []
        try:
            self._parser = config_parser.ConfigParser(self._text, self)
            statements.extend(self._parser)
        except (SyntaxError, tokenize.TokenError, TypeError, ValueError) as error:
            raise ConfigError(self._explain(error, statements)) from error
        return statements

    def configurable_reference(self, name: str, is_called: bool) -> Reference:
        return Reference(name, is_called, self._line_with("@" + name))

    def macro(self, name: str) -> Macro:
        return Macro(name, self._line_with("%" + name))

    def _line_with(self, word: str) -> str:
        """Returns the `file:line` of a word that the parser has just read."""
        # The parser has looked ahead by now, perhaps past the end of the word's line.
        numbers = range(min(self._parser.current_token.start[0], len(self._lines)), 0, -1)
        number = next((n for n in numbers if word in self._lines[n - 1]), numbers[0])
        return f"{self._source}:{number}"

    def _explain(self, error: Exception, parsed: list[Any]) -> str:
        """Returns the message for a syntax error, which came after the statements in `parsed`."""
        problem = str(error.args[0]).split("\n")[0].strip().rstrip(".")
        if isinstance(error, SyntaxError) and error.lineno:
            number = error.lineno
        elif "EOF" in problem:
            problem = "A bracket or quote is never closed"
            number = self._start_of_statement_after(parsed)
        else:
            number = self._text.getvalue().count("\n", 0, self._text.tell())
        if problem.startswith(("Unable to parse value", "malformed node")):
            problem = (
                "Unable to parse value. Write text as 'text', a function as @name, a macro as %name"
            )
        shown = self._lines[min(number, len(self._lines)) - 1].strip()
        return f"{self._source}:{number}: {problem}.\n    {shown}"

    def _start_of_statement_after(self, parsed: list[Any]) -> int:
        first = parsed[-1].location.line_num + 1 if parsed else 1
        numbers = range(first, len(self._lines) + 1)
        return next((n for n in numbers if "=" in self._lines[n - 1].partition("#")[0]), first)
