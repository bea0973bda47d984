"""Reads the statements of gin files, following includes, without binding or importing anything."""

import dataclasses
import io
import tokenize
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from gin import config_parser

from stackwise.config.registry import suggestion
from stackwise.errors import ConfigError
from stackwise.text_files import decode_text


@dataclasses.dataclass(frozen=True)
class Reference:
    """An `@name` or `@name()` in a value."""

    name: str
    is_called: bool
    line: str


@dataclasses.dataclass(frozen=True)
class Macro:
    """A `%name` in a value."""

    name: str
    line: str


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


def find_config(name: str, folders: list[Path]) -> Path:
    """Returns the file `name` in one of `folders`, or else the shipped config of that name."""
    for folder in folders:
        if (path := folder / Path(name).expanduser()).is_file():
            return path
    shipped = shipped_configs()
    if name.removesuffix(".gin") in shipped:
        return shipped[name.removesuffix(".gin")]
    nearby = [path.name for folder in folders for path in folder.glob("*.gin")]
    advice = suggestion(name, [*shipped, *nearby]) or f" The shipped ones: {', '.join(shipped)}."
    raise LookupError(f"'{name}' is neither a gin file nor a shipped config.{advice}")


def read_file(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Assignment | Import]:
    """Yields the statements of a file; `including` are the files whose includes led to it."""
    try:
        text = decode_text(path.read_bytes(), str(path))
    except (OSError, ValueError) as error:
        raise ConfigError(str(error)) from error
    yield from read_text(text, str(path), path.parent, (*including, path.resolve()))


def read_text(
    text: str, source: str, folder: Path, including: tuple[Path, ...] = ()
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
            yield from _read_include(statement.filename, folder, including, line)


def _read_include(
    name: str, folder: Path, including: tuple[Path, ...], line: str
) -> Iterator[Assignment | Import]:
    try:
        path = find_config(name, [folder, Path()])
    except LookupError as error:
        raise ConfigError(f"{line}: {error}") from error
    if path.resolve() in including:
        raise ConfigError(f"{line}: '{name}' ends up including itself. Remove or rename one file.")
    yield from read_file(path, including)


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
