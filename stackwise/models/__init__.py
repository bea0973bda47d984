"""Models: functions that return trees of layers."""

from stackwise.models import mlp, neural_gpu, resnet, rnn, transformer
from stackwise.models.mlp import MLP
from stackwise.models.neural_gpu import NeuralGPU
from stackwise.models.resnet import Resnet50, WideResnet
from stackwise.models.rnn import GRULM, RNNLM, LSTMSeq2SeqAttn
from stackwise.models.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerEncoder,
    TransformerLM,
)

__all__ = [
    "GRULM",
    "MLP",
    "RNNLM",
    "LSTMSeq2SeqAttn",
    "NeuralGPU",
    "Resnet50",
    "Transformer",
    "TransformerDecoder",
    "TransformerEncoder",
    "TransformerLM",
    "WideResnet",
    "mlp",
    "neural_gpu",
    "resnet",
    "rnn",
    "transformer",
]
