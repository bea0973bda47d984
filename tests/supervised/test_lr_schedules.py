import optax
import pytest
from numpy.testing import assert_allclose

from stackwise.supervised import lr_schedules as lr


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        (
            lr.warmup_cosine(10, 0.5, 50, final_value=0.1),
            optax.warmup_cosine_decay_schedule(0.0, 0.5, 10, 50, 0.1),
        ),
        (
            lr.warmup_hold_decay(10, 0.5, 50, n_decay_steps=15, final_value=0.1),
            optax.join_schedules(
                [optax.linear_schedule(0.0, 0.5, 10), optax.linear_schedule(0.5, 0.1, 15)], [35]
            ),
        ),
        (lr.warmup_hold_decay(0, 0.5, 50, n_decay_steps=50), optax.linear_schedule(0.5, 0.0, 50)),
        (lr.warmup_cosine(0, 0.5, 50), optax.cosine_decay_schedule(0.5, 50)),
        (
            lr.piecewise_constant([10, 20], [1.0, 0.5, 0.05]),
            optax.piecewise_constant_schedule(1.0, {10: 0.5, 20: 0.1}),
        ),
    ],
)
def test_schedules_match_optax(schedule, reference):
    steps = range(60)
    assert_allclose([schedule(s) for s in steps], [reference(s) for s in steps], atol=1e-6)


def test_multifactor_without_a_warmup():
    assert lr.multifactor(warmup_steps=0)(4) == 0.05
    assert lr.multifactor("rsqrt_normalized_decay", warmup_steps=0)(4) == 0.5


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: lr.multifactor("constant * linear_warmp"), "Did you mean 'linear_warmup'"),
        (lambda: lr.multifactor(""), "Join any of these"),
        (lambda: lr.multifactor("cosine_decay", steps_per_cycle=0), "steps_per_cycle"),
        (lambda: lr.warmup(-1, 0.1), "n_warmup_steps"),
        (lambda: lr.warmup_cosine(10, 0.1, 10), "total_steps"),
        (lambda: lr.warmup_hold_decay(10, 0.1, 20, n_decay_steps=11), "total_steps"),
        (lambda: lr.piecewise_constant([5], [0.1]), "one more"),
        (lambda: lr.piecewise_constant([5, 5], [3, 2, 1]), "must increase"),
    ],
)
def test_mistakes_are_refused_when_the_schedule_is_made(make, reason):
    with pytest.raises(ValueError, match=reason):
        make()
