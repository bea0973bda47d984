import gzip

import pytest
from data.helpers import written

from stackwise.text_files import TextFile

WESTERN = [
    "café",
    "naïve",
    "£5",
    "€12",
    "it\u2019s",
    "“so”",
    "25°C",
    "Øre på Ærø",
    "¿Qué?",
    "Škoda",
]
OTHERS = ["Москва", "東京", "😀", "Ã©", "<meta charset=windows-1252>é", "+AGEAYg-", "\x1b$B~{<:~}"]


def tables_with(word):
    """Yields a short one, one that ends in the word, one that has it late, and one full of it."""
    yield f"text,label\n{word},pos\n"
    yield f"label,text\npos,{word}"
    yield "text,label\n" + f"{'The film was fine. ' * 50},pos\n" * 250 + f"{word},neg\n"
    yield "text,label\n" + f"{word * 50},pos\n" * 1000


@pytest.mark.parametrize("word", WESTERN)
def test_what_excel_saves_is_read_and_reported(word, tmp_path):
    for text in tables_with(word):
        path = written(tmp_path, "a.csv", text.replace("\n", "\r\n").encode("cp1252"))
        line = text[: text.index(word)].count("\n") + 1
        with pytest.warns(UnicodeWarning, match=f"a.csv:{line}: .*1252, which gives"):
            assert "".join(TextFile.at(path).lines()) == text


@pytest.mark.parametrize("word", WESTERN + OTHERS)
def test_utf8_is_read_as_utf8(word, tmp_path):
    for text in [*tables_with(word), f"GIF89a,{word}", f"# coding: latin-1\n{word}"]:
        assert "".join(TextFile.at(written(tmp_path, "a.csv", text)).lines()) == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["text,label\nfine,pos\n", "text,label\n東京 😀,pos\n"])
def test_wide_encodings_are_read_and_reported(text, encoding, tmp_path):
    path = written(tmp_path, "a.gz", gzip.compress(text.encode(encoding)))
    with pytest.warns(UnicodeWarning, match=f"(?i)read as {encoding}"):
        assert "".join(TextFile.at(path).lines()) == text


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-16-be"])
def test_a_named_encoding_is_taken_at_its_word(encoding, tmp_path):
    path = written(tmp_path, "a.txt", "Москва".encode(encoding))
    assert list(TextFile.at(path, encoding).lines()) == ["Москва"]


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"a\ncaf\xe9 b", "utf-8", r"a.txt:2: the file is not UTF-8 text \(byte 0xe9"),
        ("é".encode() * 100_000 + b"\n\xe9 b", None, "a.txt:2: the file is not UTF-8 text"),
        (b"PK\x03\x04\x14\0\0\0\x08\0\xe9", None, "a.txt:1: the file holds zero bytes"),
        (b"abc", "utf-16", "a.txt:1: the file is not UTF-16"),
        (b"a", "ansi-ish", "'ansi-ish' is no encoding"),
        (b"a", "base64", "'base64' is no encoding"),
    ],
    ids=range(6),
)
def test_what_cannot_be_decoded_is_refused(content, encoding, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        list(TextFile.at(written(tmp_path, "a.txt", content), encoding).lines())
