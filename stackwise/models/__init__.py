"""Models: functions that return trees of layers."""

from typing import TYPE_CHECKING

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.extras import names_on_first_use as _names_on_first_use
from stackwise.models import (
    configurable_transformer,
    layerdrop_transformer,
    mlp,
    neural_gpu,
    reformer,
    resnet,
    rezero,
    rnn,
    transformer,
)
from stackwise.models.configurable_transformer import (
    ConfigurableTransformer,
    ConfigurableTransformerEncoder,
    ConfigurableTransformerLM,
)
from stackwise.models.image_classifier import ImageClassifier, ImageFeatures
from stackwise.models.layerdrop_transformer import (
    EveryOtherLayerDropTransformerLM,
    LayerDropTransformerLM,
    SkippingTransformerLM,
)
from stackwise.models.mlp import MLP
from stackwise.models.neural_gpu import NeuralGPU
from stackwise.models.next_token import GPT2, Llama
from stackwise.models.pretrained.bert import BERTEncoder
from stackwise.models.pretrained.resnet import ResNet
from stackwise.models.pretrained.t5 import T5, T5Encoder
from stackwise.models.pretrained.vit import DINOv2, ViT
from stackwise.models.reformer import Reformer, ReformerLM
from stackwise.models.resnet import Resnet50, WideResnet
from stackwise.models.rezero import (
    ReZeroTransformer,
    ReZeroTransformerDecoder,
    ReZeroTransformerEncoder,
    ReZeroTransformerLM,
)
from stackwise.models.rnn import GRULM, RNNLM, LSTMSeq2SeqAttn
from stackwise.models.table import TableModel
from stackwise.models.text_classifier import BagOfTokens, EmbeddingClassifier
from stackwise.models.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerEncoder,
    TransformerLM,
)

__all__ = [
    "GPT2",
    "GRULM",
    "MLP",
    "RNNLM",
    "T5",
    "BERTEncoder",
    "BagOfTokens",
    "ConfigurableTransformer",
    "ConfigurableTransformerEncoder",
    "ConfigurableTransformerLM",
    "DINOv2",
    "EmbeddingClassifier",
    "EveryOtherLayerDropTransformerLM",
    "ImageClassifier",
    "ImageFeatures",
    "LSTMSeq2SeqAttn",
    "LayerDropTransformerLM",
    "Llama",
    "NeuralGPU",
    "ReZeroTransformer",
    "ReZeroTransformerDecoder",
    "ReZeroTransformerEncoder",
    "ReZeroTransformerLM",
    "Reformer",
    "ReformerLM",
    "ResNet",
    "Resnet50",
    "SkippingTransformerLM",
    "T5Encoder",
    "TableModel",
    "Transformer",
    "TransformerDecoder",
    "TransformerEncoder",
    "TransformerLM",
    "ViT",
    "WideResnet",
    "configurable_transformer",
    "layerdrop_transformer",
    "mlp",
    "neural_gpu",
    "reformer",
    "resnet",
    "rezero",
    "rnn",
    "transformer",
]

if TYPE_CHECKING:
    from stackwise.models.research import *  # noqa: F403
else:
    __getattr__ = _names_on_first_use(__name__)

_serve_old_names(__name__)
