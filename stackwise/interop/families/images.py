"""What the families that take images have in common."""

from typing import Any, cast

from stackwise import shapes
from stackwise.interop.families.family import Family, Head
from stackwise.interop.families.mapping import Transform
from stackwise.models.pretrained.image_heads import ImageHead

# PyTorch keeps a convolution's kernel `[outputs, inputs, height, width]`.
KERNEL = Transform(lambda x: x.transpose(2, 3, 1, 0), lambda x: x.transpose(3, 2, 0, 1))


class ImageFamily(Family):
    """A family that transformers saves as `<name>Model` or as `<name>ForImageClassification`.

    Attributes:
        name: The start of those class names.
        image_processor: The one for a `preprocessor_config.json` that names none.
    """

    heads = ("none", "embedding", "classifier")
    takes = "images"
    name: str
    image_processor: str

    @property
    def prefix(self) -> str:
        """The start of the body's tensor names, which only a classifier's files have."""
        return self.optional_prefix if self.head == "classifier" else ""

    @property
    def n_channels(self) -> int:
        """That of the images."""
        return int(self.config.get("num_channels", 3))

    @property
    def image_size(self) -> tuple[int, int]:
        """A usual height and width."""
        return 224, 224

    def own_head(self) -> Head:
        bare, classifier = self._architectures("none"), self._architectures("classifier")
        saved = self.config.get("architectures") or bare
        if saved not in (bare, classifier):
            raise NotImplementedError(
                f"architectures is {saved}, but only {bare + classifier} can be loaded whole. For "
                "the body alone, pass head='none' or head='embedding'."
            )
        return "classifier" if saved == classifier else "none"

    def head_arguments(self) -> tuple[ImageHead, int]:
        """Returns the model's `head` and `n_classes`."""
        config = self.config
        if self.head == "classifier" and config.get("architectures") == self._architectures("none"):
            raise ValueError(
                f"{config.path} describes a {self.name}Model, which has no classifier. Put a "
                "`Dense` on head='embedding', or train one with the config finetune_images."
            )
        n_classes = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        return cast(ImageHead, self.head), n_classes

    def config_to_save(self) -> dict[str, Any]:
        return super().config_to_save() | {"architectures": self._architectures(self.head)}

    def input_signature(self) -> shapes.Signature:
        return shapes.ShapeDtype((1, *self.image_size, self.n_channels))

    def _architectures(self, head: Head) -> list[str]:
        return [self.name + ("ForImageClassification" if head == "classifier" else "Model")]


# The settings that choose the outputs of transformers' backbones, and no others.
BACKBONE_SETTINGS = ("_out_features", "_out_indices", "out_features", "out_indices", "stage_names")
