"""The one reader of text files that users wrote: gin configs, tables and training text."""

import codecs
import contextlib
import functools
import gzip
import io
import itertools
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stackwise.storage import local_copy

LONGEST_LINE = 2**26  # In characters, with the line's end.

# Among more code pages, a few accents in a table are often taken for the letters of another one.
_DETECTED_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be", "windows-1252"),
)
_BLOCK_SIZE, _SAMPLE_SIZE = 2**12, 2**17
_N_BLOCKS_SEARCHED = 2**16  # So that a huge file with an early mistake is refused soon.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Surrogates stand for what could not be decoded.
_NOT_ASCII = re.compile(r"\w{0,20}[^\0-\x7f]\S{0,20}")
_REMEDY = "Save it as plain text in UTF-8, or for data name its encoding (--encoding, `encoding=`)"


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Yields a file's bytes as a stream, unpacked if they are gzipped."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}. Give the path of a file.")
    with local_copy(path) as copy, copy.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged ({error}). Copy or pack it again.") from error


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines of a file, as `TextFile` does."""
    return TextFile.at(path).lines()


def decode_text(content: bytes, file_name: str) -> str:
    """Returns the whole text of a file's bytes, as `TextFile` gives it."""
    return "".join(TextFile(file_name, lambda: io.BytesIO(content)).pieces(LONGEST_LINE))


class TextFile:
    """Text that can be read many times, with no byte-order mark and with `\\n` for line ends.

    What cannot be decoded raises a `ValueError` that names the line.

    Args:
        name: What messages call the file.
        open_bytes: Opens its bytes.
        encoding: By default it is detected, with a warning unless it is UTF-8.
    """

    def __init__(
        self,
        name: str,
        open_bytes: Callable[[], contextlib.AbstractContextManager[Any]],
        encoding: str | None = None,
    ) -> None:
        self.name, self._open_bytes = name, open_bytes
        self._encoding = encoding or self._detected_encoding()
        codec = _codec_name(self._encoding)
        is_wide = codec.startswith(("utf-16", "utf-32"))
        self._errors = "surrogatepass" if is_wide else "surrogateescape"
        if not encoding and not codec.startswith("utf-8"):
            self._report_the_encoding()

    @classmethod
    def at(cls, path: Path, encoding: str | None = None) -> "TextFile":
        """Returns the text of a file, which may be gzipped."""
        return cls(str(path), functools.partial(opened, path), encoding)

    def lines(self) -> Iterator[str]:
        """Yields the lines, and refuses one that is longer than `LONGEST_LINE`."""
        for number, line in self._numbered_pieces(LONGEST_LINE + 1):
            if len(line) > LONGEST_LINE:
                raise ValueError(
                    f"{self.name}:{number}: the line is longer than the limit of "
                    f"{LONGEST_LINE:,} characters. Shorten or split it."
                )
            yield line

    def pieces(self, max_length: int) -> Iterator[str]:
        """Yields the lines, however long, in pieces of up to `max_length` characters."""
        return (piece for _, piece in self._numbered_pieces(max_length))

    def _numbered_pieces(self, max_length: int) -> Iterator[tuple[int, str]]:
        number = 1
        with (
            self._open_bytes() as file,
            io.TextIOWrapper(file, self._encoding, self._errors) as text,
        ):
            try:
                piece = text.readline(max_length).removeprefix("\ufeff")
                while piece:
                    if ("\0" in piece or not piece.isascii()) and (bad := _NOT_TEXT.search(piece)):
                        raise self._refusal(number, ord(bad[0]))
                    yield number, piece
                    number += piece.endswith("\n")
                    piece = text.readline(max_length)
            except UnicodeError as error:
                raise self._refusal(number, None) from error

    def _refusal(self, line_number: int, code: int | None) -> ValueError:
        problem = f"is not {self._encoding.upper().removesuffix('-SIG')} text"
        if code == 0:
            problem = "holds zero bytes, unlike text"
        elif code is None:  # The decoder works ahead of the lines.
            problem += ", here or soon after"
        elif self._errors == "surrogateescape":
            problem += f" (byte 0x{code % 256:02x})"
        return ValueError(f"{self.name}:{line_number}: the file {problem}. {_REMEDY}.")

    def _detected_encoding(self) -> str:
        import chardet  # Importing it takes longer than importing the layers.

        with self._open_bytes() as file:
            # The sample starts where the encodings begin to differ, which may be far into a file.
            blocks = iter(functools.partial(file.read, _BLOCK_SIZE), b"")
            searched = itertools.islice(blocks, _N_BLOCKS_SEARCHED)
            first = next((x for x in searched if not x.isascii() or b"\0" in x), b"")
            sample = first and first + file.read(_SAMPLE_SIZE)
        found = chardet.detect(
            sample, include_encodings=_DETECTED_ENCODINGS, no_match_encoding=None
        )
        return found["encoding"] or "utf-8"  # None is for what is no text; reading names the line.

    def _report_the_encoding(self) -> None:
        """Warns, and shows the first word by which a wrong guess can be seen."""
        place, example = self.name, ""
        for number, piece in self._numbered_pieces(_BLOCK_SIZE):
            if not piece.isascii() and (word := _NOT_ASCII.search(piece)):
                place, example = f"{self.name}:{number}", f", which gives {word[0]!r} here"
                break
        warnings.warn(
            f"{place}: the file is not UTF-8, and is read as {self._encoding}{example}. Is that "
            f"wrong? {_REMEDY}.",
            UnicodeWarning,
            stacklevel=2,
        )


def _codec_name(encoding: str) -> str:
    """Returns Python's own name for an encoding of text."""
    try:
        "a".encode(encoding)
    except LookupError as error:
        raise ValueError(
            f"{encoding!r} is no encoding of text. Give one such as utf-8, cp1252 or shift_jis."
        ) from error
    return codecs.lookup(encoding).name
