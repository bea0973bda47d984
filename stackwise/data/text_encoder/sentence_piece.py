"""A SentencePiece model as a vocabulary."""

import re
from collections.abc import Iterable
from pathlib import Path

from stackwise.data.text_encoder.base import FileName
from stackwise.data.text_encoder.strings import native_to_unicode
from stackwise.extras import import_extra


class SentencePieceEncoder:
    """Gives the ids of the `sentencepiece` library.

    `extra_ids` more follow the model's own. Counting down from the last, they stand for
    `<extra_id_0>`, `<extra_id_1>` and so on.
    """

    def __init__(self, filename: FileName, extra_ids: int = 0) -> None:
        self._model = import_extra("sentencepiece", "hf").SentencePieceProcessor()
        try:
            self._model.LoadFromSerializedProto(Path(filename).read_bytes())
        except RuntimeError as error:
            raise ValueError(
                f"{filename} is damaged, or is not a SentencePiece model. Give the binary `.model` "
                "file, not the `.vocab` list."
            ) from error
        self.vocab_size: int = len(self._model) + extra_ids
        self._sentinels = {f"<extra_id_{i}>": self.vocab_size - 1 - i for i in range(extra_ids)}

    def encode(self, s: str) -> list[int]:
        """Returns the ids of a text, with no EOS."""
        text = native_to_unicode(s)
        parts = re.split(f"({'|'.join(self._sentinels)})", text) if self._sentinels else [text]
        ids: list[int] = []
        for part in parts:
            ids += [self._sentinels[part]] if part in self._sentinels else self._model.encode(part)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`. Those that the model lacks count as its unknown piece."""
        known = [int(i) if 0 <= i < len(self._model) else self._model.unk_id() for i in ids]
        return str(self._model.decode(known))
