"""A table of a model's layers, with the shapes that they leave on the stack."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from stackwise import fastmath, shapes
from stackwise import layers as tl
from stackwise.base.paths import label, walk
from stackwise.base.variables import Variable, arrays_in
from stackwise.inert_text import printable
from stackwise.inspection import kinds
from stackwise.inspection.tracing import Call, Trace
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
    trace = Trace(model, signature)
    lister = _Lister(trace)
    if kinds.is_serial(model):
        entries = lister.inner_entries(trace.root, below=())
    else:
        entries = [lister.entry(trace.root, below=())]
    table = _table([
        ("Path", "Layer", "Stack after it", "Weights"),
        ("", "(inputs)", " ".join(trace.root.inputs), ""),
        *_rows(entries, indent=""),
    ])  # fmt: skip
    if trace.error:
        print(printable(table), end="\n\n", flush=True)
        raise trace.error
    return Summary(table, sum(lister.sizes.values()), _n_trainable(trace))


def _n_trainable(trace: Trace) -> int:
    return sum(
        _size(array)
        for variable, weights in trace.weights.items()
        for position, array in arrays_in(weights).items()
        if not variable.is_frozen_at(position)
    )


def _size(weights: shapes.Signature) -> int:
    return sum(math.prod(w.shape) for w in fastmath.tree_leaves(weights))


@dataclasses.dataclass(frozen=True)
class _Entry:
    """A layer's row, with the entries of its sublayers. Entries of equal blocks are equal."""

    path: str = dataclasses.field(compare=False)
    title: str
    stack: str
    n_weights: int
    note: str
    entries: tuple["_Entry", ...]


class _Lister:
    """Turns the calls of a trace into entries.

    In the methods, `below` describes the stack items that lie below a call's inputs.

    Attributes:
        sizes: The number of weights in each layer's own variable.
    """

    def __init__(self, trace: Trace) -> None:
        places = walk(trace.root.layer)
        self._paths = {p.layer.own_weights: ".".join(map(str, p.indices)) for p in places}
        self._counted: set[Variable] = set()  # A shared layer's weights count in its first row.
        self._weights = trace.weights
        self.sizes = {variable: _size(weights) for variable, weights in trace.weights.items()}

    def entry(self, call: Call, below: tuple[str, ...]) -> _Entry:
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
            own = fastmath.tree_leaves(self._weights.get(layer.own_weights, ()))
            note = "int8, frozen" if any(w.dtype == np.int8 for w in own) else "frozen"
        return _Entry(
            path=self._paths.get(layer.own_weights, ""),
            title=layer.name if layer.traits.is_transparent else label(layer),
            stack=" ".join(call.outputs + below) if call.has_returned else "(fails)",
            n_weights=sum(self.sizes[x] for x in uncounted) if call.has_returned else 0,
            note=note,
            entries=entries,
        )

    def inner_entries(self, call: Call, below: tuple[str, ...]) -> list[_Entry]:
        """Returns the entries of the calls that one call makes."""
        layer, calls = call.layer, call.inner_calls
        if kinds.is_residual(layer) and calls:
            branches = _calls_of_branches(calls[0])
            if len(branches) == 2 and kinds.is_invisible(branches[0].layer):  # The shortcut.
                return self._visible_entries(branches[1], below)
            return [self._single_entry(inner) for inner in branches]
        if kinds.is_branch(layer):
            return [self._single_entry(inner) for inner in _calls_of_branches(call)]
        if layer._sublayers_to_print == []:
            return []
        if kinds.is_serial(layer):
            entries, stack = [], call.inputs
            for inner in calls:
                untouched = stack[len(inner.inputs) :]
                entries += self._visible_entries(inner, untouched + below)
                stack = inner.outputs + untouched
            return entries
        if type(layer) is tl.Parallel:
            return [self._single_entry(inner) for inner in calls]
        last_calls = {id(inner.layer): inner for inner in calls}
        return [self._single_entry(inner) for inner in last_calls.values()]

    def _visible_entries(self, call: Call, below: tuple[str, ...]) -> list[_Entry]:
        """Returns the call's entry: none if it is invisible, and the inner ones if unnamed."""
        if kinds.is_invisible(call.layer) and call.has_returned:
            return []
        if kinds.is_anonymous(call.layer):
            return self.inner_entries(call, below)
        return [self.entry(call, below)]

    def _single_entry(self, call: Call) -> _Entry:
        """Returns exactly one entry for a call, as each branch of a `Parallel` needs."""
        entry = self.entry(call, below=())
        if not kinds.is_anonymous(call.layer) or len(entry.entries) > 1:
            return entry
        if entry.entries:
            return entry.entries[0]
        return dataclasses.replace(entry, title="(unchanged)") if call.has_returned else entry


def _calls_of_branches(branch: Call) -> list[Call]:
    """Returns the calls that the `Parallel` of a `Branch` has made, if it was reached."""
    return [call for parallel in branch.calls[1:] for call in parallel.calls]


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
