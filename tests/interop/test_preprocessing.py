"""Compares the preprocessing of images with transformers' processors, and with its formulas."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import data, interop
from stackwise.data.fields import ImageField
from stackwise.data.readers.rows import Row
from stackwise.data.run_files import RunFiles

Image = pytest.importorskip("PIL.Image")

RECORDED = Path(__file__).parents[1] / "fixtures" / "transformers"
PIXELS = np.random.default_rng(0).integers(256, size=(131, 200, 4), dtype=np.uint8)
STEPS = {
    "resize": None,
    "filter": "nearest",
    "shape": [2, 3, 3],
    "scale": 0.5,
    "mean": [1, 2, 3],
    "std": [4, 5, 6],
}
SETTINGS = [
    *[(kind, {}) for kind in ("vit", "dinov2", "resnet")],
    ("vit", {"size": {"height": 9, "width": 14}, "resample": 1, "do_normalize": False}),
    ("vit", {"size": 9, "default_to_square": False, "do_center_crop": True, "crop_size": [6, 12]}),
    ("vit", {"size": [7, 8], "do_rescale": False, "image_mean": 100, "image_std": 50.0}),
    ("vit", {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 13, "crop_pct": 0.7}),
    ("dinov2", {"size": {"shortest_edge": 16}, "crop_size": 13, "rescale_factor": 0.01}),
    ("dinov2", {"do_resize": False, "crop_size": {"height": 40, "width": 41}, "do_pad": None}),
    ("resnet", {"size": {"shortest_edge": 20}, "resample": 0, "image_mean": [0.1, 0.2, 0.3]}),
    ("resnet", {"image_processor_type": "ViTImageProcessorFast", "size": 11, "do_rescale": None}),
]

pytestmark = pytest.mark.filterwarnings("ignore:::(torch|transformers|huggingface_hub)")


def written(folder, kind, settings):
    shutil.copy(RECORDED / kind / "config.json", folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def encoded(cell, steps):
    field = ImageField("x", preprocessing=steps)
    return field.encode([field.parse(Row("a", {"x": cell}))])[0]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_the_pixels_equal_those_of_transformers(kind, settings, tmp_path):
    auto = pytest.importorskip("transformers.models.auto.image_processing_auto")
    steps = json.loads(json.dumps(interop.load_preprocessing(written(tmp_path, kind, settings))))
    reference = auto.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    images = {"jpg": PIXELS[..., :3], "png": PIXELS[:50, :33], "bmp": PIXELS[:7, :10, 0]}
    for suffix, pixels in images.items():
        Image.fromarray(pixels).save(path := tmp_path / f"image.{suffix}")
        with Image.open(path) as image:
            expected = reference(image, do_convert_rgb=True)["pixel_values"][0]
        assert_allclose(encoded(path, steps), np.moveaxis(expected, 0, -1), rtol=0, atol=1e-6)


def test_the_settings_of_resnet_50(tmp_path):
    settings = {"crop_pct": 0.875, "size": 224, "image_std": [0.1, 0.2, 0.3]}
    assert interop.load_preprocessing(written(tmp_path, "resnet", settings)) == {
        "resize": 256,
        "filter": "bicubic",
        "shape": [224, 224, 3],
        "scale": 1 / 255,
        "mean": [0.5, 0.5, 0.5],
        "std": [0.1, 0.2, 0.3],
    }


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("vit", {"do_pad": True}, "sets do_pad to True"),
        ("vit", {"crop_pct": 0.9}, "sets crop_pct to 0.9"),
        ("vit", {"resample": 9}, "resample is 9"),
        ("vit", {"image_processor_type": "DetrImageProcessor"}, "for a DetrImageProcessor"),
        ("vit", {"size": {"shortest_edge": 8, "longest_edge": 9}}, "sets size to .*longest_edge"),
        ("vit", {"image_std": [1, 0, 1]}, "config.json: std must be 3 positive"),
        ("dinov2", {"do_center_crop": False}, "do_center_crop to False.*one height"),
        ("resnet", {"size": [8, 8]}, "crop_pct needs a shortest_edge"),
        ("resnet", {"do_center_crop": True}, "do_center_crop is True"),
        ("gpt2", {}, "takes texts"),
    ],
)
def test_other_settings_are_refused_by_name(kind, settings, message, tmp_path):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        interop.load_preprocessing(written(tmp_path, kind, settings))


def test_a_missing_file_is_named():
    with pytest.raises(FileNotFoundError, match=r"no preprocessor_config\.json"):
        interop.load_preprocessing(RECORDED / "vit")


@pytest.mark.parametrize("purpose", ["prediction", "evaluation"])
def test_a_runs_file_and_its_labels_are_enough(purpose):
    texts = {"preprocessing.json": json.dumps(STEPS), "labels.json": '["a", "b"]'}
    with RunFiles(texts, purpose).in_use():
        inputs = data.image_inputs([{"image": PIXELS[:5, :5, :3], "label": "b"}])
    images, *others = next(iter(inputs.eval_stream(1)))
    assert images.dtype == np.float32
    assert_allclose(images[0], (PIXELS[1:3, 1:4, :3] * 0.5 - [1, 2, 3]) / [4, 5, 6], rtol=1e-6)
    assert_array_equal([x[0] for x in others], [1, 1] if purpose == "evaluation" else [])


def test_size_scales_the_resizing_with_the_crop():
    rows = [{"image": PIXELS[i:, :, :3], "label": i % 2} for i in range(10)]
    steps = STEPS | {"resize": 32, "shape": [28, 28, 3]}
    saved = data.image_inputs(rows, preprocessing=steps, size=7).files.value("preprocessing.json")
    assert saved == STEPS | {"resize": 8, "shape": [7, 7, 3]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocessing": "facebook/dinov2-small"}, "must be a dict.*load_preprocessing"),
        ({"preprocessing": STEPS | {"mean": [1]}}, "mean must be 3 number"),
        ({"preprocessing": STEPS | {"resize": 0}}, "resize must be"),
        ({"preprocessing": STEPS, "size": 8}, "size needs a preprocessing that resizes"),
    ],
)
def test_a_faulty_preprocessing_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        data.image_inputs([{"image": PIXELS, "label": "a"}], **options)
