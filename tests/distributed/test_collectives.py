import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stackwise import distributed, fastmath

pytestmark = pytest.mark.usefixtures("all_devices")

X = np.random.default_rng(0).standard_normal((4, 4, 2), np.float32)
GROUPS = [[0, 3], [2, 1]]


def with_pmap(f):
    return fastmath.pmap(f, "batch")(distributed.shard_batch(X.reshape(16, 2)))


def with_shard_map(f):
    rows = jax.P("batch")
    options = {"mesh": distributed.make_mesh(), "in_specs": rows, "out_specs": rows}
    return jax.jit(jax.shard_map(lambda x: f(x[0])[None], **options, check_vma=False))(X)


# Each reference gets the group's arrays, stacked, and the device's place in the group.
@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("psum", {}, lambda xs, i: xs.sum(0)),
        ("pmean", {}, lambda xs, i: xs.mean(0)),
        ("pmax", {}, lambda xs, i: xs.max(0)),
        ("all_gather", {}, lambda xs, i: xs),
        ("all_gather", {"axis": 1, "tiled": True}, lambda xs, i: np.hstack(xs)),
        (
            "all_to_all",
            {"split_axis": 0, "concat_axis": 1, "tiled": True},
            lambda xs, i: np.hstack([np.split(x, len(xs))[i] for x in xs]),
        ),
        ("pswapaxes", {"axis": 0}, lambda xs, i: xs[:, i]),
        ("axis_index", None, lambda xs, i: i),
    ],
)
@pytest.mark.parametrize("groups", [None, GROUPS])
@pytest.mark.parametrize("mapped", [with_pmap, with_shard_map])
def test_collectives(name, options, reference, groups, mapped):
    def f(x):
        if options is None:
            return fastmath.axis_index("batch", axis_index_groups=groups)
        x = x[:2] if name == "pswapaxes" and groups else x
        return getattr(fastmath, name)(x, "batch", axis_index_groups=groups, **options)

    results = np.asarray(mapped(f))
    for group in groups or [[0, 1, 2, 3]]:
        for i, device in enumerate(group):
            assert_allclose(results[device], reference(X[group], i), rtol=1e-6)


def test_counts():
    assert (fastmath.global_device_count(), fastmath.local_device_count()) == (4, 4)
    assert (fastmath.process_count(), fastmath.process_index()) == (1, 0)


def test_replicate_puts_a_copy_on_each_device_and_unreplicate_undoes_it():
    tree = {"encoder": [X[0], None], "step": 3}
    copies = distributed.replicate(tree)
    shards = copies["encoder"][0].addressable_shards
    assert [(s.device.id, s.data.shape) for s in shards] == [(i, (1, 4, 2)) for i in range(4)]
    assert_array_equal(copies["step"], [3, 3, 3, 3])
    back = distributed.unreplicate(copies)
    assert_array_equal(back["encoder"][0], X[0])
    assert (back["encoder"][1], back["step"], len(back["step"].devices())) == (None, 3, 1)


@pytest.mark.parametrize("select", ["encoder/*", lambda path: path == "encoder/0"])
def test_a_path_selects_the_leaves_to_replicate(select):
    copies = distributed.replicate({"encoder": [X[0]], "table": X}, 2, select=select)
    assert (copies["encoder"][0].shape, copies["table"] is X) == ((2, 4, 2), True)
    assert_array_equal(distributed.unreplicate(copies, select=select)["encoder"][0], X[0])


def test_keys_differ_between_devices():
    keys = distributed.per_device_keys(fastmath.random.get_prng(0))
    assert_array_equal(keys, [jax.random.fold_in(jax.random.PRNGKey(0), i) for i in range(4)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: distributed.shard_batch(np.ones(6)), r"\[6\] among 4 devices"),
        (lambda: distributed.replicate(X, 5), "between 1 and 4; got 5"),
        (lambda: distributed.replicate({"a": X}, select="b"), "picks no leaf.*'a'"),
        (lambda: distributed.unreplicate(np.float32(1)), "no axis of devices"),
        (lambda: distributed.make_mesh(model=3), "does not fit the 4 device"),
        (lambda: distributed.make_mesh(batch=-1, model=-1), "or one -1"),
        (lambda: distributed.initialize("127.0.0.1:1"), "the process id, all"),
        (lambda: distributed.initialize("127.0.0.1", 2, 0), "HOST:PORT"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
