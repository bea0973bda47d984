"""A table of a model's layers, with the shapes that they leave on the stack."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.base.binding import read
from stackwise.base.initialising import initialise, initialising
from stackwise.base.paths import label, walk
from stackwise.base.running import watching
from stackwise.base.stack import as_items, inputs_from_stack
from stackwise.base.variables import Variable, arrays_in
from stackwise.fastmath.collectives import shapes_on_a_device
from stackwise.fastmath.types import Tree
from stackwise.inspection import kinds
from stackwise.rewriting.repeats import runs_of

_Row: TypeAlias = tuple[str, str, str, str]  # The path, the layer, the stack and the weights.


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table to print, with the number of all weights and the number that are not frozen."""

    table: str
    n_weights: int
    n_trainable: int

    def __repr__(self) -> str:
        total = f"{self.n_weights:,} weights"
        if self.n_trainable < self.n_weights:
            total += f", of which {self.n_trainable:,} are trained"
        return f"{self.table}\n\n{total}."


def summary(model: tl.Layer, input_signature: shapes.Signature = None) -> Summary:
    """Implements `Layer.summary`."""
    signature = model.init_signature if input_signature is None else input_signature
    if signature is None:
        raise ValueError("The summary needs the inputs' shapes: `model.summary(signature)`.")
    signature = inputs_from_stack(shapes.signature(signature), model.n_in)
    trace = _Trace(model, signature)
    if kinds.is_serial(model):
        entries = trace.inner_entries(trace.root, below=())
    else:
        entries = [trace.entry(trace.root, below=())]
    rows = [
        ("Path", "Layer", "Stack after it", "Weights"),
        ("", "(inputs)", _described(as_items(signature)), ""),
        *_rows(entries, indent=""),
    ]
    return Summary(_table(rows), sum(trace.sizes.values()), trace.n_trainable)


@dataclasses.dataclass
class _Call:
    """One call of a layer: the shapes of its inputs and outputs, and the calls that it made."""

    layer: tl.Layer
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    calls: list["_Call"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Entry:
    """A layer's row, with the entries of its sublayers. Entries of equal blocks are equal."""

    path: str = dataclasses.field(compare=False)
    title: str
    stack: str
    n_weights: int
    note: str
    entries: tuple["_Entry", ...]


class _Trace:
    """Records the calls of one forward pass, on shapes alone, and turns them into entries.

    In the methods, `below` describes the stack items that lie below a call's inputs.

    Attributes:
        root: The call of the whole model.
        sizes: The number of weights in each layer's own variable.
        n_trainable: The number of weights that are not frozen.
    """

    def __init__(self, model: tl.Layer, signature: shapes.Signature) -> None:
        places = list(walk(model))
        self._paths = {p.layer.own_weights: ".".join(map(str, p.indices)) for p in places}
        self._counted: set[Variable] = set()  # A shared layer's weights count in its first row.
        self.sizes: dict[Variable, int] = {}
        self._quantized: set[Variable] = set()
        self.n_trainable = 0

        def forward(inputs: Tree) -> None:
            self._running = [_Call(model, ())]
            with initialising(model, keep_weights=True, store=False, only_shapes=True) as binding:
                initialise(model, signature, binding)
                for variable in self._paths:
                    weights = fastmath.tree_leaves(read(variable))
                    self.sizes[variable] = sum(math.prod(np.shape(w)) for w in weights)
                    for position, w in arrays_in(read(variable)).items():
                        if not variable.is_frozen_at(position):
                            self.n_trainable += math.prod(np.shape(w))
                    if any(shapes.signature(w).dtype == np.int8 for w in weights):
                        self._quantized.add(variable)
                with watching(self._watch):
                    model.pure_fn(inputs, model.weights, model.state, np.zeros(2, np.uint32))

        shapes_on_a_device(forward, signature)
        self.root = self._running[0].calls[0]

    def _watch(self, layer: tl.Layer, inputs: Tree) -> tuple[Tree, Callable[[Tree], None]]:
        call = _Call(layer, tuple(map(shapes.describe, as_items(inputs))))
        self._running[-1].calls.append(call)
        self._running.append(call)

        def note_outputs(outputs: Tree) -> None:
            call.outputs = tuple(map(shapes.describe, as_items(outputs)))
            self._running.pop()

        return inputs, note_outputs

    def entry(self, call: _Call, below: tuple[str, ...]) -> _Entry:
        """Returns the entry of a call."""
        layer = call.layer
        variables = {
            p.layer.own_weights for p in walk(layer) if self.sizes.get(p.layer.own_weights)
        }
        uncounted = variables - self._counted
        entries = tuple(self.inner_entries(call, below))
        self._counted |= variables
        note = ""
        if variables and not uncounted:
            note = "shared"
        elif variables and all(variable.is_frozen for variable in variables):
            note = "int8, frozen" if layer.own_weights in self._quantized else "frozen"
        return _Entry(
            path=self._paths.get(layer.own_weights, ""),
            title=layer.name if layer.traits.is_transparent else label(layer),
            stack=" ".join(call.outputs + below),
            n_weights=sum(self.sizes[variable] for variable in uncounted),
            note=note,
            entries=entries,
        )

    def inner_entries(self, call: _Call, below: tuple[str, ...]) -> list[_Entry]:
        """Returns the entries of the calls that one call makes."""
        # A layer with a custom gradient appears to call itself.
        while [inner.layer for inner in call.calls] == [call.layer]:
            call = call.calls[0]
        layer = call.layer
        if kinds.is_residual(layer):
            branch = call.calls[0]
            parallel = branch.calls[1]
            shortcut, main = parallel.calls
            if kinds.is_invisible(shortcut.layer):
                return self._visible_entries(main, below)
            return self.inner_entries(branch, below)
        if kinds.is_branch(layer):
            parallel = call.calls[1]
            return self.inner_entries(parallel, below)
        if layer._sublayers_to_print == []:
            return []
        if kinds.is_serial(layer):
            entries, stack = [], call.inputs
            for inner in call.calls:
                untouched = stack[len(inner.inputs) :]
                entries += self._visible_entries(inner, untouched + below)
                stack = inner.outputs + untouched
            return entries
        if type(layer) is tl.Parallel:
            return [self._single_entry(inner) for inner in call.calls]
        last_calls = {id(inner.layer): inner for inner in call.calls}
        return [self._single_entry(inner) for inner in last_calls.values()]

    def _visible_entries(self, call: _Call, below: tuple[str, ...]) -> list[_Entry]:
        """Returns the call's entry: none if it is invisible, and the inner ones if unnamed."""
        if kinds.is_invisible(call.layer):
            return []
        if kinds.is_anonymous(call.layer):
            return self.inner_entries(call, below)
        return [self.entry(call, below)]

    def _single_entry(self, call: _Call) -> _Entry:
        """Returns exactly one entry for a call, as each branch of a `Parallel` needs."""
        entry = self.entry(call, below=())
        if not kinds.is_anonymous(call.layer) or len(entry.entries) > 1:
            return entry
        if entry.entries:
            return entry.entries[0]
        return dataclasses.replace(entry, title="(unchanged)")


def _described(items: Sequence[shapes.Signature]) -> str:
    return " ".join(map(shapes.describe, items))


def _rows(entries: Sequence[_Entry], indent: str) -> Iterator[_Row]:
    """Yields the rows of the entries. A run of equal blocks gets a heading, and is shown once."""
    for start, size, n_blocks in runs_of(entries):
        block, block_indent = entries[start : start + size], indent
        if n_blocks > 1:
            paths = _path_range(block[0].path, entries[start + size * n_blocks - 1].path)
            n_weights = n_blocks * sum(entry.n_weights for entry in block)
            yield paths, f"{indent}{n_blocks} times:", "", _count_or_blank(n_weights)
            block_indent += "| "
        for entry in block:
            title = f"{entry.title} ({entry.note})" if entry.note else entry.title
            yield entry.path, block_indent + title, entry.stack, _count_or_blank(entry.n_weights)
            yield from _rows(entry.entries, block_indent + "  ")


def _path_range(first: str, last: str) -> str:
    """Returns '2.0-5' for the paths '2.0' and '2.5', and '' for paths with different parents."""
    parent, _, last_index = last.rpartition(".")
    return f"{first}-{last_index}" if first.rpartition(".")[0] == parent else ""


def _count_or_blank(n: int) -> str:
    return f"{n:,}" if n else ""


def _table(rows: Sequence[_Row]) -> str:
    """Aligns the columns, the last one to the right, and underlines the first row."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *texts, n_weights in rows:
        cells = [text.ljust(width) for text, width in zip(texts, widths[:-1], strict=True)]
        lines.append("  ".join([*cells, n_weights.rjust(widths[-1])]).rstrip())
    lines.insert(1, "-" * len(lines[0]))
    return "\n".join(lines)
