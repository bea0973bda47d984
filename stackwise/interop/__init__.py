"""Models from and for other tools: Hugging Face's folders, and StableHLO."""

from stackwise.interop.chat_templates import load_chat_template
from stackwise.interop.exporting import export
from stackwise.interop.pretrained import from_pretrained, load_tokenizer, save_pretrained

__all__ = ["export", "from_pretrained", "load_chat_template", "load_tokenizer", "save_pretrained"]
