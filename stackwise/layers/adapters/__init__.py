"""Changes a trained model for fine-tuning: freezing, replacing and adapting its layers."""

from stackwise.layers.adapters.lora import LoRA, with_lora, with_lora_merged
from stackwise.layers.adapters.surgery import freeze, unfreeze, with_replaced

__all__ = ["LoRA", "freeze", "unfreeze", "with_lora", "with_lora_merged", "with_replaced"]
