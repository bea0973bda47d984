"""The shapes that a diagram is made of. Data flows down, and the top of the stack is on the left.

A figure takes the loose ends of wires at its top edge, and returns those at its bottom edge.
"""

import html
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a")
_LANE = 16  # Between wires that run side by side.
_BEND = 20  # The height in which wires move sideways.
_LETTER = 7.3  # The width of one, at 12 pixels.
_BOX, _PADDING, _CAPTION = 22, 8, 20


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

    def lead(self, wire: Wire, x: float, y: float) -> Wire:
        """Draws a wire on to a point: sideways first, and then straight down."""
        end = min(wire.y + _BEND, y)
        middle = (wire.y + end) / 2
        path = f"M{wire.x:g} {wire.y:g}C{wire.x:g} {middle:g} {x:g} {middle:g} {x:g} {end:g}V{y:g}"
        self.wires.append(f'<path d="{path}" stroke="{wire.colour}"/>')
        return Wire(x, y, wire.colour)

    def write(self, text: str, x: float, y: float, anchor: str, colour: str = "#222") -> None:
        """Writes a line whose middle is at the height `y`."""
        safe = html.escape(re.sub(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", text))
        place = f'x="{x:g}" y="{y + 4:g}" text-anchor="{anchor}"'
        self.front.append(f'<text {place} fill="{colour}">{safe}</text>')


def _rectangle(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="5" {style}/>'


def _ports(centre: float, n: int) -> list[float]:
    return [centre + (i - (n - 1) / 2) * _LANE for i in range(n)]


class Figure:
    """Reaches `left` and `right` from its spine. By itself, it lets `n_in` wires pass."""

    def __init__(self, n_in: int = 1, n_out: int = 1) -> None:
        self.n_in, self.n_out = n_in, n_out
        self.left = self.right = max(n_in, n_out) * _LANE / 2
        self.height: float = _BEND

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        """Draws it with its spine at `x` and its top at `y`."""
        ports = zip(wires, _ports(x, len(wires)), strict=True)
        return [canvas.lead(wire, port, y + self.height) for wire, port in ports]


class Box(Figure):
    """A layer that computes. Outputs take the colours of the first input and the last ones."""

    def __init__(self, title: str, n_in: int, n_out: int, is_composite: bool) -> None:
        super().__init__(n_in, n_out)
        self._title, self._fill = title, "#fdf3dc" if is_composite else "#fff"
        self.left = self.right = max(self.left, len(title) * _LETTER / 2 + _PADDING)
        self.height = _BEND + _BOX

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        for wire, port in zip(wires, _ports(x, self.n_in), strict=True):
            canvas.lead(wire, port, y + _BEND)
        style = f'fill="{self._fill}" stroke="#555"'
        canvas.front.append(_rectangle(x - self.left, y + _BEND, 2 * self.left, _BOX, style))
        canvas.write(self._title, x, y + _BEND + _BOX / 2, "middle")
        continued = [*wires[:1], *wires[max(1, self.n_in - self.n_out + 1) :]]
        colours = itertools.chain((wire.colour for wire in continued), canvas.colours)
        return [Wire(port, y + self.height, next(colours)) for port in _ports(x, self.n_out)]


class Routing(Figure):
    """A `Select`: wires fork at a dot, cross, or end at a bar."""

    def __init__(self, indices: Sequence[int], n_in: int, title: str) -> None:
        super().__init__(n_in, len(indices))
        self._indices, self._title = [i % n_in for i in indices], title
        self.left += len(title) * _LETTER + _PADDING * bool(title)
        self.height = 22 if title else 6

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        ends = [canvas.lead(wire, wire.x, y + self.height) for wire in wires]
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
        self._figures, depth, self._n_lanes = figures, n_in, 0
        for figure in figures:
            self._n_lanes = max(self._n_lanes, depth - figure.n_in)
            depth += figure.n_out - figure.n_in
        self.left = max(figure.left for figure in figures)
        self.right = max(figure.right for figure in figures) + self._n_lanes * _LANE
        self.height = sum(figure.height for figure in figures)

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        for figure in self._figures:
            taken, waiting = wires[: figure.n_in], wires[figure.n_in :]
            wires = figure.draw(canvas, x, y, taken)
            y += figure.height
            for i, wire in enumerate(waiting):
                lane = x + self.right - (len(waiting) - i - 0.75) * _LANE
                wires.append(canvas.lead(wire, wire.x if isinstance(figure, Routing) else lane, y))
        return list(wires)


class Row(Figure):
    """A `Parallel`. With `makes_items`, what its later parts compute gets new colours."""

    def __init__(self, figures: Sequence[Figure], makes_items: bool) -> None:
        super().__init__(sum(x.n_in for x in figures), sum(x.n_out for x in figures))
        self._figures, self._makes_items = figures, makes_items
        edges = [0, *itertools.accumulate(x.left + x.right + _PADDING for x in figures)]
        self._spines = [edge + figure.left for edge, figure in zip(edges, figures, strict=False)]
        busy = [at for at, x in zip(self._spines, figures, strict=True) if type(x) is not Figure]
        self.left = sum(busy or self._spines) / len(busy or self._spines)
        self.right = edges[-1] - _PADDING - self.left
        self.height = max(figure.height for figure in figures)

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        ends: list[Wire] = []
        for figure, spine in zip(self._figures, self._spines, strict=True):
            own = figure.draw(canvas, x - self.left + spine, y, wires[: figure.n_in])
            wires = wires[figure.n_in :]
            if self._makes_items and ends and type(figure) is not Figure:
                own = [wire._replace(colour=next(canvas.colours)) for wire in own]
            ends += [canvas.lead(wire, wire.x, y + self.height) for wire in own]
        return ends


class Frame(Figure):
    """A captioned outline around a figure."""

    def __init__(self, title: str, figure: Figure, is_dashed: bool = False) -> None:
        super().__init__(figure.n_in, figure.n_out)
        self._title, self._figure, self._is_dashed = title, figure, is_dashed
        clear_of_wires = len(title) * _LETTER + figure.n_in * _LANE / 2 + _PADDING
        self.left = max(figure.left, clear_of_wires) + _PADDING
        self.right = figure.right + _PADDING
        self.height = figure.height + _CAPTION + _PADDING

    def draw(self, canvas: Canvas, x: float, y: float, wires: Sequence[Wire]) -> list[Wire]:
        style = 'fill="none" stroke="#555" stroke-dasharray="5 3"'
        style = style if self._is_dashed else 'fill="#456" fill-opacity="0.05" stroke="#ccd"'
        size = self.left + self.right, self.height - _PADDING
        canvas.back.append(_rectangle(x - self.left, y + _PADDING, *size, style))
        canvas.write(self._title, x - self.left + 6, y + _PADDING + 11, "start", "#444")
        inside = [canvas.lead(wire, max(wire.x, x), y + _CAPTION) for wire in wires[:1]]
        inside += [canvas.lead(wire, wire.x, y + _CAPTION) for wire in wires[1:]]
        ends = self._figure.draw(canvas, x, y + _CAPTION, inside)
        return [canvas.lead(wire, wire.x, y + self.height) for wire in ends]


def as_svg(figure: Figure) -> str:
    """Draws a figure, with its inputs and its outputs numbered from the top of the stack."""
    canvas, x, top = Canvas(), max(figure.left, figure.n_in * _LANE / 2 + 60) + _PADDING, 26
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
