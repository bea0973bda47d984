"""Optimizers, and the `Trainer` that takes a step with one."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.optimizers import adafactor, adam, base, momentum, rms_prop, sm3, trainer
from stackwise.optimizers.adafactor import Adafactor
from stackwise.optimizers.adam import Adam, AdamW
from stackwise.optimizers.base import SGD, Optimizer
from stackwise.optimizers.momentum import Momentum
from stackwise.optimizers.rms_prop import RMSProp
from stackwise.optimizers.sm3 import SM3
from stackwise.optimizers.trainer import Trainer

__all__ = [
    "SGD",
    "SM3",
    "Adafactor",
    "Adam",
    "AdamW",
    "Momentum",
    "Optimizer",
    "RMSProp",
    "Trainer",
    "adafactor",
    "adam",
    "base",
    "momentum",
    "rms_prop",
    "sm3",
    "trainer",
]

_serve_old_names(__name__)
