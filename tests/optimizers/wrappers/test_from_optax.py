import jax
import optax
import pytest
from helpers import assert_trees_close, leaves
from optimizers.wrappers.helpers import (
    history_under,
    regression_loop,
)

from stackwise import layers as tl
from stackwise.distributed import FullyShard


@pytest.mark.parametrize(
    "transformation",
    [
        optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(optax.linear_schedule(0.1, 0, 5))),
        optax.MultiSteps(optax.noisy_sgd(0.1, key=0), 2).gradient_transformation(),
    ],
    ids=["chain", "keys"],
)
def test_optax_resumes_and_is_sharded(transformation, devices, tmp_path):
    for _ in range(2):
        loop = regression_loop(
            transformation, output_dir=tmp_path, sharding=FullyShard(), **devices
        )
        loop.run(2)
    assert_trees_close(leaves(loop.model.weights), history_under(transformation, 4)[-1], atol=1e-5)
    matrices = [x for x in jax.tree.leaves(loop.tasks[0].optimizer.slots) if x.ndim == 2]
    assert {x.addressable_shards[0].data.size * loop.n_devices // x.size for x in matrices} == {1}


def test_optax_refuses_other_weights_until_that_is_undone():
    loop = regression_loop(optax.adam(0.1))
    loop.run(1)
    tl.freeze(loop.model, "0")
    for _ in range(2):
        with pytest.raises(ValueError, match="optax optimizer cannot follow"):
            loop.run(1)
    tl.unfreeze(loop.model)
    loop.run(2)
    assert_trees_close(leaves(loop.model.weights), history_under(optax.adam(0.1))[-1], atol=1e-5)
