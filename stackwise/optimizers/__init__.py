"""Optimizers, and the `Trainer` that takes a step with one."""

from stackwise.compat.hooks import serve_old_names as _serve_old_names
from stackwise.optimizers import adafactor, adam, base, momentum, rms_prop, sm3, trainer
from stackwise.optimizers.adafactor import Adafactor
from stackwise.optimizers.adam import Adam, AdamW
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import SGD, Optimizer, OptimizerTraits
from stackwise.optimizers.momentum import Momentum
from stackwise.optimizers.muon import Muon
from stackwise.optimizers.rms_prop import RMSProp
from stackwise.optimizers.sm3 import SM3
from stackwise.optimizers.trainer import StepResults, Trainer
from stackwise.optimizers.wrappers.accumulation import Accumulate
from stackwise.optimizers.wrappers.averaging import MovingAverage
from stackwise.optimizers.wrappers.from_optax import FromOptax
from stackwise.optimizers.wrappers.grafting import Graft
from stackwise.optimizers.wrappers.partition import Partition
from stackwise.optimizers.wrappers.pruning import Prune

__all__ = [
    "SGD",
    "SM3",
    "Accumulate",
    "Adafactor",
    "Adam",
    "AdamW",
    "FromOptax",
    "Graft",
    "Momentum",
    "MovingAverage",
    "Muon",
    "Optimizer",
    "OptimizerTraits",
    "Partition",
    "Prune",
    "RMSProp",
    "StepResults",
    "Trainer",
    "WeightArrays",
    "adafactor",
    "adam",
    "base",
    "momentum",
    "rms_prop",
    "sm3",
    "trainer",
]

_serve_old_names(__name__)
