"""A table of a model's layers, with the shapes that they leave on the stack."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.base.binding import read
from stackwise.base.initialising import initialise, initialising
from stackwise.base.paths import label, walk
from stackwise.base.running import watching
from stackwise.base.stack import as_items, inputs_from_stack
from stackwise.base.variables import Variable
from stackwise.fastmath.collectives import shapes_on_a_device
from stackwise.fastmath.types import Tree
from stackwise.inspection import kinds
from stackwise.rewriting.repeats import runs_of


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table to print, and the numbers of all the weights and of those that are not frozen."""

    table: str
    n_weights: int
    n_trainable: int

    def __repr__(self) -> str:
        frozen = f", of which {self.n_trainable:,} are trained" * (
            self.n_trainable < self.n_weights
        )
        return f"{self.table}\n\n{self.n_weights:,} weights{frozen}."


def summary(model: tl.Layer, input_signature: shapes.Signature = None) -> Summary:
    """Implements `Layer.summary`."""
    signature = model.init_signature if input_signature is None else input_signature
    if signature is None:
        raise ValueError("The summary needs the inputs' shapes: `model.summary(signature)`.")
    signature = inputs_from_stack(shapes.signature(signature), model.n_in)
    trace = _Trace(model, signature)
    entries = (
        trace.inside(trace.root, ()) if kinds.is_serial(model) else [trace.entry(trace.root, ())]
    )
    rows = [
        ("Path", "Layer", "Stack after it", "Weights"),
        ("", "(inputs)", _described(as_items(signature)), ""),
        *_rows(entries, ""),
    ]
    a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [f"{w:<{a}}  {x:<{b}}  {y:<{c}}  {z:>{d}}".rstrip() for w, x, y, z in rows]
    lines.insert(1, "-" * len(lines[0]))
    n_trainable = sum(n for slot, n in trace.sizes.items() if not slot.is_frozen)
    return Summary("\n".join(lines), sum(trace.sizes.values()), n_trainable)


@dataclasses.dataclass
class _Call:
    layer: tl.Layer
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    calls: list["_Call"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Entry:
    """A row and those below it. Entries of equal blocks are equal."""

    path: str = dataclasses.field(compare=False)
    title: str
    stack: str
    n_weights: int
    note: str
    entries: tuple["_Entry", ...]


class _Trace:
    """Follows the calls of one forward pass, on shapes alone."""

    def __init__(self, model: tl.Layer, signature: shapes.Signature) -> None:
        places = list(walk(model))
        self._paths = {p.layer.own_weights: ".".join(map(str, p.indices)) for p in places}
        self._shown: set[Variable] = set()
        self.sizes: dict[Variable, int] = {}

        def forward(inputs: Tree) -> None:
            self._open = [_Call(model, ())]
            with initialising(model, keep_weights=True, store=False) as binding:
                initialise(model, signature, binding)
                for slot in self._paths:
                    self.sizes[slot] = sum(
                        math.prod(np.shape(w)) for w in fastmath.tree_leaves(read(slot))
                    )
                with watching(self._watch):
                    model.pure_fn(inputs, model.weights, model.state, np.zeros(2, np.uint32))

        shapes_on_a_device(forward, signature)
        self.root = self._open[0].calls[0]

    def _watch(self, layer: tl.Layer, inputs: Tree) -> tuple[Tree, Callable[[Tree], None]]:
        call = _Call(layer, tuple(map(shapes.describe, as_items(inputs))))
        self._open[-1].calls.append(call)
        self._open.append(call)

        def note_outputs(outputs: Tree) -> None:
            call.outputs = tuple(map(shapes.describe, as_items(outputs)))
            self._open.pop()

        return inputs, note_outputs

    def entry(self, call: _Call, below: tuple[str, ...]) -> _Entry:
        """Returns the row of a call, below whose inputs the stack has more items."""
        layer = call.layer
        slots = {p.layer.own_weights for p in walk(layer)} & {x for x, n in self.sizes.items() if n}
        new = slots - self._shown
        entries = tuple(self.inside(call, below))
        self._shown |= slots
        is_frozen = slots and all(slot.is_frozen for slot in slots)
        note = "shared" if slots and not new else "frozen" if is_frozen else ""
        path, stack = self._paths.get(layer.own_weights, ""), " ".join(call.outputs + below)
        title = layer.name if layer.traits.is_transparent else label(layer)
        return _Entry(path, title, stack, sum(self.sizes[slot] for slot in new), note, entries)

    def inside(self, call: _Call, below: tuple[str, ...]) -> list[_Entry]:
        """Returns the rows of the calls that one call makes."""
        while [inner.layer for inner in call.calls] == [call.layer]:  # A custom gradient's.
            call = call.calls[0]
        layer = call.layer
        if kinds.is_residual(layer):
            shortcut, main = call.calls[0].calls[1].calls
            if kinds.is_invisible(shortcut.layer):
                return self._spliced(main, below)
            return self.inside(call.calls[0], below)
        if kinds.is_branch(layer):
            return self.inside(call.calls[1], below)
        if layer._sublayers_to_print == []:
            return []
        if kinds.is_serial(layer):
            entries, stack = [], call.inputs
            for inner in call.calls:
                entries += self._spliced(inner, stack[len(inner.inputs) :] + below)
                stack = inner.outputs + stack[len(inner.inputs) :]
            return entries
        once_each = {id(inner.layer): inner for inner in call.calls}.values()
        return [self._as_one(x) for x in (call.calls if type(layer) is tl.Parallel else once_each)]

    def _spliced(self, call: _Call, below: tuple[str, ...]) -> list[_Entry]:
        if kinds.is_invisible(call.layer):
            return []
        return (
            self.inside(call, below)
            if kinds.is_anonymous(call.layer)
            else [self.entry(call, below)]
        )

    def _as_one(self, call: _Call) -> _Entry:
        entry = self.entry(call, ())
        if not kinds.is_anonymous(call.layer) or len(entry.entries) > 1:
            return entry
        return (
            entry.entries[0] if entry.entries else dataclasses.replace(entry, title="(unchanged)")
        )


def _described(items: Sequence[shapes.Signature]) -> str:
    return " ".join(map(shapes.describe, items))


def _rows(entries: Sequence[_Entry], indent: str) -> Iterator[tuple[str, str, str, str]]:
    keys: Sequence[Hashable] = entries
    for start, size, n in runs_of(keys):
        block = entries[start : start + size]
        if n > 1:
            n_weights = n * sum(entry.n_weights for entry in block)
            paths = f"{block[0].path}-{entries[start + size * n - 1].path.rpartition('.')[2]}"
            is_a_range = (
                entries[start + size * n - 1].path.rpartition(".")[0]
                == block[0].path.rpartition(".")[0]
            )
            yield (
                paths if is_a_range else "",
                f"{indent}{n} times:",
                "",
                f"{n_weights:,}" * bool(n_weights),
            )
        inner = indent + "| " * (n > 1)
        for entry in block:
            title = f"{entry.title} ({entry.note})" if entry.note else entry.title
            yield (
                entry.path,
                inner + title,
                entry.stack,
                f"{entry.n_weights:,}" * bool(entry.n_weights),
            )
            yield from _rows(entry.entries, inner + "  ")
