"""A conversation with a language model."""

import warnings
from collections.abc import Iterator

import numpy as np

from stackwise.base import Layer
from stackwise.base.paths import position_limit, predicts_next_token
from stackwise.data.bpe import Tokenizer
from stackwise.data.chat_templates import ChatTemplate, Message
from stackwise.decoding.generation import generate_stream
from stackwise.decoding.prompt_cache import PromptCache
from stackwise.decoding.text import decoded_pieces, sampling_for
from stackwise.models.next_token import stop_ids_of


class Chat:
    """A conversation with a chat model, which reads only what is new at each turn.

    When the model's context is full, the oldest exchanges are dropped from `messages`, with a
    warning, until there is room for `max_tokens` or for a quarter of the context. The system
    message stays. A message that does not fit by itself is refused.

    Args:
        model: A language model, as from `interop.from_pretrained` or a run's `model`.
        tokenizer: Its tokenizer, as from `interop.load_tokenizer`.
        template: Its template, as from `interop.load_chat_template`.
        system: Instructions that come first. Without them, a template may add its own.
        max_tokens: The most tokens in one answer.
        temperature: As for `generate`. By default what the model recommends, or else 0.8.
        top_k: As for `generate`. By default what the model recommends, if anything.
        top_p: Likewise.
        seed: Makes the whole conversation repeatable.

    Attributes:
        messages: The conversation so far, as dicts with a `role` and a `content`. It may be edited.
        cache: The `PromptCache` with what the model has read.
        was_cut: Whether the last answer ran out of tokens before its end.
    """

    def __init__(
        self,
        model: Layer,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        *,
        system: str | None = None,
        max_tokens: int = 300,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if not predicts_next_token(model):
            raise ValueError(f"A chat needs a language model such as `Llama`; got {model.name}.")
        self._model, self._tokenizer, self._template = model, tokenizer, template
        self._max_tokens = max_tokens
        self._sampling = sampling_for(model, temperature, top_k, top_p)
        self._seeds = None if seed is None else np.random.default_rng(seed)
        end = template.end_of_turn(tokenizer)
        self._stop_ids = {*stop_ids_of(model), *([end.id] if end else [])}
        self._context = position_limit(model) or 2**31
        self.messages: list[Message] = [] if system is None else [_message("system", system)]
        self.cache = PromptCache()
        self.was_cut = False

    def answer(self, text: str) -> str:
        """Returns the answer to the user's next message, and adds both to `messages`."""
        return "".join(self.answer_stream(text))

    def answer_stream(self, text: str) -> Iterator[str]:
        """Yields that answer in pieces, as they come. `messages` changes only after the last."""
        messages, prompt = self._fitted([*self.messages, _message("user", text)])
        stream = generate_stream(
            self._model,
            [prompt],
            max_new_tokens=min(self._max_tokens, self._context - len(prompt)),
            seed=None if self._seeds is None else int(self._seeds.integers(2**31)),
            cache=self.cache,
            **self._sampling,
        )

        def pieces() -> Iterator[str]:
            answer = ""
            for piece in decoded_pieces(self._tokenizer, [], self._until_the_end(stream)):
                answer += piece
                yield piece
            self.messages[:] = [*messages, _message("assistant", answer)]

        return pieces()

    def _until_the_end(self, stream: Iterator[np.ndarray]) -> Iterator[list[int]]:
        for (new_id,) in stream:
            if new_id in self._stop_ids:
                self.was_cut = False
                return
            yield [int(new_id)]
        self.was_cut = True

    def _fitted(self, messages: list[Message]) -> tuple[list[Message], list[int]]:
        """Returns the messages that leave room for an answer, and their ids."""
        longest = self._context - max(1, min(self._max_tokens, self._context // 4))
        questions = [i for i, message in enumerate(messages) if message["role"] == "user"]
        for start in questions:
            kept = messages[: questions[0]] + messages[start:]
            ids = self._template.ids(kept, self._tokenizer, add_generation_prompt=True)
            if len(ids) <= longest:
                break
        if len(ids) >= self._context:
            raise ValueError(
                f"The message takes {len(ids):,} tokens in its template, and the model's context "
                f"holds {self._context:,} with the answer. Shorten it."
            )
        if n_dropped := len(messages) - len(kept):
            warnings.warn(
                f"The model's context of {self._context:,} tokens is full, so it forgets the "
                f"{n_dropped} oldest messages.",
                stacklevel=3,
            )
        return kept, ids


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}
