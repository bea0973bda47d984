"""ResNet, in transformers' layout."""

from collections.abc import Iterator

import numpy as np

from stackwise import layers as tl
from stackwise import models
from stackwise.interop.families.images import BACKBONE_SETTINGS, KERNEL, ImageFamily
from stackwise.interop.families.mapping import Entry, Tensor, Transform, linear

_STATISTIC = Transform(lambda x: x[None, None, None], np.ravel)
_COUNT = Transform(np.asarray, lambda x: x.astype(np.int64))


class ResNetFamily(ImageFamily):
    """Loads a `models.ResNet`.

    Its running statistics are frozen, so it gives the numbers of eval mode in train mode too, and
    no call changes them. `layers.unfreeze` lets training use and learn the batches' statistics.
    """

    name, image_processor, optional_prefix = "ResNet", "ConvNextImageProcessor", "resnet."
    harmless_settings = BACKBONE_SETTINGS
    ignored_tensors = ("classifier.*",)

    @property
    def has_bottlenecks(self) -> bool:
        """Whether a block has three convolutions, or two."""
        kinds = ["basic", "bottleneck"]
        return bool(self.config.one_of("layer_type", kinds, default="bottleneck") == "bottleneck")

    def build(self, dropout: float) -> tl.Layer:
        config = self.config
        config.one_of("hidden_act", ["relu"], default="relu")
        head, n_classes = self.head_arguments()
        model = models.ResNet(
            n_classes,
            head=head,
            d_stem=config["embedding_size"],
            widths=config["hidden_sizes"],
            depths=config["depths"],
            bottleneck=self.has_bottlenecks,
            first_stride=2 if config.get("downsample_in_first_stage", False) else 1,
            strides_early=config.get("downsample_in_bottleneck", False),
            dropout=dropout,
        )
        for norm in tl.find_layers(model, tl.BatchNorm).values():
            norm.own_state.set_frozen(True)
        return model

    def mapping(self) -> Iterator[Entry]:
        yield from _conv_norm("ResNet/0.Stem/0.ConvNorm", f"{self.prefix}embedder.embedder")
        for i, depth in enumerate(self.config["depths"]):
            for j in range(depth):
                halves = f"ResNet/{1 + i}.Stage/{j}.Block/0.Residual/0.Branch/1.Parallel"
                module = f"{self.prefix}encoder.stages.{i}.layers.{j}"
                if j == 0 and self._changes_the_shape(stage=i):
                    yield from _conv_norm(f"{halves}/0.ConvNorm", f"{module}.shortcut")
                for k in range(3 if self.has_bottlenecks else 2):
                    path = f"{halves}/1.Serial/{2 * k}.ConvNorm"
                    yield from _conv_norm(path, f"{module}.layer.{k}")
        if self.head == "classifier":
            yield Entry("ResNet/*.Head", linear("classifier.1", has_bias=True))

    def _changes_the_shape(self, stage: int) -> bool:
        config = self.config
        widens = config["embedding_size"] != config["hidden_sizes"][0]
        return bool(stage > 0 or widens or config.get("downsample_in_first_stage", False))


def _conv_norm(path: str, module: str) -> list[Entry]:
    norm = f"{module}.normalization"
    statistics = (
        Tensor(f"{norm}.running_mean", _STATISTIC),
        Tensor(f"{norm}.running_var", _STATISTIC),
        Tensor(f"{norm}.num_batches_tracked", _COUNT),
    )
    return [
        Entry(f"{path}/0.Conv", Tensor(f"{module}.convolution.weight", KERNEL)),
        Entry(
            f"{path}/1.BatchNorm", (Tensor(f"{norm}.bias"), Tensor(f"{norm}.weight")), statistics
        ),
    ]
