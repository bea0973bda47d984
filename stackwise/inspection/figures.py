"""The shapes that a diagram is made of. Data flows down, and the top of the stack is on the left.

A figure takes the loose ends of wires at its top edge, and returns those at its bottom edge.
"""

import html
import itertools
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a")
_SHARED_FILLS = ("#d3e8fa", "#d6f2df", "#f6dcef", "#e3dcfa", "#ffe0cc")
_RED = "#c00"
# Lengths, in pixels.
_LANE = 16  # The distance between wires that run side by side.
_BEND = 20  # The height in which wires move sideways.
_LETTER = 7.3  # The width of a letter of the 12-pixel font.
_LINE = 15  # The height of a line of text.
_BOX = 22  # The height of a layer's box.
_CAPTION = 20  # The height of a frame's caption.
_PADDING = 8


class Wire(NamedTuple):
    """The loose end of one stack item's wire."""

    x: float
    y: float
    colour: str


class Canvas:
    """Collects SVG elements: frames at the back, then wires, then boxes and text."""

    def __init__(self) -> None:
        self.back: list[str] = []
        self.wires: list[str] = []
        self.front: list[str] = []
        self.colours = itertools.cycle(_COLOURS)

    def extend(self, wire: Wire, x: float, y: float) -> Wire:
        """Extends a wire to a point, sideways and then straight down; returns its new end."""
        end = min(wire.y + _BEND, y)
        middle = (wire.y + end) / 2
        path = f"M{wire.x:g} {wire.y:g}C{wire.x:g} {middle:g} {x:g} {middle:g} {x:g} {end:g}V{y:g}"
        self.wires.append(f'<path d="{path}" stroke="{wire.colour}"/>')
        return Wire(x, y, wire.colour)

    def write(self, text: str, x: float, y: float, anchor: str, colour: str = "#222") -> None:
        """Writes a line of text whose middle is at the height `y`."""
        safe = html.escape(re.sub(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", text))
        place = f'x="{x:g}" y="{y + 4:g}" text-anchor="{anchor}"'
        self.front.append(f'<text {place} fill="{colour}">{safe}</text>')


def _rectangle(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="5" {style}/>'


def continued(inputs: Sequence[str], n_out: int) -> list[str]:
    """Given the colours or the shapes of a box's inputs, returns those that its outputs go on from.

    The first output continues the first input, and the others the last inputs, because layers tend
    to pass those on, as attention does its mask.
    """
    return [*inputs[:1], *inputs[max(1, len(inputs) - n_out + 1) :]]


def _marked(title: str, shared: Sequence[int]) -> str:
    return f"{title} (shared {', '.join(f'#{n}' for n in shared)})" if shared else title


def _shared_fill(shared: Sequence[int]) -> str:
    return _SHARED_FILLS[(shared[0] - 1) % len(_SHARED_FILLS)]


def _ports(centre: float, n: int) -> list[float]:
    """Returns the x coordinates of `n` wires that run side by side around `centre`."""
    return [centre + (i - (n - 1) / 2) * _LANE for i in range(n)]


class Figure:
    """The base class of figures, which by itself draws `n_in` wires that pass straight through.

    A figure is placed by its spine, the vertical line that its wires are centred on. `left` and
    `right` are the distances from the spine to its edges.
    """

    starts_with_caption = False

    def __init__(self, n_in: int = 1, n_out: int = 1) -> None:
        self.n_in, self.n_out = n_in, n_out
        self.left = self.right = max(n_in, n_out) * _LANE / 2
        self.height: float = _BEND

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        """Draws the figure with its spine at `x` and its top at `y`; returns the output wires."""
        ports = zip(wires, _ports(x, len(wires)), strict=True)
        return [canvas.extend(wire, port, y + self.height) for wire, port in ports]


class Box(Figure):
    """A layer that computes. `shared` numbers the weights that it has in common with others."""

    def __init__(
        self, title: str, n_in: int, n_out: int, is_composite: bool, shared: Sequence[int] = ()
    ) -> None:
        super().__init__(n_in, n_out)
        self._title = _marked(title, shared)
        self._fill = _shared_fill(shared) if shared else "#fdf3dc" if is_composite else "#fff"
        self.left = self.right = max(self.left, len(self._title) * _LETTER / 2 + _PADDING)
        self.height = _BEND + _BOX

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        for wire, port in zip(wires, _ports(x, self.n_in), strict=True):
            canvas.extend(wire, port, y + _BEND)
        style = f'fill="{self._fill}" stroke="#555"'
        canvas.front.append(_rectangle(x - self.left, y + _BEND, 2 * self.left, _BOX, style))
        canvas.write(self._title, x, y + _BEND + _BOX / 2, "middle")
        kept = continued([wire.colour for wire in wires], self.n_out)
        colours = itertools.chain(kept, canvas.colours)
        return [Wire(port, y + self.height, next(colours)) for port in _ports(x, self.n_out)]


class Shapes(Figure):
    """Wires that run side by side already, with a line beside them for each text that is given."""

    def __init__(self, texts: Sequence[str]) -> None:
        super().__init__(len(texts), len(texts))
        self._lines = [(i, text) for i, text in enumerate(texts) if text]
        self.right += max(map(len, texts)) * _LETTER + _PADDING
        self.height = len(self._lines) * _LINE + 3

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        ends = super().draw(canvas, x, y, wires)
        start = x + self.n_in * _LANE / 2
        for line, (i, text) in enumerate(self._lines):
            middle = y + (line + 0.75) * _LINE
            leader = f'd="M{ends[i].x:g} {middle:g}H{start:g}" stroke="{ends[i].colour}"'
            canvas.wires.append(f'<path {leader} stroke-width="1"/>')
            canvas.write(text, start + 3, middle, "start", ends[i].colour if ends[1:] else "#666")
        return ends


class Routing(Figure):
    """A `Select`: wires fork at a dot, cross, or end at a bar."""

    def __init__(self, indices: Sequence[int], n_in: int, title: str) -> None:
        super().__init__(n_in, len(indices))
        self._indices, self._title = [i % n_in for i in indices], title
        if title:
            self.left += len(title) * _LETTER + _PADDING
        self.height = 22 if title else 6

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        ends = [canvas.extend(wire, wire.x, y + self.height) for wire in wires]
        for i, (end_x, end_y, colour) in enumerate(ends):
            if self._indices.count(i) > 1:
                canvas.front.append(
                    f'<circle cx="{end_x:g}" cy="{end_y:g}" r="3.5" fill="{colour}"/>'
                )
            elif i not in self._indices:
                canvas.wires.append(f'<path d="M{end_x - 5:g} {end_y:g}h10" stroke="{colour}"/>')
        if self._title:
            canvas.write(self._title, x - self.left, y + self.height - 4, "start", "#666")
        return [ends[i] for i in self._indices]


class Column(Figure):
    """A `Serial`. Items that wait on the stack run down lanes on the right."""

    def __init__(self, figures: Sequence[Figure], n_in: int, n_out: int) -> None:
        super().__init__(n_in, n_out)
        self._figures = figures
        depth, n_lanes = n_in, 0
        for figure in figures:
            n_lanes = max(n_lanes, depth - figure.n_in)
            depth += figure.n_out - figure.n_in
        self.left = max(figure.left for figure in figures)
        self.right = max(figure.right for figure in figures) + n_lanes * _LANE
        self.height = sum(figure.height for figure in figures)
        self.starts_with_caption = figures[0].starts_with_caption

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        for figure in self._figures:
            taken, waiting = wires[: figure.n_in], wires[figure.n_in :]
            wires = figure.draw(canvas, x, y, taken)
            y += figure.height
            for i, wire in enumerate(waiting):
                lane = x + self.right - (len(waiting) - i - 0.75) * _LANE
                wires.append(
                    canvas.extend(wire, wire.x if isinstance(figure, Routing) else lane, y)
                )
        return list(wires)


class Row(Figure):
    """A `Parallel`. With `recolours`, the outputs of the layers after the first get new colours."""

    def __init__(self, figures: Sequence[Figure], recolours: bool) -> None:
        super().__init__(sum(x.n_in for x in figures), sum(x.n_out for x in figures))
        self._figures, self._recolours = figures, recolours
        edges = [0, *itertools.accumulate(x.left + x.right + _PADDING for x in figures)]
        self._spines = [edge + figure.left for edge, figure in zip(edges, figures, strict=False)]
        # The row's spine is the mean of its layers' spines. Bare wires count only if it has none.
        pairs = zip(self._spines, figures, strict=True)
        spines = [spine for spine, figure in pairs if not _is_bare_wires(figure)] or self._spines
        self.left = sum(spines) / len(spines)
        self.right = edges[-1] - _PADDING - self.left
        # Wires part above the captions, so that they cross none.
        self._lead = _BEND if any(figure.starts_with_caption for figure in figures) else 0
        self.height = self._lead + max(figure.height for figure in figures)

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        ends: list[Wire] = []
        for figure, spine in zip(self._figures, self._spines, strict=True):
            own, wires, centre = wires[: figure.n_in], wires[figure.n_in :], x - self.left + spine
            if self._lead:
                own = Figure(figure.n_in, figure.n_in).draw(canvas, centre, y, own)
            own = figure.draw(canvas, centre, y + self._lead, own)
            if self._recolours and ends and not _is_bare_wires(figure):
                own = [wire._replace(colour=next(canvas.colours)) for wire in own]
            ends += [canvas.extend(wire, wire.x, y + self.height) for wire in own]
        return ends


def _is_bare_wires(figure: Figure) -> bool:
    return type(figure) is Figure


class Frame(Figure):
    """A captioned outline around a figure. `shared` is as for a `Box`."""

    starts_with_caption = True

    def __init__(
        self, title: str, figure: Figure, shared: Sequence[int] = (), is_dashed: bool = False
    ) -> None:
        super().__init__(figure.n_in, figure.n_out)
        self._title, self._figure = _marked(title, shared), figure
        self._shared, self._is_dashed = shared, is_dashed
        clear_of_wires = len(self._title) * _LETTER + figure.n_in * _LANE / 2 + _PADDING
        self.left = max(figure.left, clear_of_wires) + _PADDING
        self.right = figure.right + _PADDING
        self.height = figure.height + _CAPTION + _PADDING

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        if self._is_dashed:
            style = 'fill="none" stroke="#555" stroke-dasharray="5 3"'
        elif self._shared:
            style = f'fill="{_shared_fill(self._shared)}" stroke="#99a"'
        else:
            style = 'fill="#456" fill-opacity="0.05" stroke="#ccd"'
        width, height = self.left + self.right, self.height - _PADDING
        canvas.back.append(_rectangle(x - self.left, y + _PADDING, width, height, style))
        canvas.write(self._title, x - self.left + 6, y + _PADDING + 11, "start", "#444")
        inside = [canvas.extend(wire, max(wire.x, x), y + _CAPTION) for wire in wires[:1]]
        inside += [canvas.extend(wire, wire.x, y + _CAPTION) for wire in wires[1:]]
        ends = self._figure.draw(canvas, x, y + _CAPTION, inside)
        return [canvas.extend(wire, wire.x, y + self.height) for wire in ends]


def as_svg(figure: Figure, error: str = "") -> str:
    """Draws a figure, with its inputs and outputs numbered from the top of the stack.

    The text of an `error` goes below it.
    """
    canvas, top = Canvas(), 26
    x = max(figure.left, figure.n_in * _LANE / 2 + 60) + _PADDING  # With room for "inputs".
    wires = [Wire(port, top, next(canvas.colours)) for port in _ports(x, figure.n_in)]
    bottom = top + figure.height + _BEND
    ends = figure.draw(canvas, x, top, wires)
    ends = Figure(figure.n_out, figure.n_out).draw(canvas, x, bottom - _BEND, ends)
    for name, items, y in (("inputs", wires, top - 10), ("outputs", ends, bottom + 10)):
        for i, wire in enumerate(items):
            canvas.write(str(i), wire.x, y, "middle", wire.colour)
        if items:
            canvas.write(name, items[0].x - 10, y, "end", "#666")
    width, height = x + figure.right + _PADDING, bottom + 26
    for line in (part for whole in error.splitlines() for part in textwrap.wrap(whole, 80)):
        canvas.write(line, _PADDING, height + 4, "start", _RED)
        width, height = max(width, len(line) * _LETTER + 2 * _PADDING), height + _LINE
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{height:g}" '
        f'viewBox="0 0 {width:g} {height:g}" font-family="monospace" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        *canvas.back,
        '<g fill="none" stroke-width="2">',
        *canvas.wires,
        "</g>",
        *canvas.front,
        "</svg>\n",
    ])  # fmt: skip
