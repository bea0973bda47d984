"""Reads how a pretrained model's images are prepared, from its `preprocessor_config.json`."""

import os
from pathlib import Path
from typing import Any

from stackwise.config import configurable
from stackwise.data.fields.preprocessing import FILTERS, Preprocessing, checked
from stackwise.interop import folders
from stackwise.interop.families import FAMILIES, family_of
from stackwise.interop.families.family import Config, Family
from stackwise.interop.families.images import ImageFamily
from stackwise.interop.folders import CONFIG_FILE
from stackwise.storage import is_file

_FILE = "preprocessor_config.json"

# The settings that can be followed, with the values that each of transformers' processors assumes.
_COMMON: dict[str, Any] = {
    "do_resize": True,
    "size": 224,
    "default_to_square": False,  # Whether a single number is both sides, or only the shorter.
    "resample": FILTERS.index("bicubic"),
    "do_center_crop": False,
    "crop_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_PROCESSORS = {
    "BitImageProcessor": _COMMON
    | {
        "do_center_crop": True,
        "crop_size": 224,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
    "ConvNextImageProcessor": _COMMON | {"size": 384, "crop_pct": 0.875},
    "ViTImageProcessor": _COMMON
    | {"default_to_square": True, "resample": FILTERS.index("bilinear")},
}
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
# These change no pixel. An image always gets the colours that the model takes.
_HARMLESS = (
    *_TYPE_KEYS,
    "_valid_processor_keys",
    "data_format",
    "do_convert_rgb",
    "processor_class",
)
_UNCROPPED_FROM = 384  # From this size on, `crop_pct` does not apply.


@configurable("trax.interop")
def load_preprocessing(
    name_or_folder: str | os.PathLike[str], *, revision: str | None = None
) -> Preprocessing:
    """Returns how a pretrained model takes its images, as a plain dict for `data.image_inputs`.

    The pixels then equal those of transformers' ViT, BiT or ConvNeXt image processor on Pillow.
    Other processors and settings are refused.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face Hub, which needs the extra `hf`.
        revision: A commit, a branch or a tag on the Hub.
    """
    folder = folders.fetch_folder(name_or_folder, [CONFIG_FILE, _FILE], revision)
    config = Config(folders.read_json(folder / CONFIG_FILE), folder / CONFIG_FILE)
    is_for_images = issubclass(FAMILIES.get(config.get("model_type", ""), Family), ImageFamily)
    family = family_of(config, "none" if is_for_images else None)
    if not isinstance(family, ImageFamily):
        raise ValueError(f"{name_or_folder} takes texts. Name a model that takes images.")
    settings = _settings(folder / _FILE, family.image_processor)
    resize, (height, width) = _resize_and_crop(settings)

    def per_channel(key: str, neutral: float) -> list[float]:
        values = settings[key] if settings["do_normalize"] else neutral
        return values if isinstance(values, list) else [values] * family.n_channels

    resample = settings.one_of("resample", range(len(FILTERS)), default=None)
    return checked(
        {
            "resize": resize,
            "filter": FILTERS[resample],
            "shape": [height, width, family.n_channels],
            "scale": settings["rescale_factor"] if settings["do_rescale"] else 1.0,
            "mean": per_channel("image_mean", 0.0),
            "std": per_channel("image_std", 1.0),
        },
        str(settings.path),
    )


def _settings(path: Path, usual_processor: str) -> Config:
    """Returns the file's settings, with its processor's defaults."""
    if not is_file(path):
        raise FileNotFoundError(
            f"{path.parent} has no {_FILE}, which says how the model takes its images. Copy it "
            "from the original model."
        )
    given = folders.read_json(path)
    name = next(filter(None, map(given.get, _TYPE_KEYS)), usual_processor)
    processor = name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
    if processor not in _PROCESSORS:
        raise NotImplementedError(f"{path} is for a {name}; only {[*_PROCESSORS]} can be loaded.")
    defaults = _PROCESSORS[processor]
    for key, value in given.items():
        if key not in (*defaults, *_HARMLESS) and value is not None and value is not False:
            raise NotImplementedError(
                f"{path} sets {key} to {value!r}, but of a {processor} only {[*defaults]} can be "
                "loaded. Remove it if it changes no pixel."
            )
    return Config(defaults | {key: given[key] for key in defaults if key in given}, path)


def _resize_and_crop(settings: Config) -> tuple[int | list[int] | None, list[int]]:
    """Returns `Preprocessing`'s `resize`, and the final height and width."""
    resize = None
    if settings["do_resize"]:
        resize = _size(settings, "size", is_square=settings["default_to_square"])
    if resize is not None and "crop_pct" in settings:
        settings.one_of("do_center_crop", [False, None], default=None)
        if not isinstance(resize, int):
            raise _unsupported(settings, "size", "crop_pct needs a shortest_edge")
        square = [resize, resize]
        return int(resize / settings["crop_pct"]) if resize < _UNCROPPED_FROM else square, square
    key = "crop_size" if settings["do_center_crop"] else "do_center_crop"
    final = _size(settings, key, is_square=True) if settings["do_center_crop"] else resize
    if not isinstance(final, list):
        raise _unsupported(settings, key, "the images of a batch need one height and one width")
    return resize, final


def _size(settings: Config, key: str, *, is_square: bool) -> int | list[int]:
    """Returns a height and a width, or the length of the shorter side."""
    match settings[key]:
        case int(side):
            return [side, side] if is_square else side
        case [height, width]:
            return [height, width]
        case {"height": height, "width": width, **others} if not any(others.values()):
            return [height, width]
        case {"shortest_edge": int(side), **others} if not any(others.values()):
            return side
    raise _unsupported(settings, key, "only height and width, or shortest_edge, can be loaded")


def _unsupported(settings: Config, key: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"{settings.path} sets {key} to {settings[key]!r}, but {reason}.")
