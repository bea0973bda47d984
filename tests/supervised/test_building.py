import functools

import gin
import pytest

from stackwise import config
from stackwise.supervised import building, from_gin, lr_schedules


@gin.configurable
def falling(t):
    return 1 / t


@gin.configurable
def make_falling(peak):
    return lambda step: peak / step


@pytest.mark.parametrize(
    "given",
    [
        lambda step: 1 / step,
        lambda i: 1 / i,
        lambda step=1: 1 / step,
        functools.partial(lambda a, b: a / b, 1),
        falling,
        lambda: lambda step: 1 / step,
        lambda peak=1: lambda step: peak / step,
    ],
)
def test_a_schedule_is_told_from_its_maker_whatever_its_parameter_is_called(given):
    assert building.build_schedule(given)(4) == 0.25


def test_a_maker_gets_its_one_argument_from_gin_in_any_scope():
    config.load_config(
        bindings=["train.lr_schedule_fn = @a/make_falling", "a/make_falling.peak = 2"]
    )
    assert building.build_schedule(from_gin.configured("lr_schedule_fn"))(4) == 0.5


def test_a_stock_maker_without_its_binding_says_so():
    with pytest.raises(TypeError, match=r"No values supplied by Gin or caller.*value"):
        building.build_schedule(lr_schedules.constant)
