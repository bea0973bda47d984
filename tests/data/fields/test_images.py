import io

import numpy as np
import pytest
from helpers import run_python
from numpy.testing import assert_allclose, assert_array_equal

from stackwise.data.fields import ImageField
from stackwise.data.fields.images import is_image, suitable_shape
from stackwise.data.readers.rows import Row

Image = pytest.importorskip("PIL.Image")

PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
GREY = PIXELS[..., :1]


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def row(cell, folder=None):
    return Row("a.csv:2", {"x": cell}, folder)


def parsed(cell, shape=PIXELS.shape, folder=None):
    return ImageField("x", shape=shape).parse(row(cell, folder))


def test_every_kind_of_cell_gives_the_same_pixels(tmp_path):
    content = saved(image := Image.fromarray(PIXELS))
    (path := tmp_path / "a.png").write_bytes(content)
    dicts = {"bytes": content, "path": None}, {"bytes": None, "path": "a.png"}
    for cell in ("a.png", str(path), path, content, image, PIXELS, *dicts):
        assert is_image(cell)
        assert_array_equal(parsed(cell, folder=str(tmp_path)), PIXELS, strict=True)
    batch = ImageField("x", shape=PIXELS.shape).encode([PIXELS])
    assert_array_equal(batch, PIXELS[None].astype(np.float32) / 255, strict=True)


@pytest.mark.parametrize("cell", ["png", b"BMW is a car", None, 3, {}, PIXELS / 255, PIXELS[0, 0]])
def test_other_cells_are_no_images(cell):
    assert not is_image(cell)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_exif_turns_an_image_upright(orientation, turns):
    (exif := Image.Exif())[0x0112] = orientation
    content = saved(Image.fromarray(np.rot90(PIXELS, turns)), exif=exif)
    assert_array_equal(parsed(content), PIXELS)
    assert suitable_shape([row(content)], "x") == PIXELS.shape


def test_colour_modes():
    assert_array_equal(parsed(GREY), np.repeat(GREY, 3, -1))
    assert_allclose(parsed(PIXELS, GREY.shape)[..., 0], PIXELS @ [0.299, 0.587, 0.114], atol=0.51)
    inks = Image.frombytes("CMYK", (6, 4), np.dstack([255 - PIXELS, 0 * GREY]).tobytes())
    assert_array_equal(parsed(saved(inks, "TIFF")), PIXELS)
    for deep, format in [
        (np.uint16(257), "PNG"),
        (np.uint16(257), "PPM"),
        (np.float32(1 / 255), "TIFF"),
    ]:
        content = saved(Image.fromarray(GREY[..., 0] * deep), format)
        assert_array_equal(parsed(content, GREY.shape), GREY)


def test_what_is_transparent_is_white():
    alpha = GREY / 255
    assert_allclose(parsed(np.dstack([PIXELS, GREY])), alpha * PIXELS + (1 - alpha) * 255, atol=1)
    palette = Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([10, 20, 30, 40, 50, 60])
    assert parsed(saved(palette, transparency=1), (1, 2, 3)).tolist() == [[[10, 20, 30], [255] * 3]]


def test_a_large_photograph_is_resized_and_the_callers_image_is_kept():
    halves = np.zeros((400, 800, 3), np.uint8)
    halves[:, 400:] = 200, 100, 50
    content = saved(Image.fromarray(halves), "JPEG")
    for cell in (content, image := Image.open(io.BytesIO(content))):
        assert_allclose(parsed(cell)[:, [0, -1]], halves[:4, [0, -1]], atol=3)
    assert image.size == (800, 400)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (saved(Image.fromarray(PIXELS))[:70], r"'x' cannot be read as an image \(.*truncated"),
        (b"<html>", "'x' cannot be read as an image .its format is unknown"),
        (Image.new("F", (2, 2), 7.0), "'x' cannot .* between 0 and 1"),
        ("missing.png", "missing.png does not exist"),
        ("https://example.invalid/a.png", "an image cannot be at a URL"),
        ("", "'x' holds '', which is no image"),
        (PIXELS / 255, r"'x' holds float64 \(4, 6, 3\)"),
    ],
    ids=range(7),
)
def test_a_bad_cell_is_named(cell, message):
    with pytest.raises(ValueError, match=f"^a.csv:2: {message}"):
        parsed(cell)


def test_the_suitable_shape_is_typical_and_capped():
    rows = [row(np.zeros((*size, 3), np.uint8)) for size in [(9, 9), (100, 200), (300, 400)]]
    assert suitable_shape(rows, "x") == (32, 64, 1)
    assert suitable_shape(rows, "x", most=500) == (100, 200, 1)
    assert suitable_shape([*rows, row(PIXELS)], "x", size=96) == (96, 96, 3)


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 2), (0, 4, 3), 28])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(ValueError, match="must be"):
        ImageField("x", shape=shape)


def test_pillow_is_needed_only_to_read_an_image():
    code = (
        "import sys; sys.modules['PIL'] = None\n"
        "from stackwise.data.fields import images\n"
        "assert images.is_image('a.png') and not images.is_image(3)\n"
        "images.suitable_shape([images.Row('a', {'x': 'a.png'})], 'x')"
    )
    assert 'pip install ".[images]"' in run_python("-c", code, status=1).stderr
