"""Changes a trained model by freezing, replacing, adapting or quantizing its layers."""

from stackwise.layers.adapters.lora import LoRA, with_lora, with_lora_merged
from stackwise.layers.adapters.quantization import with_quantized
from stackwise.layers.adapters.surgery import freeze, unfreeze, with_replaced

__all__ = [
    "LoRA",
    "freeze",
    "unfreeze",
    "with_lora",
    "with_lora_merged",
    "with_quantized",
    "with_replaced",
]
