"""The one reader of text files that users wrote: gin configs, tables and training text."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_ENCODINGS_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Surrogates stand for what could not be decoded.


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Yields a file's bytes as a stream, unpacked if they are gzipped."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}. Give the path of a file.")
    with path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged ({error}). Copy or pack it again.") from error


def read_lines(path: Path, max_length: int = -1) -> Iterator[str]:
    """Yields the lines of a file, as `decode_text` would give them; long ones in pieces."""
    with opened(path) as file:
        yield from _lines(file, str(path), max_length)


def decode_text(content: bytes, file_name: str) -> str:
    """Returns a file's text, with no byte-order mark and with every line ended by `\\n`.

    The file is UTF-8, unless a byte-order mark says UTF-16 or UTF-32. Other encodings cannot
    be told apart, so they raise a `ValueError` that names the line.
    """
    return "".join(_lines(io.BufferedReader(io.BytesIO(content)), file_name, -1))


def _lines(file: Any, name: str, max_length: int) -> Iterator[str]:
    start = file.peek(4)
    marked = (encoding for mark, encoding in _ENCODINGS_BY_MARK.items() if start.startswith(mark))
    encoding, errors, number = next(marked, "utf-8-sig"), "surrogatepass", 1
    if encoding == "utf-8-sig":
        errors = "surrogateescape"

    def refusal(byte: int) -> ValueError:
        problem = f"is not {encoding.upper().removesuffix('-SIG')} text (byte 0x{byte:02x})"
        return ValueError(
            f"{name}:{number}: the file {problem if byte else 'holds zero bytes, unlike text'}. "
            "Save it as plain text in UTF-8."
        )

    with io.TextIOWrapper(file, encoding, errors) as text:
        try:
            while line := text.readline(max_length):
                if found := _NOT_TEXT.search(line):
                    raise refusal(ord(found[0]) % 256)
                yield line
                number += line.endswith("\n")
        except UnicodeDecodeError as error:
            raise refusal(error.object[error.start]) from error
