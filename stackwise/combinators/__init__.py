"""Combinators: layers that compose other layers, and move data on the stack."""

from stackwise.base.stack import inputs_from_stack, outputs_onto_stack
from stackwise.combinators.conditional import Cond, SkippingSerial
from stackwise.combinators.merging import Add, Concatenate, Gate, Multiply, Split, SubtractTop
from stackwise.combinators.parallel import Bidirectional, Branch, Parallel, Residual
from stackwise.combinators.routing import (
    Drop,
    Dup,
    FlattenList,
    Select,
    SerialWithSideOutputs,
    Swap,
)
from stackwise.combinators.scanning import Chunk, Scan
from stackwise.combinators.serial import Serial
from stackwise.combinators.wrappers import BatchLeadingAxes, Cache, Remat

__all__ = [
    "Add",
    "BatchLeadingAxes",
    "Bidirectional",
    "Branch",
    "Cache",
    "Chunk",
    "Concatenate",
    "Cond",
    "Drop",
    "Dup",
    "FlattenList",
    "Gate",
    "Multiply",
    "Parallel",
    "Remat",
    "Residual",
    "Scan",
    "Select",
    "Serial",
    "SerialWithSideOutputs",
    "SkippingSerial",
    "Split",
    "SubtractTop",
    "Swap",
    "inputs_from_stack",
    "outputs_onto_stack",
]
