"""Models from and for other tools: Hugging Face's folders, and StableHLO."""

from stackwise.interop.exporting import export
from stackwise.interop.preprocessing import load_preprocessing
from stackwise.interop.pretrained import from_pretrained, load_tokenizer, save_pretrained

__all__ = ["export", "from_pretrained", "load_preprocessing", "load_tokenizer", "save_pretrained"]
