import numpy as np
import pytest

from stackwise import data


def digits(mask):
    return "".join(str(int(x)) for x in mask)


@pytest.mark.parametrize(
    ("arguments", "mask"),
    [  # Recorded from Trax, after `np.random.seed(0)`.
        ((30, 0.3, 2.0), "011000001000000000111000000111"),
        ((30, 0.3, 2.0, 1, 2), "000011000001000001100000001111"),
        ((30, 0.3, 2.0, 1, 3), "001101000000000000001100001111"),
        ((10, 0.0), "0000000001"),
        ((2,), "01"),
        ((1,), "0"),
    ],
)
def test_masks_are_those_of_trax(arguments, mask):
    assert digits(data.random_spans_noise_mask(*arguments)) == mask


def test_dense_noise_gets_as_many_spans_as_can_be_separated():
    assert digits(data.random_spans_noise_mask(10, 1.0)) == "0111111111"
    assert sorted(digits(data.random_spans_noise_mask(10, 0.8, 1.0))) == sorted("00" + "1" * 8)


def test_seeds_leave_the_global_generator_alone():
    next(data.generate_random_noise_mask(seed1=1, seed2=2)([np.arange(50)]))
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_mlm_pairs_hold_every_id_once():
    pairs = list(data.MLM(1000, 100, 0.3, 2.0)([np.arange(250)]))
    assert [np.sum(targets < 250) for _, targets in pairs] == [30, 30, 15]
    ids = np.concatenate([array for pair in pairs for array in pair])
    assert sorted(ids[ids < 250]) == list(range(250))
    assert [i for i in pairs[0][0] if i >= 250] == list(range(999, 984, -1))
