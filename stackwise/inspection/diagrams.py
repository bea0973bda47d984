"""A diagram of a model's data flow, with one wire per stack item."""

from collections.abc import Hashable, Iterator, Sequence

from stackwise import layers as tl
from stackwise.base.paths import Selector, label, require_layers, walk
from stackwise.combinators.routing import selected_indices
from stackwise.inspection import kinds
from stackwise.inspection.figures import Box, Column, Figure, Frame, Routing, Row, as_svg
from stackwise.rewriting.repeats import runs_of


def diagram(model: tl.Layer, *, expand: Selector | None = None) -> str:
    """Returns the SVG that a notebook shows for a model. It needs no weights and no inputs.

    Wires fork at a dot, and end at a bar. Equal blocks are drawn once. A named layer that holds
    others, such as `CausalAttention`, is one tinted box, unless it holds a `Residual` or `expand`
    picks it; see `find_layers`.
    """
    picked = require_layers(model, expand).values() if expand is not None else ()
    drawer = _Drawer({id(layer) for layer in (model, *picked)})
    return as_svg(drawer.column([model], model))


class _Drawer:
    def __init__(self, opened: set[int]) -> None:
        self._opened = opened

    def column(self, layers: Sequence[tl.Layer], whole: tl.Layer) -> Figure:
        """Draws layers that together make up `whole`."""
        shown, figures = list(_spliced(layers)), []
        for start, size, n in runs_of([_appearance(layer) for layer in shown]):
            block = shown[start : start + size]
            n_in, n_out = (joined := tl.Serial(block, name=None)).n_in, joined.n_out
            if n > 1 and n_in == n_out and any(layer.sublayers for layer in block):
                once = Column([self._figure(layer) for layer in block], n_in, n_out)
                figures.append(Frame(f"{n} times", once, is_dashed=True))
            else:
                figures += map(self._figure, shown[start : start + size * n])  # type: ignore[arg-type]
        if not figures:
            return Figure(whole.n_in, whole.n_in)
        depth = whole.n_in
        for figure in figures:  # A user's layer may have changed what it takes.
            if depth < figure.n_in:
                return Box(label(whole), whole.n_in, whole.n_out, True)
            depth += figure.n_out - figure.n_in
        return Column(figures, whole.n_in, depth)

    def _figure(self, layer: tl.Layer) -> Figure:
        title, sublayers = label(layer), layer.sublayers
        if (indices := selected_indices(layer)) is not None:
            return Routing(indices, layer.n_in, title)
        if kinds.is_residual(layer):
            parts = [self._branch(sublayers[0], False), self._figure(sublayers[1])]
            return Frame(title, Column(parts, layer.n_in, layer.n_out))
        if kinds.is_branch(layer):
            return Frame(title, self._branch(layer, True))
        if type(layer) is tl.Parallel:
            return Row([self.column([part], part) for part in sublayers], False)
        is_open = id(layer) in self._opened or any(kinds.is_residual(p.layer) for p in walk(layer))
        is_a_wrapper = [(x.n_in, x.n_out) for x in sublayers] == [(layer.n_in, layer.n_out)]
        is_a_wrapper &= layer._sublayers_to_print != []
        if is_open and sublayers and (kinds.is_serial(layer) or is_a_wrapper):
            return Frame(title, self.column(sublayers, layer))
        return Box(title, layer.n_in, layer.n_out, bool(sublayers))

    def _branch(self, layer: tl.Layer, makes_items: bool) -> Figure:
        copies, parallel = layer.sublayers
        row = Row([self.column([part], part) for part in parallel.sublayers], makes_items)
        forks = Routing(selected_indices(copies) or (), copies.n_in, "")
        return Column([forks, row], layer.n_in, layer.n_out)


def _spliced(layers: Sequence[tl.Layer]) -> Iterator[tl.Layer]:
    for layer in layers:
        if kinds.is_anonymous(layer):
            yield from _spliced(layer.sublayers)
        elif not kinds.is_invisible(layer):
            yield layer


def _appearance(layer: tl.Layer) -> Hashable:
    inside = tuple(map(_appearance, layer.sublayers))
    return label(layer), layer.n_in, layer.n_out, selected_indices(layer), inside
