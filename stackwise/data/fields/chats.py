"""Conversations, of which a language model learns the assistant's part."""

import bisect
import contextlib
import datetime
import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from stackwise.data.bpe import Tokenizer
from stackwise.data.chat_templates import MARKER, ChatTemplate, Message, plain_messages
from stackwise.data.fields.base import Field
from stackwise.data.fields.registry import register_field
from stackwise.data.fields.text import padded_ids
from stackwise.data.readers.rows import Row

# Int32 `[3, n]`: the ids, the id after each, and a weight of 1 where that is the assistant's.
Turns: TypeAlias = np.ndarray

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
# For templates that tell the date. With today's, a run would have other data each day.
_TRAINING_DAY = datetime.datetime(2025, 1, 1)


@register_field
class PromptField(Field[list[str]]):
    """What the assistant is told. It decides a row's side, so one prompt is never on both."""

    kind = "prompts"

    def parse(self, row: Row) -> list[str]:
        """Returns the contents of the messages that are not the assistant's."""
        with _naming(row):
            messages = _messages_in(row.cells[self.columns[0]])
        return [message["content"] for message in messages if message["role"] != "assistant"]

    def encode(self, values: Sequence[list[str]]) -> np.ndarray:
        """Refuses, since a model reads the prompts with the answers between them."""
        raise ValueError("Conversations have no predictions. For answers, use `stackwise chat`.")


@register_field
class AnswerField(Field[Turns]):
    """A whole conversation in a chat template, with weights on the assistant's tokens.

    Those are all that the model has to write: from the end of each generation prompt, up to and
    including the token that ends the turn.

    Args:
        columns: The column of messages.
        tokenizer: The model's.
        template: The model's.
        length: The number of tokens at which a conversation is cut.
    """

    kind = "answers"

    def __init__(
        self,
        columns: str | Sequence[str],
        *,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        length: int,
    ) -> None:
        super().__init__(columns)
        self.tokenizer, self.template, self.length = tokenizer, template, length
        if (end := template.end_of_turn(tokenizer)) is None:
            raise ValueError(
                "The chat template ends an answer with none of the tokenizer's special tokens, so "
                "the model could not learn to stop. Use the model's own template and tokenizer."
            )
        self._end = end
        self._n_rows = self._n_cut = self._n_unanswered = 0
        self._longest = 0, ""

    def parse(self, row: Row) -> Turns:
        """Returns the conversation up to the end of its last answer, or to `length`."""
        with _naming(row):
            if np.any(row.cells.get("tools")):
                raise ValueError("Its 'tools' would not reach the model. Put them in a message.")
            ids, weights = self._weighted_ids(_messages_in(row.cells[self.columns[0]]))
        needed = int(np.flatnonzero(weights)[-1])
        n = min(needed, self.length)
        self._n_rows += 1
        self._n_cut += needed > n
        self._n_unanswered += not weights[1 : n + 1].any()
        self._longest = max(self._longest, (needed, row.place))
        return np.stack([ids[:n], ids[1 : n + 1], weights[1 : n + 1]])

    def describe(self) -> str:
        """Returns the length of the longest conversation."""
        return f"up to {min(self._longest[0], self.length):,} tokens with the prompts"

    def check(self, values: Sequence[Turns]) -> None:
        """Counts the conversations that are cut."""
        if self._n_cut:
            n_tokens, place = self._longest
            lost = f", and {self._n_unanswered:,} of those are left out, as no answer is left"
            warnings.warn(
                f"{self._n_cut:,} of {self._n_rows:,} conversations are cut at "
                f"length={self.length} tokens{lost if self._n_unanswered else ''}. The longest, "
                f"{place}, has {n_tokens:,}. To keep them whole, raise chat_inputs.length.",
                stacklevel=2,
            )

    def encode(self, values: Sequence[Turns]) -> np.ndarray:
        """Returns `[3, batch, length]`."""
        return np.stack([padded_ids([x[i] for x in values], self.length) for i in range(3)])

    def _weighted_ids(self, messages: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if not answers or answers[0] == 0:
            raise ValueError("It needs a message from 'assistant', after one to answer.")
        text = self._text(messages)
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        ids, ends = encoding.ids, [end for _, end in encoding.offsets]
        weights = np.zeros(len(ids), np.int32)
        for i in answers:
            # A token that lies across a border counts for what follows it.
            first, last = (bisect.bisect(ends, x) for x in self._span(messages, i, text))
            weights[first : ids.index(self._end.id, last) + 1] = 1
        return np.array(ids, np.int32), weights

    def _span(self, messages: list[dict[str, Any]], i: int, text: str) -> tuple[int, int]:
        """Returns where in `text` the answer `messages[i]` starts, and where its content ends."""
        marked = [*messages[:i], messages[i] | {"content": MARKER}, *messages[i + 1 :]]
        before, marker, after = self._text(marked).partition(MARKER)
        between, end, _ = after.partition(self._end.text)
        ends_there = end and (not between.strip() or "tool_calls" in messages[i])
        if not (marker and ends_there and text.endswith(after)):
            raise ValueError(
                f"The chat template does not write message {i + 1} and then {self._end.text}, so "
                "its tokens cannot be told from the others."
            )
        prompt = self._text(messages[:i], add_generation_prompt=True)
        # Some templates write earlier turns otherwise once more follow.
        start = len(prompt) if text.startswith(prompt) else _n_common(text, before)
        return start, len(text) - len(after)

    def _text(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        return self.template.text(
            messages, add_generation_prompt=add_generation_prompt, now=_TRAINING_DAY
        )


def _messages_in(cell: object) -> list[dict[str, Any]]:
    """Returns a cell's messages. A text, as in a CSV file, may hold them as JSON."""
    if isinstance(cell, str):
        with contextlib.suppress(json.JSONDecodeError):
            cell = json.loads(cell)
    messages = plain_messages(cell)
    for number, message in enumerate(messages, 1):
        if (role := message["role"]) not in _ROLES:  # Templates pass over it, or copy it.
            raise ValueError(f"Message {number} has the role {role[:30]!r}, not one of {_ROLES}.")
    return messages


@contextlib.contextmanager
def _naming(row: Row) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        problem = str(error).rstrip(".")
        raise ValueError(f"{row.place}: {problem}. Mend or remove the row.") from error


def _n_common(one: str, other: str) -> int:
    """Returns the length of the start that two texts share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(one), len(other)))
