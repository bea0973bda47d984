import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from stackwise import fastmath
from stackwise import layers as tl

IMAGES = np.random.default_rng(0).random((200, 5, 6, 2), np.float32)
N = 2000
IDS = np.arange(N, dtype=np.int32)
# Image `i` has `i` in its first channel, and `i**2` in its second, which shows what was blended.
NUMBERED = np.broadcast_to(np.stack([IDS, IDS**2.0], -1)[:, None, None], (N, 8, 12, 2))


def applied(layer, inputs):
    return jax.tree.map(np.asarray, layer(inputs, rng=fastmath.random.get_prng(0)))


def count_each(images, candidates):
    """Asserts that every image is one of its candidates, and counts how often each is chosen."""
    matches = np.array([(images == x).all(axis=(1, 2, 3)) for x in candidates])
    assert_array_equal(matches.sum(axis=0), 1)
    return matches.sum(axis=1)


@pytest.mark.usefixtures("on_numpy")
class TestRandomLayers:
    @pytest.mark.parametrize("vertical", [False, True])
    def test_flip_mirrors_half_of_the_images(self, vertical):
        mirrored = IMAGES[:, ::-1] if vertical else IMAGES[:, :, ::-1]
        counts = count_each(applied(tl.RandomFlip(vertical=vertical), IMAGES), [IMAGES, mirrored])
        assert stats.chisquare(counts).pvalue > 0.01

    def test_crop_takes_every_window_equally_often(self):
        padded = np.zeros((200, 7, 8, 2), np.float32)
        padded[:, 1:-1, 1:-1] = IMAGES
        windows = [padded[:, y : y + 5, x : x + 6] for y in range(3) for x in range(3)]
        assert stats.chisquare(count_each(applied(tl.RandomCrop(1), IMAGES), windows)).pvalue > 0.01

    def test_mixup_blends_by_a_beta_share_and_labels_follow_it(self):
        images, targets, weights = applied(tl.MixUp(2.0), (NUMBERED, IDS, IDS + 0.5))
        assert_array_equal(weights, targets + 0.5)
        # For a partner `p` and its share `s`, these are `s * (p - i)` and `s * (p**2 - i**2)`.
        first, second = (images - NUMBERED)[:, 0, 0].T
        ids, targets, first, second = (x[abs(first) > 5] for x in (IDS, targets, first, second))
        partners = np.round(second / first - ids)
        shares = first / (partners - ids)
        assert len(set(partners)) == len(partners) > 0.9 * N
        assert stats.kstest(shares, stats.beta(2, 2).cdf).pvalue > 0.01
        assert_follow_the_shares(targets, ids, partners, shares)

    def test_cutmix_pastes_a_box_and_labels_follow_its_area(self):
        images, targets = applied(tl.CutMix(n_in=2), (NUMBERED, IDS))
        images = images[..., 0]
        pasted = images != IDS[:, None, None]
        assert_array_equal(pasted, pasted.any(1, keepdims=True) & pasted.any(2, keepdims=True))
        partners = np.where(pasted, images, -1).max(axis=(1, 2))
        assert_array_equal(images, np.where(pasted, partners[:, None, None], IDS[:, None, None]))
        shares = pasted.mean(axis=(1, 2))
        # A side `r` keeps `r - r**2 / 4` on average, and `r**2` is uniform.
        assert shares.mean() == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.015)
        assert_follow_the_shares(targets, IDS, partners, shares)


def assert_follow_the_shares(targets, own, partners, shares):
    assert ((targets == own) | (targets == partners)).all()
    for part in (shares < 0.3, shares >= 0.3):
        assert np.mean(targets[part] != own[part]) == pytest.approx(shares[part].mean(), abs=0.04)


def test_every_backend_gives_the_same(backend):
    batch = IMAGES[:8], IDS[:8], np.ones(8, np.float32)
    layer = tl.Serial(tl.RandomFlip(), tl.RandomCrop(2), tl.MixUp(), tl.CutMix(), tl.Resize((3, 9)))
    found = fastmath.jit(lambda x, key: layer(x, rng=key))(batch, fastmath.random.get_prng(0))
    with fastmath.use_backend("numpy"):
        expected = applied(layer, batch)
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, atol=1e-6)


def test_evaluation_changes_nothing():
    batch = IMAGES, IDS[:200], np.ones(200)
    layer = tl.Serial(tl.RandomFlip(), tl.RandomCrop(), tl.MixUp(), tl.CutMix()).with_mode("eval")
    for found, given in zip(layer(batch), batch, strict=True):
        assert_array_equal(found, given)


@pytest.mark.parametrize("size", [(2, 4), (11, 3), (5, 6)])
def test_resize_matches_jax(size, on_numpy):
    expected = jax.image.resize(IMAGES[:2], (2, *size, 2), "bilinear")
    assert_allclose(tl.Resize(size)(IMAGES[:2]), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tl.RandomCrop(-1), "padding must be"),
        (lambda: tl.Resize((3, 3, 3)), r"must be \(height, width\)"),
        (lambda: tl.MixUp(0), "alpha must be"),
        (lambda: tl.RandomFlip()(IMAGES[..., 0]), "add its axis"),
        (lambda: tl.CutMix()((IMAGES, IDS[:200], 1.0)), "for each of 200 images"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, tl.LayerError), match=message):
        mistake()
