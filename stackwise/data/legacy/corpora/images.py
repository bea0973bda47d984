"""Preprocessors for CIFAR and ImageNet, whose feature `image` is bytes `[height, width, 3]`.

NumPy's global generator seeds the augmentation.
"""

from collections.abc import Callable
from typing import Any

from stackwise.data.legacy.datasets import random_seed
from stackwise.data.legacy.preprocessing import (
    Dataset,
    Features,
    Tensor,
    check_features,
    check_pairs,
    preprocessor,
)
from stackwise.extras import import_extra

_CIFAR_MARGIN = 4
_IMAGENET_ZOOM = 256 / 224


@preprocessor
def cifar10_no_augmentation_preprocess(dataset: Dataset, training: bool) -> Dataset:
    """In `(features, targets)`, turns the image into float32 from 0 to 1."""
    tf = import_extra("tensorflow", "tfds")
    return _edit_images(dataset, lambda image: tf.cast(image, tf.float32) / 255)


@preprocessor
def cifar10_augmentation_preprocess(dataset: Dataset, training: bool) -> Dataset:
    """Like `cifar10_no_augmentation_preprocess`, but augments the images for training.

    Each is shifted by up to 4 pixels along both axes, on black, and mirrored half of the time.
    """
    images = _shifted_and_mirrored(dataset) if training else dataset
    return cifar10_no_augmentation_preprocess(images, training)


@preprocessor
def cifar10_augmentation_flatten_preprocess(
    dataset: Dataset, training: bool, predict_image_train_weight: float = 0.01
) -> Dataset:
    """Makes `(features, label)` a sequence for a language model: the image's bytes, then the label.

    That becomes both `image` and the targets, as int64. The only other feature, `mask`, is 1 on the
    label. On the bytes it is `predict_image_train_weight` in training, and 0 in evaluation.
    Training images are augmented as in `cifar10_augmentation_preprocess`.
    """
    tf = import_extra("tensorflow", "tfds")
    pixel_weight = predict_image_train_weight if training else 0

    def flatten(features: Features, label: Tensor) -> tuple[Features, Tensor]:
        pixels = _flat_ids(tf, features["image"])
        ids = tf.concat([pixels, _flat_ids(tf, label)], axis=0)
        mask = tf.concat([pixel_weight * tf.ones_like(pixels, tf.float32), [1]], axis=0)
        return {"image": ids, "mask": mask}, ids

    check_pairs(dataset, ["image"])
    return (_shifted_and_mirrored(dataset) if training else dataset).map(flatten)


@preprocessor
def downsampled_imagenet_flatten_bare_preprocess(dataset: Dataset, training: bool) -> Dataset:
    """Of a dict of features, keeps only the image, as int64 `[height * width * 3]`."""
    tf = import_extra("tensorflow", "tfds")
    check_features(dataset.element_spec, ["image"])
    return dataset.map(lambda features: {"image": _flat_ids(tf, features["image"])})


@preprocessor
def imagenet_preprocess(dataset: Dataset, training: bool, *, size: int = 224) -> Dataset:
    """In `(features, targets)`, turns an image of any size into float32 `[size, size, 3]`, 0 to 1.

    The image is scaled until its shorter side is `size * 256 / 224`. Evaluation takes the square
    at its centre. Training takes a random one, and mirrors it half of the time.
    """
    if size < 1:
        raise ValueError(f"size must be at least 1; got {size}.")
    tf = import_extra("tensorflow", "tfds")

    def scaled(image: Tensor) -> Tensor:
        sides = tf.cast(tf.shape(image)[:2], tf.float32)
        new_sides = tf.round(sides / tf.reduce_min(sides) * size * _IMAGENET_ZOOM)
        return tf.image.resize(image, tf.cast(new_sides, tf.int32), antialias=True) / 255

    def random_square(image: Tensor, seed: Tensor) -> Tensor:
        return tf.image.stateless_random_crop(image, [size, size, tf.shape(image)[2]], seed)

    images = _edit_images(dataset, scaled)
    if training:
        return _augmented(images, random_square)
    return _edit_images(images, lambda image: tf.image.resize_with_crop_or_pad(image, size, size))


def _flat_ids(tf: Any, values: Tensor) -> Tensor:
    return tf.cast(tf.reshape(values, [-1]), tf.int64)


def _edit_images(dataset: Dataset, edit: Callable[[Tensor], Tensor]) -> Dataset:
    def edited(features: Features, targets: Tensor) -> tuple[Features, Tensor]:
        return {**features, "image": edit(features["image"])}, targets

    check_pairs(dataset, ["image"])
    return dataset.map(edited)


def _shifted_and_mirrored(dataset: Dataset) -> Dataset:
    tf = import_extra("tensorflow", "tfds")

    def shifted(image: Tensor, seed: Tensor) -> Tensor:
        padded = tf.pad(image, [[_CIFAR_MARGIN] * 2, [_CIFAR_MARGIN] * 2, [0, 0]])
        return tf.image.stateless_random_crop(padded, tf.shape(image), seed)

    return _augmented(dataset, shifted)


def _augmented(dataset: Dataset, crop: Callable[[Tensor, Tensor], Tensor]) -> Dataset:
    """Replaces each image with `crop(image, seed)`, mirrored half of the time."""
    tf = import_extra("tensorflow", "tfds")

    def augment(example: tuple[Features, Tensor], seeds: Tensor) -> tuple[Features, Tensor]:
        features, targets = example
        window = crop(features["image"], seeds[:2])
        image = tf.image.stateless_random_flip_left_right(window, seeds[2:])
        return {**features, "image": image}, targets

    check_pairs(dataset, ["image"])
    numbers = tf.data.Dataset.random(random_seed(), rerandomize_each_iteration=True)
    return tf.data.Dataset.zip(dataset, numbers.batch(4, drop_remainder=True)).map(augment)
