"""Images in any size, format and colour mode. Reading them needs the extra `images`."""

import contextlib
import functools
import io
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stackwise.data.fields.base import Field
from stackwise.data.fields.preprocessing import (
    Preprocessing,
    checked,
    normalised,
    resized_and_cropped,
)
from stackwise.data.fields.registry import register_field
from stackwise.data.readers.cells import is_instance
from stackwise.data.readers.images import IMAGE_SUFFIXES, has_image_suffix
from stackwise.data.readers.rows import Row
from stackwise.extras import require_extra
from stackwise.storage import local_path
from stackwise.validation import require_positive

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_SAMPLED = 256
# How PNG, JPEG, GIF, TIFF, WebP, BMP and AVIF start.
_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}|....ftypavif",
    re.DOTALL,
)


@register_field
class ImageField(Field[np.ndarray]):
    """Encodes images as float32 `[batch, height, width, channels]`, from 0 to 1.

    A cell is a path, a file's bytes, a Hugging Face dict of those two, a Pillow image, or a uint8
    array. Each image is turned upright by its EXIF tag, laid on white where it is transparent, and
    stretched to `shape`. 16 bits are scaled to 8, and of several frames the first counts.

    Args:
        column: The column of the images.
        shape: `(height, width, channels)`, with 1 channel for grey or 3 for RGB.
        preprocessing: In place of `shape`, that of a pretrained model, as from
            `interop.load_preprocessing`. It then decides the size, the crop and the values' range.
    """

    kind = "image"

    def __init__(
        self,
        column: str,
        *,
        shape: Sequence[int] | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        super().__init__(column)
        self.preprocessing = preprocessing
        if preprocessing is not None:
            if shape is not None:
                raise ValueError("A preprocessing has its own shape. Give only one of the two.")
            shape = checked(preprocessing)["shape"]
        if shape is None or np.shape(shape) != (3,) or shape[2] not in (1, 3):
            raise ValueError(f"shape must be (height, width, 1 or 3 channels); got {shape!r}.")
        height, width, channels = shape
        require_positive(height=height, width=width)
        self.shape = height, width, channels

    def parse(self, row: Row) -> np.ndarray:
        """Returns the pixels, as uint8 in `shape`."""
        height, width, channels = self.shape
        with _opened(row, self.columns[0]) as image:
            is_the_callers = image is row.cells[self.columns[0]]
            if not (is_the_callers or self.preprocessing):  # Those must keep their exact pixels.
                image.draft(None, (4 * max(height, width),) * 2)  # Decodes a large JPEG sooner.
            plain = _upright_rgb(image).convert("L" if channels == 1 else "RGB")
        if self.preprocessing:
            plain = resized_and_cropped(plain, self.preprocessing)
        return np.asarray(plain.resize((width, height))).reshape(self.shape)

    def describe(self) -> str:
        """Returns the size and the colours."""
        height, width, channels = self.shape
        return f"{height} high, {width} wide, {'grey' if channels == 1 else 'RGB'}"

    def encode(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Stacks the images, and divides them by 255 or normalises them by `preprocessing`."""
        if self.preprocessing:
            return normalised(np.stack(values), self.preprocessing)
        return np.stack(values).astype(np.float32) / np.float32(255)


def suitable_shape(
    rows: Sequence[Row], column: str, *, size: int | None = None, most: int = 64
) -> tuple[int, int, int]:
    """Returns a shape for `ImageField`, judging by a few hundred evenly spread rows.

    It has their median height and width, shrunk alike until neither exceeds `most`; or else `size`
    for both. It has one channel if they are all grey.
    """
    require_positive(most=most, size=1 if size is None else size)
    if not rows:
        raise ValueError(f"The data has no rows, so there are no images in {column!r}.")
    sizes, has_colour = [], False
    for i in np.linspace(0, len(rows) - 1, min(len(rows), _MOST_SAMPLED), dtype=int).tolist():
        with _opened(rows[i], column) as image:
            plain = _upright_rgb(image)
        sizes.append((plain.height, plain.width))
        has_colour = has_colour or bool(np.ptp(np.asarray(plain), axis=-1).any())
    typical = np.median(sizes, axis=0)
    height, width = (max(1, round(x)) for x in typical * min(1, most / typical.max()))
    return size or height, size or width, 3 if has_colour else 1


def is_image(cell: object) -> bool:
    """Tells by its type, its suffix or its first bytes whether a cell holds or names an image."""
    if isinstance(cell, Mapping):
        return cell.keys() == {"bytes", "path"} and any(map(is_image, cell.values()))
    if isinstance(cell, (str, os.PathLike)):
        return has_image_suffix(cell)
    if isinstance(cell, bytes):
        return _SIGNATURE.match(cell) is not None
    return _are_pixels(cell) or is_instance(cell, "PIL.Image", "Image")


def _are_pixels(cell: object) -> bool:
    if not isinstance(cell, np.ndarray) or cell.dtype != np.uint8 or not cell.size:
        return False
    return cell.ndim == 2 or (cell.ndim == 3 and cell.shape[2] <= 4)


@contextlib.contextmanager
def _opened(row: Row, column: str) -> Iterator["Image"]:
    """Yields a cell's image. Pillow decodes lazily, so errors in the block get the row's place."""
    formats = _formats()
    from PIL import Image

    source = _source(row, column)
    named_already = isinstance(source, Path) and str(source) == row.place
    what = str(source) if isinstance(source, Path) else repr(column)
    what = what if named_already else f"{row.place}: {what}"
    try:
        if isinstance(source, np.ndarray):
            yield Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
        elif isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(source, formats=formats) as image:
                yield image
    except FileNotFoundError as error:
        start = Path(row.folder or "").absolute()
        raise ValueError(
            f"{what} does not exist. Correct the path; a relative one starts in {start}."
        ) from error
    except Exception as error:  # Pillow's decoders share no narrower base.
        cause = (
            "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        raise ValueError(
            f"{what} cannot be read as an image ({cause}). Save it again as PNG or JPEG, or "
            "remove it."
        ) from error


@functools.cache
def _formats() -> list[str]:
    """Returns Pillow's names for the usual formats. Some others, such as EPS, start a program."""
    require_extra("PIL", "images")
    from PIL import Image

    known = Image.registered_extensions()
    return sorted({known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known})


def _source(row: Row, column: str) -> "Path | io.BytesIO | np.ndarray | Image":
    cell: Any = row.cells[column]
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path") or cell
    if isinstance(cell, os.PathLike) or (isinstance(cell, str) and cell.strip()):
        return Path(row.folder or "", local_path(cell, f"{row.place}: an image"))
    if isinstance(cell, bytes):
        return io.BytesIO(cell)
    if is_image(cell):
        return cell
    found = f"{cell.dtype} {cell.shape}" if isinstance(cell, np.ndarray) else reprlib.repr(cell)
    raise ValueError(
        f"{row.place}: {column!r} holds {found}, which is no image. Give a path, a file's bytes, a "
        "Pillow image, or a uint8 array [height, width] or [height, width, channels]."
    )


def _upright_rgb(image: "Image") -> "Image":
    """Returns the image as a viewer would show it on a white page."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, and not scale them.
        pixels, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= pixels.min() <= pixels.max() <= white:
            raise ValueError(f"its pixels do not lie between 0 and {white}")
        image = Image.fromarray(np.round(pixels * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
