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
    """Turns layers into figures. `expanded` has the ids of those whose sublayers must show."""

    def __init__(self, expanded: set[int]) -> None:
        self._expanded = expanded

    def column(self, layers: Sequence[tl.Layer], whole: tl.Layer) -> Figure:
        """Returns the figure of `layers`, which run in order and together make up `whole`."""
        shown = list(_visible_layers(layers))
        figures: list[Figure] = []
        for start, size, n_blocks in runs_of([_appearance(layer) for layer in shown]):
            block = shown[start : start + size]
            joined = tl.Serial(block, name=None)
            is_composite = any(layer.sublayers for layer in block)
            if n_blocks > 1 and joined.n_in == joined.n_out and is_composite:
                once = Column([self._figure(layer) for layer in block], joined.n_in, joined.n_out)
                figures.append(Frame(f"{n_blocks} times", once, is_dashed=True))
            else:
                figures += [self._figure(layer) for layer in shown[start : start + size * n_blocks]]
        if not figures:
            return Figure(whole.n_in, whole.n_in)
        depth = whole.n_in
        for figure in figures:
            if depth < figure.n_in:  # A user's layer may take fewer items than its sublayers do.
                return Box(label(whole), whole.n_in, whole.n_out, is_composite=True)
            depth += figure.n_out - figure.n_in
        return Column(figures, whole.n_in, depth)

    def _figure(self, layer: tl.Layer) -> Figure:
        title, sublayers = label(layer), layer.sublayers
        if (indices := selected_indices(layer)) is not None:
            return Routing(indices, layer.n_in, title)
        if kinds.is_residual(layer):
            parts = [self._branch(sublayers[0], recolours=False), self._figure(sublayers[1])]
            return Frame(title, Column(parts, layer.n_in, layer.n_out))
        if kinds.is_branch(layer):
            return Frame(title, self._branch(layer, recolours=True))
        if type(layer) is tl.Parallel:
            return Row([self.column([part], part) for part in sublayers], recolours=False)
        holds_a_residual = any(kinds.is_residual(place.layer) for place in walk(layer))
        is_expanded = id(layer) in self._expanded or holds_a_residual
        if is_expanded and sublayers and (kinds.is_serial(layer) or _is_a_wrapper(layer)):
            return Frame(title, self.column(sublayers, layer))
        return Box(title, layer.n_in, layer.n_out, is_composite=bool(sublayers))

    def _branch(self, layer: tl.Layer, recolours: bool) -> Figure:
        copies, parallel = layer.sublayers
        row = Row([self.column([part], part) for part in parallel.sublayers], recolours)
        forks = Routing(selected_indices(copies) or (), copies.n_in, title="")
        return Column([forks, row], layer.n_in, layer.n_out)


def _is_a_wrapper(layer: tl.Layer) -> bool:
    """Tells whether the layer shows a single sublayer, which has the same `n_in` and `n_out`."""
    counts = [(sublayer.n_in, sublayer.n_out) for sublayer in layer.sublayers]
    return counts == [(layer.n_in, layer.n_out)] and layer._sublayers_to_print != []


def _visible_layers(layers: Sequence[tl.Layer]) -> Iterator[tl.Layer]:
    """Yields the layers to draw: unnamed `Serial`s are flattened, and invisible layers dropped."""
    for layer in layers:
        if kinds.is_anonymous(layer):
            yield from _visible_layers(layer.sublayers)
        elif not kinds.is_invisible(layer):
            yield layer


def _appearance(layer: tl.Layer) -> Hashable:
    """Returns a key that is equal for layers that would be drawn the same."""
    inside = tuple(map(_appearance, layer.sublayers))
    return label(layer), layer.n_in, layer.n_out, selected_indices(layer), inside
