"""Inputs from conversations, for fine-tuning a chat model."""

import json
from collections.abc import Sequence

import gin

from stackwise.config import configurable
from stackwise.data import chat_templates, run_files
from stackwise.data.batchers import ChatBatcher
from stackwise.data.bpe import Tokenizer, tokenizer_from
from stackwise.data.chat_templates import ChatTemplate
from stackwise.data.fields import AnswerField, PromptField
from stackwise.data.file_inputs import FileInputs
from stackwise.data.readers.rows import abridged, as_names
from stackwise.data.readers.sources import Reading, Source
from stackwise.data.task import Task, read_task
from stackwise.validation import require_positive


@configurable("trax.data")
def chat_inputs(
    source: Source = gin.REQUIRED,
    *,
    tokenizer: Tokenizer | None = None,
    template: ChatTemplate | None = None,
    input_columns: str | Sequence[str] = "messages",
    eval_source: Source | None = None,
    held_out: float = 0.1,
    batch_size: int = 4,
    length: int = 512,
    header: bool = True,
    encoding: str | None = None,
    seed: int | None = None,
) -> FileInputs:
    """Returns batches `(ids, next ids, weights)`, bucketed by length, for a chat model.

    The weights are 1 for the assistant's tokens, with the one that ends each turn, and else 0. The
    other arguments are those of `text_classification_inputs`.

    Args:
        tokenizer: The model's, from `interop.load_tokenizer`. A run that has begun keeps its own.
        template: The model's, from `interop.load_chat_template`. Likewise.
        input_columns: The one column whose cells are lists of messages, such as `[{"role": "user",
            "content": "Hi"}, {"role": "assistant", "content": "Hello"}]`.
        length: The number of tokens at which a conversation is cut.
    """
    files = run_files.files_for(chat_inputs, locals())
    require_positive(length=length)
    if len(columns := as_names(input_columns)) != 1:
        raise ValueError(f"Name one column of messages; got {abridged(columns)}.")
    tokenizer, template = _as_the_run_keeps_them(files, tokenizer, template)
    task = Task(
        [PromptField(columns)],
        AnswerField(columns, tokenizer=tokenizer, template=template, length=length),
        reading=Reading(encoding, header),
        batcher=ChatBatcher,
    )
    inputs = read_task(
        task,
        source,
        eval_source=eval_source,
        held_out=held_out,
        batch_size=batch_size,
        seed=seed,
        files=files,
    )
    inputs.tokenizer = tokenizer
    return inputs


def _as_the_run_keeps_them(
    files: run_files.RunFiles, tokenizer: Tokenizer | None, template: ChatTemplate | None
) -> tuple[Tokenizer, ChatTemplate]:
    if tokenizer is not None and template is not None:
        files.get_or_create(run_files.TOKENIZER, lambda: json.loads(tokenizer.to_str()))
        files.get_or_create(chat_templates.FILE_NAME, lambda: vars(template))
    elif chat_templates.FILE_NAME not in files.texts:
        raise ValueError(
            "chat_inputs needs the model's `tokenizer` and `template`. Get them from "
            "`interop.load_tokenizer` and `interop.load_chat_template`."
        )
    kept = files.value(chat_templates.FILE_NAME)
    return tokenizer_from(files.value(run_files.TOKENIZER)), ChatTemplate(**kept)
