"""The families of pretrained models, by the `model_type` in their `config.json`.

To add one, write a subclass of `Family` in a new file of this package, and list it in `FAMILIES`.
`gpt2.py` is a short example.
"""

from stackwise.interop.families import bert, gpt2, llama, resnet, t5, vit
from stackwise.interop.families.family import Config, Family, Head

FAMILIES: dict[str, type[Family]] = {
    "bert": bert.BertFamily,
    "dinov2": vit.DINOv2Family,
    "distilbert": bert.DistilBertFamily,
    "gpt2": gpt2.GPT2Family,
    "llama": llama.LlamaFamily,
    "mistral": llama.MistralFamily,
    "qwen2": llama.Qwen2Family,
    "qwen3": llama.Qwen3Family,
    "resnet": resnet.ResNetFamily,
    "roberta": bert.RobertaFamily,
    "t5": t5.T5Family,
    "vit": vit.ViTFamily,
    "xlm-roberta": bert.XLMRobertaFamily,
}


def family_of(config: Config, head: Head | None = None) -> Family:
    """Returns the family of the model that a config describes."""
    return family_class(config)(config, head)


def family_class(config: Config) -> type[Family]:
    """Returns the class of that family."""
    if "pretrained_cfg" in config or config.get("model_type") == "timm_wrapper":
        raise NotImplementedError(
            f"{config.path} describes a model of timm, whose layouts cannot be loaded. Use one "
            "that is saved for transformers, such as microsoft/resnet-50 or facebook/dinov2-small."
        )
    model_type = config.one_of("model_type", FAMILIES, default=None)
    for key in ("per_layer_config", "quantization_config", "transformers_weights"):
        config.one_of(key, [None], default=None)
    return FAMILIES[model_type]
