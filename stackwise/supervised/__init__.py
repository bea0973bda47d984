"""Supervised training: the loop, its tasks, schedules and callbacks, and decoding."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.supervised import callbacks, decoding, history, lr_schedules, trainer_lib, training
from stackwise.supervised.callbacks import EarlyStopping
from stackwise.supervised.task_defaults import task_loss, task_metrics
from stackwise.supervised.trainer_lib import Trainer, train
from stackwise.supervised.training import EvalTask, Loop, TrainTask

__all__ = [
    "EarlyStopping",
    "EvalTask",
    "Loop",
    "TrainTask",
    "Trainer",
    "callbacks",
    "decoding",
    "history",
    "lr_schedules",
    "task_loss",
    "task_metrics",
    "train",
    "trainer_lib",
    "training",
]

_serve_old_names(__name__)
