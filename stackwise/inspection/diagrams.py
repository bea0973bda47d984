"""A diagram of a model's data flow, with one wire per stack item."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from stackwise import layers as tl
from stackwise import shapes
from stackwise.base.paths import Selector, label, require_layers, walk
from stackwise.combinators.routing import selected_indices
from stackwise.inspection import kinds
from stackwise.inspection.figures import (
    Box,
    Column,
    Figure,
    Frame,
    Routing,
    Row,
    Shapes,
    as_svg,
    continued,
)
from stackwise.inspection.sharing import Sharing
from stackwise.inspection.tracing import Call, Trace
from stackwise.rewriting.repeats import runs_of


def diagram(
    model: tl.Layer, *, expand: Selector | None = None, input_signature: shapes.Signature = None
) -> str:
    """Returns the SVG that a notebook shows for a model. It needs no weights.

    Wires fork at a dot, and end at a bar. Equal blocks are drawn once. Layers that have the same
    weights bear the same number, as in "shared #1".

    Args:
        model: Any layer.
        expand: A named layer that holds others, such as `CausalAttention`, is one tinted box,
            unless it holds a `Residual` or this picks it; see `find_layers`.
        input_signature: By default that of the last `init`. If there is one, a wire shows its shape
            wherever that changes. If a layer fails, the shapes end there, and the error is shown.
    """
    picked = require_layers(model, expand).values() if expand is not None else ()
    signature = model.init_signature if input_signature is None else input_signature
    trace = None if signature is None else Trace(model, signature)
    drawer = _Drawer({id(layer) for layer in (model, *picked)}, Sharing(model, trace))
    whole = _Use(model, trace.root if trace else None)
    figures = [*_shapes(whole.inputs), drawer.column([whole], whole)]
    error = str(trace.error) if trace and trace.error else ""
    return as_svg(Column(figures, model.n_in, figures[-1].n_out), error)


class _Use(NamedTuple):
    """A layer at one place in the model, and its call there if that was traced."""

    layer: tl.Layer
    call: Call | None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The shape on each wire that goes in; '' where it is not known."""
        return _one_per_wire(self.call.inputs if self.call else (), self.layer.n_in)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The same for the wires that come out."""
        return _one_per_wire(self.call.outputs if self.call else (), self.layer.n_out)

    @property
    def title(self) -> str:
        has_failed = self.call and not self.call.has_returned
        return f"{label(self.layer)} (fails)" if has_failed else label(self.layer)

    def parts(self) -> list["_Use"]:
        """Returns the uses of the sublayers. Each gets the next call of its layer."""
        calls, uses = list(self.call.inner_calls) if self.call else [], []
        for layer in self.layer.sublayers:
            own = [i for i, call in enumerate(calls) if call.layer.own_weights is layer.own_weights]
            uses.append(_Use(layer, calls.pop(own[0]) if own else None))
        return uses


class _Drawer:
    """Turns layers into figures. `expanded` has the ids of those whose sublayers must show."""

    def __init__(self, expanded: set[int], sharing: Sharing) -> None:
        self._expanded, self._sharing = expanded, sharing

    def column(self, uses: Sequence[_Use], whole: _Use) -> Figure:
        """Returns the figure of `uses`, which run in order and together make up `whole`."""
        shown = list(self._visible(uses))
        figures: list[Figure] = []
        for start, size, n_blocks in runs_of([self._appearance(use) for use in shown]):
            block = shown[start : start + size]
            joined = tl.Serial([use.layer for use in block], name=None)
            is_composite = any(use.layer.sublayers for use in block)
            if n_blocks > 1 and joined.n_in == joined.n_out and is_composite:
                once = Column([self._figure(use) for use in block], joined.n_in, joined.n_out)
                figures.append(Frame(f"{n_blocks} times", once, is_dashed=True))
            else:
                figures += [self._figure(use) for use in shown[start : start + size * n_blocks]]
        depth = n_in = whole.layer.n_in
        if not figures:
            return Figure(n_in, n_in)
        for figure in figures:
            if depth < figure.n_in:  # A user's layer may take fewer items than its sublayers do.
                return self._box(whole)
            depth += figure.n_out - figure.n_in
        return Column(figures, n_in, depth)

    def _figure(self, use: _Use) -> Figure:
        layer, parts, shared = use.layer, use.parts(), self._sharing.of(use.layer)
        if (indices := selected_indices(layer)) is not None:
            return Routing(indices, layer.n_in, use.title)
        if kinds.is_residual(layer):
            steps = [self._branch(parts[0], recolours=False), self._figure(parts[1])]
            return Frame(use.title, Column(steps, layer.n_in, layer.n_out), shared)
        if kinds.is_branch(layer):
            return Frame(use.title, self._branch(use, recolours=True), shared)
        if type(layer) is tl.Parallel:
            row = self._row(use, recolours=False)
            return Frame(use.title, row, shared) if shared else row
        holds_a_residual = any(kinds.is_residual(place.layer) for place in walk(layer))
        if parts and (id(layer) in self._expanded or holds_a_residual or kinds.is_anonymous(layer)):
            if kinds.is_serial(layer):
                return Frame(use.title, self.column(parts, use), shared)
            if _is_a_wrapper(layer):
                return self._wrapper(use, parts[0])
        return self._box(use)

    def _box(self, use: _Use) -> Figure:
        layer, shared = use.layer, self._sharing.of_closed(use.layer)
        box = Box(use.title, layer.n_in, layer.n_out, bool(layer.sublayers), shared)
        changes = _shapes(use.outputs, before=continued(use.inputs, layer.n_out))
        return Column([box, *changes], layer.n_in, layer.n_out)

    def _wrapper(self, use: _Use, part: _Use) -> Figure:
        """Returns a frame, at whose edges the shapes may change, as they do for a `Scan`."""
        n_in, n_out, inner = use.layer.n_in, use.layer.n_out, self.column([part], use)
        if changes := _shapes(part.inputs, before=use.inputs):
            inner = Column([Figure(n_in, n_in), *changes, inner], n_in, inner.n_out)
        frame = Frame(use.title, inner, self._sharing.of(use.layer))
        if changes := _shapes(use.outputs, before=part.outputs):
            return Column([frame, Figure(n_out, n_out), *changes], n_in, frame.n_out)
        return frame

    def _branch(self, use: _Use, recolours: bool) -> Figure:
        (copies, _), parallel = use.parts()
        forks = Routing(selected_indices(copies) or (), copies.n_in, title="")
        return Column([forks, self._row(parallel, recolours)], use.layer.n_in, use.layer.n_out)

    def _row(self, parallel: _Use, recolours: bool) -> Figure:
        return Row([self.column([part], part) for part in parallel.parts()], recolours)

    def _visible(self, uses: Sequence[_Use]) -> Iterator[_Use]:
        """Drops invisible layers, and flattens the unnamed `Serial`s that are not shared."""
        for use in uses:
            if kinds.is_anonymous(use.layer) and not self._sharing.of(use.layer):
                yield from self._visible(use.parts())
            elif not kinds.is_invisible(use.layer):
                yield use

    def _appearance(self, use: _Use) -> Hashable:
        """Returns a key that is equal for layers that would be drawn the same."""
        inside = tuple(map(self._appearance, use.parts()))
        wiring = use.inputs, use.outputs, selected_indices(use.layer)
        return use.title, wiring, self._sharing.of(use.layer), inside


def _is_a_wrapper(layer: tl.Layer) -> bool:
    """Tells whether the layer shows a single sublayer, which has the same `n_in` and `n_out`."""
    counts = [(sublayer.n_in, sublayer.n_out) for sublayer in layer.sublayers]
    return counts == [(layer.n_in, layer.n_out)] and layer._sublayers_to_print != []


def _one_per_wire(items: tuple[str, ...], n_wires: int) -> tuple[str, ...]:
    if n_wires == 1 and len(items) > 1:  # The one item is a tuple.
        return (f"({', '.join(items)})",)
    return items if len(items) == n_wires else ("",) * n_wires


def _shapes(now: Sequence[str], before: Sequence[str] = ()) -> list[Figure]:
    """Returns a figure with the shapes that are new on their wires, unless there are none."""
    texts = ["" if shape in before[i : i + 1] else shape for i, shape in enumerate(now)]
    return [Shapes(texts)] if any(texts) else []
