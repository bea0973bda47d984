"""How a pretrained model takes its images: resized, cropped and normalised."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, cast

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # By Pillow's numbers.


class Preprocessing(TypedDict):
    """The steps from an image to a model's input, in their order.

    Attributes:
        resize: `[height, width]`; or the length of the shorter side, to which the other keeps its
            ratio, rounded down; or None.
        filter: The name of Pillow's filter for that, such as 'bicubic'.
        shape: `[height, width, channels]`. So much is cut from the centre, with black beyond the
            edges. An odd pixel that is left over goes last, and one that is added goes first.
        scale: The result is `(bytes * scale - mean) / std`.
        mean: One for each channel.
        std: Likewise.
    """

    resize: int | list[int] | None
    filter: str
    shape: list[int]
    scale: float
    mean: list[float]
    std: list[float]


def checked(steps: object, place: str = "preprocessing") -> Preprocessing:
    """Returns `steps`, and refuses anything that is no `Preprocessing`."""
    keys = list(Preprocessing.__annotations__)
    if not isinstance(steps, Mapping) or set(steps) != set(keys):
        raise ValueError(
            f"{place} must be a dict with the keys {keys}, as `interop.load_preprocessing` gives "
            f"(in gin, `@load_preprocessing()`); got {steps!r}."
        )

    def require(key: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise ValueError(f"{place}: {key} must be {expected}; got {steps[key]!r}.")

    resize, shape = steps["resize"], steps["shape"]
    is_a_size = resize is None or _is_size(resize) or _are(_is_size, resize, 2)
    require("resize", is_a_size, "[height, width], the shorter side, or None")
    require("filter", steps["filter"] in FILTERS, f"one of {FILTERS}")
    require("shape", _are(_is_size, shape, 3) and shape[2] in (1, 3), "[height, width, 1 or 3]")
    require("scale", _is_positive(steps["scale"]), "a positive number")
    require("mean", _are(_is_number, steps["mean"], shape[2]), f"{shape[2]} number(s)")
    require("std", _are(_is_positive, steps["std"], shape[2]), f"{shape[2]} positive number(s)")
    return cast(Preprocessing, steps)


def for_size(steps: Preprocessing, size: int) -> Preprocessing:
    """Returns the steps that show the same part of an image in `size` by `size` pixels."""
    (height, width, channels), resize = steps["shape"], steps["resize"]
    if not _is_size(size):
        raise ValueError(f"size must be a positive number of pixels; got {size!r}.")
    if height != width or resize is None:
        raise ValueError("size needs a preprocessing that resizes to a square. Leave it out.")
    scaled = np.round(np.multiply(resize, size / height)).astype(int).tolist()
    return {**steps, "resize": scaled, "shape": [size, size, channels]}


def resized_and_cropped(image: "Image", steps: Preprocessing) -> "Image":
    """Returns the image in the height and the width of `shape`."""
    resize, (height, width, _) = steps["resize"], steps["shape"]
    if isinstance(resize, int):
        resize = [resize * side // min(image.size) for side in (image.height, image.width)]
    if resize is not None:
        image = image.resize((resize[1], resize[0]), FILTERS.index(steps["filter"]))
    top, left = (image.height - height) // 2, (image.width - width) // 2
    return image.crop((left, top, left + width, top + height))


def normalised(pixels: np.ndarray, steps: Preprocessing) -> np.ndarray:
    """Maps bytes `[..., channels]` to float32."""
    mean, std = (np.asarray(values, np.float32) for values in (steps["mean"], steps["std"]))
    return np.asarray(((pixels * float(steps["scale"])).astype(np.float32) - mean) / std)


def _are(is_valid: Callable[[Any], bool], values: object, n: int) -> bool:
    return isinstance(values, (list, tuple)) and len(values) == n and all(map(is_valid, values))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _is_positive(value: Any) -> bool:
    return _is_number(value) and bool(value > 0)


def _is_size(value: object) -> bool:
    return isinstance(value, int) and value > 0
