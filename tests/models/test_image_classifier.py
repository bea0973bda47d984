import numpy as np
import pytest

from stackwise import layers as tl
from stackwise import models, optimizers, shapes
from stackwise.supervised import Loop, TrainTask


@pytest.mark.parametrize("shape", [(1, 1, 1), (37, 64, 3)])
def test_any_size_will_do(shape):
    features = models.ImageFeatures(flip=True)
    assert features.output_signature(shapes.ShapeDtype((2, *shape))).shape == (2, 128)


def test_it_learns_the_direction_of_stripes():
    rng = np.random.default_rng(0)
    labels, stripes = np.arange(64) % 2, rng.random((64, 8, 1, 1), np.float32).repeat(8, 2)
    images = np.where(labels[:, None, None, None], stripes, stripes.swapaxes(1, 2))
    model = models.ImageClassifier(
        2, features=lambda mode: models.ImageFeatures(stages=[[8], [8]], mode=mode)
    )
    task = TrainTask([(images[:48], labels[:48])], tl.CategoryCrossEntropy(), optimizers.Adam(0.02))
    loop = Loop(model, task, random_seed=0)
    loop.run(60)
    assert (np.argmax(tl.Accelerate(loop.eval_model)(images[48:]), -1) == labels[48:]).all()


def test_stages_must_be_lists():
    with pytest.raises(ValueError, match="lists of widths"):
        models.ImageFeatures(stages=[32, 64])
