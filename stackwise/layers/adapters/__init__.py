"""Changes a trained model by freezing, replacing, adapting or quantizing its layers."""

from stackwise.layers.adapters.lora import LoRA, with_lora, with_lora_merged
from stackwise.layers.adapters.quantization import with_quantized
from stackwise.layers.adapters.surgery import freeze, freeze_all_but_last, unfreeze, with_replaced

__all__ = [
    "LoRA",
    "freeze",
    "freeze_all_but_last",
    "unfreeze",
    "with_lora",
    "with_lora_merged",
    "with_quantized",
    "with_replaced",
]
