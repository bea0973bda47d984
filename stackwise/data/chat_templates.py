"""Chat templates: the Jinja programs with which a model's makers write a conversation as text."""

import datetime
import functools
import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from stackwise.data.bpe import Tokenizer
from stackwise.extras import require_extra

if TYPE_CHECKING:
    import jinja2

Message: TypeAlias = Mapping[str, Any]  # It has a `role` and a `content`.

FILE_NAME = "chat_template.json"  # Where a run keeps its template.
MARKER = "\ue000answer\ue001"  # Stands in for a message's content, to show where that goes.
_FORM = 'Write each message as {"role": "user", "content": "Hello"}.'


class Token(NamedTuple):
    """One of a tokenizer's special tokens."""

    id: int
    text: str


class ChatTemplate:
    """Writes messages as the text that a chat model was trained on. It needs the extra `hf`.

    `interop.load_chat_template` gives a model's own. It runs in Jinja's sandbox.

    Args:
        source: The template, in Jinja with the additions of transformers.
        variables: What it may use besides the messages, such as `bos_token`.
    """

    def __init__(self, source: str, variables: Mapping[str, Any] | None = None) -> None:
        self.source, self.variables = source, dict(variables or {})
        _compiled(source)

    def text(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = False,
        now: datetime.datetime | None = None,
    ) -> str:
        """Returns the conversation as one text.

        Args:
            messages: Dicts with a `role`, such as 'system', 'user' or 'assistant', and a `content`.
            add_generation_prompt: Whether to end with what starts the assistant's next answer.
            now: The time for a template that tells the date; by default the present.

        Raises:
            ValueError: If the messages are malformed, or the template refuses them.
        """
        variables = {"tools": None, "documents": None, **self.variables} | {
            "messages": plain_messages(messages),
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": (now or datetime.datetime.now()).strftime,
        }
        try:
            return _compiled(self.source).render(variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"The chat template refuses these messages: {error}") from error

    def ids(
        self,
        messages: Sequence[Message],
        tokenizer: Tokenizer,
        *,
        add_generation_prompt: bool = False,
    ) -> list[int]:
        """Returns the ids of `text`, as transformers' `apply_chat_template` does."""
        text = self.text(messages, add_generation_prompt=add_generation_prompt)
        return tokenizer.encode(text, add_special_tokens=False).ids

    def end_of_turn(self, tokenizer: Tokenizer) -> Token | None:
        """Returns the special token that follows an answer, if one does."""
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARKER}]
        rest = self.text(exchange).partition(MARKER)[2].lstrip()
        added = json.loads(tokenizer.to_str())["added_tokens"]
        found = [Token(x["id"], x["content"]) for x in added if rest.startswith(x["content"])]
        return max(found, key=lambda token: len(token.text), default=None)


def plain_messages(messages: object) -> list[dict[str, Any]]:
    """Checks messages, and returns them as plain JSON, which has no methods for a template to call.

    Keys whose value is None are dropped, since tables fill missing ones so.
    """
    if not isinstance(messages, (list, tuple, np.ndarray)) or not len(messages):
        raise ValueError(f"Expected a list of messages; got {reprlib.repr(messages)}. {_FORM}")
    for number, message in enumerate(messages, 1):
        for key in ("role", "content"):
            if not (isinstance(message, Mapping) and isinstance(message.get(key), str)):
                shown = reprlib.repr(message)
                raise ValueError(f"Message {number} has no text as its {key!r}: {shown}. {_FORM}")
    filled = [{key: x for key, x in message.items() if x is not None} for message in messages]
    try:
        encoded = json.dumps(filled, ensure_ascii=False, default=np.ndarray.tolist).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ValueError(f"A message holds {half!r}, which is no character. Use UTF-8.") from error
    except TypeError as error:
        raise ValueError(f"A message holds something other than JSON. {_FORM}") from error
    return list(json.loads(encoded))


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> "jinja2.Template":
    require_extra("jinja2", "hf")
    import jinja2.ext
    import jinja2.parser
    import jinja2.sandbox

    class GenerationTags(jinja2.ext.Extension):
        """`{% generation %}` marks the answers for transformers, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
            parser.stream.skip()
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTags, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own escapes for HTML, and sorts the keys.
    try:
        return environment.from_string(source, {"raise_exception": _refuse})
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"Line {error.lineno} of the chat template is not Jinja ({error.message}). Mend it."
        ) from error


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    if unknown := layout.keys() - {"indent", "separators", "sort_keys"}:
        raise TypeError(f"tojson takes no {min(unknown)}.")
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
