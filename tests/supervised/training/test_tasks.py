import pytest
from helpers import BATCH, X, assert_trees_equal, evaluated_loop, saved_step, small_classifier

from stackwise import layers as tl
from stackwise import optimizers
from stackwise.supervised import Loop, TrainTask


def test_tasks_share_the_model_and_own_their_slots_and_loss_weights(tmp_path):
    def run(n_steps):
        heads = [tl.Serial(tl.Dense(2), tl.WeightedCategoryCrossEntropy()) for _ in range(2)]
        tasks = [TrainTask([BATCH], head, optimizers.AdamW()) for head in heads]
        loop = Loop(small_classifier(), tasks, output_dir=tmp_path, random_seed=0)
        loop.run(n_steps)
        return loop

    trained, resumed = run(5), run(0)
    assert [task.optimizer.slots[0][2] for task in resumed.tasks] == [3, 2]
    assert_trees_equal(*([task.loss_layer.weights for task in x.tasks] for x in (trained, resumed)))


def test_schedules_get_plain_steps_from_one():
    steps = []
    evaluated_loop(lr_schedule=lambda step: steps.append(step) or 0.1).run(3)
    assert [(type(step), step) for step in steps] == [(int, 1), (int, 2), (int, 3)]


def test_data_that_runs_out_is_explained_and_the_finished_steps_are_kept(tmp_path):
    loop = evaluated_loop(batches=iter([BATCH] * 3), output_dir=tmp_path)
    with pytest.raises(RuntimeError, match=r"Step 3 \(task 0.*ran out.*itertools.cycle"):
        loop.run(10)
    assert loop.step == saved_step(tmp_path) == 2


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ((lambda: [BATCH], tl.L2Loss(), optimizers.SGD()), "Call it"),
        ((BATCH, tl.L2Loss(), optimizers.SGD()), "is one batch"),
        (([BATCH], tl.L2Loss, optimizers.SGD()), "loss_layer must be an instance"),
        (([BATCH], tl.L2Loss(), "sgd"), "optimizer must be an instance"),
        (([BATCH], tl.L2Loss(), optimizers.SGD(), 0.1), r"constant\(0.1\)"),
    ],
)
def test_a_task_explains_arguments_of_the_wrong_kind(arguments, advice):
    with pytest.raises(TypeError, match=advice):
        TrainTask(*arguments)


def test_a_batch_without_loss_weights_is_explained():
    with pytest.raises(tl.LayerError, match="AddLossWeights") as caught:
        evaluated_loop(batches=[BATCH[:2]])
    assert caught.value.path == "WeightedCategoryCrossEntropy"


def test_targets_that_name_no_category_get_a_warning_unless_they_are_masked():
    targets = BATCH[1] + 1
    evaluated_loop(batches=[(X, targets, targets < 2)]).run(1)
    with pytest.warns(UserWarning, match="targets other than the model's categories, 0 to 1"):
        evaluated_loop(batches=[(X, targets, BATCH[2])]).run(1)
