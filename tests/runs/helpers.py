"""A training run in a process of its own, which a test can stop or kill."""

import subprocess
import sys
import textwrap

SCRIPT = """
    import sys
    import numpy as np
    import stackwise
    from stackwise import data, optimizers, layers as tl
    from stackwise.supervised import EvalTask, Loop, TrainTask

    stackwise.cache_compilations()
    np.random.seed(0)
    ids = [np.random.randint(1, 9, 2 + i % 7) for i in range(50)]
    batches = data.Serial(
        data.FromSequence([(x, x) for x in ids]),
        data.Shuffle(10),
        data.BucketByLength([4, 8], [4, 2], strict_pad_on_len=True),
        data.AddLossWeights(0),
    )
    model = tl.Serial(tl.Embedding(9, 64), tl.BatchNorm((0, 1)), tl.Dropout(0.3), tl.Dense(9))
    task = TrainTask(batches(), tl.WeightedCategoryCrossEntropy(), optimizers.Adam(0.001))
    loop = Loop(
        model,
        task,
        eval_tasks=EvalTask(batches(), []),
        output_dir=sys.argv[1],
        eval_at=lambda step: step % 2 == 0,
        checkpoint_at=lambda step: step % 3 == 0,
        random_seed=0,
    )
    loop.run(int(sys.argv[2]) - loop.step)
"""


def start(folder, n_steps):
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT), folder, str(n_steps)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for_step(process, step):
    assert any(line.startswith("step") and int(line.split()[1]) >= step for line in process.stdout)
