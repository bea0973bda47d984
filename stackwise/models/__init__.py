"""Models: functions that return trees of layers."""

from stackwise.models import mlp, transformer
from stackwise.models.mlp import MLP
from stackwise.models.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerEncoder,
    TransformerLM,
)

__all__ = [
    "MLP",
    "Transformer",
    "TransformerDecoder",
    "TransformerEncoder",
    "TransformerLM",
    "mlp",
    "transformer",
]
