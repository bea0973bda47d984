"""Shows resident memory over 100,000 steps, with evaluations and checkpoints. Needs Linux."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np

from stackwise import data, optimizers
from stackwise import layers as tl
from stackwise.supervised import EvalTask, Loop, TrainTask
from stackwise.supervised.callbacks import TrainingStepCallback

N_STEPS, PERIOD = 100_000, 10_000


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


class NoteMemory(TrainingStepCallback):
    def __init__(self) -> None:
        super().__init__()
        self.megabytes: dict[int, float] = {}

    def on_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        if step % PERIOD == 0:
            self.megabytes[step] = resident_megabytes()


def main() -> None:
    x = np.random.default_rng(0).standard_normal((4096, 64), np.float32)
    examples = list(zip(x, x[:, :10].argmax(-1).astype(np.int32), strict=True))
    batches = data.Serial(data.FromSequence(examples), data.Shuffle(256), data.Batch(32))
    model = tl.Serial(tl.Dense(64), tl.Relu(), tl.Dropout(0.1), tl.Dense(10))
    task = TrainTask(
        batches(), tl.CategoryCrossEntropy(), optimizers.Adam(), n_steps_per_checkpoint=1000
    )
    notes, evaluation = NoteMemory(), EvalTask(batches(), [tl.CategoryAccuracy()])
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        loop = Loop(model, task, eval_tasks=evaluation, output_dir=folder, callbacks=[notes])
        loop.run(N_STEPS)
    print(f"On {loop.n_devices} device(s):")
    for step, megabytes in notes.megabytes.items():
        print(f"step {step:>7,}  {megabytes:6.1f} MB  {megabytes / notes.megabytes[PERIOD]:.3f}x")


if __name__ == "__main__":
    main()
