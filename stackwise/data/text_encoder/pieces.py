"""How a subword vocabulary spells a token, and how its pieces are learned."""

import collections
import re
import sys
from collections.abc import Container, Iterator, Mapping, Set

ESCAPE_CHARS = frozenset("\\_u;0123456789")
_ESCAPE = re.compile(r"\\(u|\\|[0-9]+;)")


def escape_token(token: str, alphabet: Container[str]) -> str:
    r"""Rewrites a token in the alphabet, so that `_` can mark its end.

    >>> print(escape_token("a_\\é", set("a\\u")))
    a\u\\\233;_
    """
    token = token.replace("\\", "\\\\").replace("_", "\\u")
    return "".join(c if c in alphabet and c != "\n" else f"\\{ord(c)};" for c in token) + "_"


def unescape_token(escaped_token: str) -> str:
    """Undoes `escape_token`. A number that is no code point becomes the geta mark."""

    def character(escape: re.Match[str]) -> str:
        if not escape[1].endswith(";"):
            return "_" if escape[1] == "u" else "\\"
        code_point = int(escape[1][:-1])
        return chr(code_point) if code_point <= sys.maxunicode else "\N{GETA MARK}"

    return _ESCAPE.sub(character, escaped_token.removesuffix("_"))


def split_greedily(escaped_token: str, pieces: Container[str], longest: int) -> Iterator[str]:
    """Yields, from the left, the longest piece that fits; where none does, one character."""
    start = 0
    while start < len(escaped_token):
        piece = escaped_token[start : start + longest]
        while len(piece) > 1 and piece not in pieces:
            piece = piece[:-1]
        yield piece
        start += len(piece)


def learn_pieces(
    escaped_counts: Mapping[str, int],
    alphabet: Set[str],
    reserved: list[str],
    min_count: int,
    n_iterations: int,
    longest: int | None,
) -> list[str]:
    """Returns the reserved pieces, then the alphabet and the common strings, the commonest first.

    Each iteration splits the tokens into the pieces so far, and counts the strings that start
    where a piece does. From the longest down, those seen `min_count` times become the new pieces,
    and their occurrences no longer count for their prefixes.
    """
    pieces = [*reserved, *sorted(alphabet)]
    for _ in range(n_iterations):
        counts = _candidate_counts(escaped_counts, set(pieces), longest)
        chosen = set(alphabet)
        common = [text for text, count in counts.items() if count >= min_count and len(text) > 1]
        for text in sorted(common, key=len, reverse=True):
            if counts[text] >= min_count:
                chosen.add(text)
                for size in range(1, len(text)):
                    counts[text[:size]] -= counts[text]
        pieces = reserved + sorted(chosen, key=lambda text: (counts[text], text), reverse=True)
    return pieces


def _candidate_counts(
    escaped_counts: Mapping[str, int], pieces: Set[str], longest: int | None
) -> dict[str, int]:
    counts: dict[str, int] = collections.defaultdict(int)
    longest_piece = max(map(len, pieces))
    for token, count in escaped_counts.items():
        rest = token
        for piece in split_greedily(token, pieces, longest_piece):
            for size in range(1, len(rest[:longest]) + 1):
                counts[rest[:size]] += count
            rest = rest[len(piece) :]
    return counts
