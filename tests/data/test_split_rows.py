import numpy as np
import pytest
from data.helpers import all_eval_rows, take

from stackwise import data
from stackwise.data.streams.digests import digest


def rows(ids):
    return [([float(i)], i % 2) for i in ids]


def sides(examples, **options):
    """Returns the inputs that one pass trains on, and those that are held out."""
    inputs = data.array_inputs(examples, batch_size=1, **options)
    held_out = all_eval_rows(inputs)[0].ravel().tolist()
    batches = take(inputs.train_stream(1), len(examples) - len(held_out))
    return [x.item() for x, _, _ in batches], held_out


def test_a_row_keeps_its_side_when_rows_are_added_removed_sorted_or_relabelled():
    trained, held_out = map(set, sides(rows(range(1000))))
    assert sorted([*trained, *held_out]) == list(range(1000))
    assert abs(len(held_out) - 100) < 30  # Three standard deviations.
    ids = np.random.default_rng(0).permutation(1200)[:900].tolist()
    changed = [(x, 1 - y) for x, y in rows(ids + ids[:300])]
    new_trained, new_held_out = map(set, sides(changed))
    assert not new_trained & new_held_out
    assert new_held_out & set(range(1000)) == held_out & set(ids)


@pytest.mark.parametrize("share", [0.01, 0.1, 0.99])
@pytest.mark.parametrize("ids", [[0, 1], [2, 3, 4], [5, 6, 5], [0, 1] * 2])
def test_a_tiny_file_has_both_sides(ids, share):
    trained, held_out = sides(rows(ids), held_out=share)
    assert trained
    assert held_out
    assert sorted(trained + held_out) == sorted(ids)


def test_of_a_few_repeated_rows_each_is_trained_on():
    trained, held_out = sides(rows([0, 1, 2] * 100))
    assert set(trained) == {0, 1, 2}
    assert abs(len(held_out) - 30) < 16
    assert all(sides([([1.0], 0.5)] * 3, regression=True))


def test_one_row_cannot_be_split():
    with pytest.raises(ValueError, match=r"Cannot hold out 0\.1 of 1 example"):
        sides([([1.0], 0.5)], regression=True)


def test_a_key_keeps_groups_on_one_side():
    def held_out_users(n):
        examples = [(i % 200, i) for i in range(n)]
        trained, held_out = data.split(examples, 0.2, key=lambda example: example[0])
        assert not {user for user, _ in trained} & {user for user, _ in held_out}
        return {user for user, _ in held_out}

    assert held_out_users(400) == held_out_users(777)


def test_digests_depend_on_values_and_stay_as_runs_have_stored_them():
    alike = [np.float64([0.1, -0.0, 2]), np.float32([0.1, 0, 2]), np.array([0.1, 0, 2], ">f8")]
    assert len(set(map(digest, alike))) == 1
    different = [["a", "b"], ["ab"], ["b", "a"], "1", 1, 2**60, 2**60 + 1, np.ones(1), None]
    assert len(set(map(digest, different))) == len(different)
    assert sorted(sides(rows(range(50)))[1]) == [1, 10, 22, 34, 47, 48]
