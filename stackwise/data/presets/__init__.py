"""Inputs for the usual tasks. Each function names the fields of a task, and reads it."""

from stackwise.data.presets.chats import chat_inputs
from stackwise.data.presets.images import image_inputs
from stackwise.data.presets.labelled import array_inputs, text_classification_inputs
from stackwise.data.presets.pairs import matching_inputs, seq2seq_inputs
from stackwise.data.presets.tables import table_inputs

__all__ = [
    "array_inputs",
    "chat_inputs",
    "image_inputs",
    "matching_inputs",
    "seq2seq_inputs",
    "table_inputs",
    "text_classification_inputs",
]
