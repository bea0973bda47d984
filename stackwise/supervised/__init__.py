"""Supervised training: the loop, its tasks, schedules and callbacks, and decoding."""

from stackwise.supervised import callbacks, decoding, history, lr_schedules, trainer_lib, training
from stackwise.supervised.callbacks import EarlyStopping
from stackwise.supervised.trainer_lib import train
from stackwise.supervised.training import EvalTask, Loop, TrainTask

__all__ = [
    "EarlyStopping",
    "EvalTask",
    "Loop",
    "TrainTask",
    "callbacks",
    "decoding",
    "history",
    "lr_schedules",
    "train",
    "trainer_lib",
    "training",
]
