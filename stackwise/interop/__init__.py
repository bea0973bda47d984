"""Models from and for other tools: Hugging Face's folders, and StableHLO."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.interop.chat_templates import load_chat_template
from stackwise.interop.exporting import export
from stackwise.interop.pretrained import from_pretrained, pad_id, save_pretrained
from stackwise.interop.tokenizing import load_tokenizer

__all__ = [
    "export",
    "from_pretrained",
    "load_chat_template",
    "load_tokenizer",
    "pad_id",
    "save_pretrained",
]

_serve_old_names(__name__)
