"""Models from and for other tools: Hugging Face's folders, and StableHLO."""

from stackwise.interop.adapters import load_adapter, save_adapter
from stackwise.interop.exporting import export
from stackwise.interop.pretrained import from_pretrained, load_tokenizer, save_pretrained

__all__ = [
    "export",
    "from_pretrained",
    "load_adapter",
    "load_tokenizer",
    "save_adapter",
    "save_pretrained",
]
