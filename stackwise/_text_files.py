"""The one reader of text files that users wrote: gin configs and training text."""

import codecs

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_ENCODINGS_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode_text(content: bytes, file_name: str) -> str:
    """Returns a file's text, with no byte-order mark and with every line ended by `\\n`.

    The file is UTF-8, unless a byte-order mark says UTF-16 or UTF-32. Other encodings cannot
    be told apart, so they raise a `ValueError` that names the line.
    """
    marked = (name for mark, name in _ENCODINGS_BY_MARK.items() if content.startswith(mark))
    encoding = next(marked, "utf-8")
    remedy = "Save it as plain text in UTF-8; if it is compressed, unpack it."
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{file_name}:{line}: the file is not {encoding.upper()} text "
            f"(byte 0x{content[error.start]:02x}). {remedy}"
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{file_name}:{line}: the file holds zero bytes, unlike text. {remedy}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
