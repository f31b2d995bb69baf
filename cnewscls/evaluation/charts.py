"""The report's figures, as inline SVG and HTML. The browser draws the text, with its own Chinese fonts."""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from cnewscls.evaluation.elements import Markup, element

WIDTH, HEIGHT = 460, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 16, 12, 44
MOST_STEPS = 5

Points = Sequence[tuple[float, float]]


class Axis(NamedTuple):
    title: str
    ticks: list[float]
    percent: bool

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])

    def name(self, value: float) -> str:
        return f"{100 * value:g}%" if self.percent else f"{value:g}"


def axis(title: str, values: Sequence[float], *, percent: bool = False, finest: float = 0.001) -> Axis:
    """Round ticks that take in all the finite values."""
    finite = [value for value in values if math.isfinite(value)] or [0]
    low, high = min(finite), max(finite)
    rough = max((high - low) / MOST_STEPS, finest)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first, last = math.floor(round(low / step, 6)), math.ceil(round(high / step, 6))
    if first == last:
        first, last = (first - 1, last) if first else (0, 1)
    return Axis(title, [step * tick for tick in range(first, last + 1)], percent)


def line_chart(
    title: str, x: Axis, y: Axis, lines: Mapping[str, Points], guide: Points = (), rows: Sequence[int] = ()
) -> Markup:
    """`guide` is drawn dashed, behind the lines. `rows` says how many stand behind each point of a line."""
    shapes = [*_grid(x, y), element("polyline", points=_path(x, y, guide), class_="guide")]
    keys = []
    for number, (name, line) in enumerate(lines.items()):
        points = [point for point in line if math.isfinite(point[1])]
        dots = [_dot(x, y, point, count) for point, count in zip_longest(points, rows)]
        shapes.append(
            element("g", element("polyline", points=_path(x, y, points)), *dots, class_=f"line{number}")
        )
        keys.append(element("span", name, class_=f"key line{number}"))
    drawing = element("svg", *shapes, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)
    return element("figure", element("figcaption", title, *(keys if len(keys) > 1 else [])), drawing)


def heat_map(columns: Sequence[str], rows: Mapping[str, Sequence[int]]) -> Markup:
    """A cell's shade is its share of its row. The square root keeps a few mistakes visible."""
    header = element("tr", element("td"), *(element("th", name) for name in columns))
    body = []
    for name, counts in rows.items():
        cells = [
            element(
                "td",
                f"{count:,}",
                class_=("right" if column == name else "wrong") + " dark" * (count > 0.4 * sum(counts)),
                style=f"--shade:{math.sqrt(count / sum(counts)):.2f}",
                title=f"{name} → {column}: {count / sum(counts):.1%}",
            )
            if count
            else element("td")
            for column, count in zip(columns, counts, strict=True)
        ]
        body.append(element("tr", element("th", name), *cells))
    return element("div", element("table", header, *body, class_="heat"), class_="scroll")


def _place(x: Axis, y: Axis, point: tuple[float, float]) -> tuple[float, float]:
    across = LEFT + x.share(point[0]) * (WIDTH - LEFT - RIGHT)
    down = HEIGHT - BOTTOM - y.share(point[1]) * (HEIGHT - TOP - BOTTOM)
    return round(across, 1), round(down, 1)


def _path(x: Axis, y: Axis, points: Points) -> str:
    return " ".join("{},{}".format(*_place(x, y, point)) for point in points)


def _dot(x: Axis, y: Axis, point: tuple[float, float], rows: int | None) -> Markup:
    across, down = _place(x, y, point)
    tip = f"{x.title} {x.name(round(point[0], 4))}, {y.title} {y.name(round(point[1], 4))}"
    if rows:
        tip += f", Rows {rows:,}"
    radius = min(2 + 2 * math.log10(rows), TOP) if rows else 3
    return element("circle", element("title", tip), cx=across, cy=down, r=round(radius, 1))


def _grid(x: Axis, y: Axis) -> list[Markup]:
    shapes = [element("text", x.title, x=(LEFT + WIDTH - RIGHT) / 2, y=HEIGHT - 4, text_anchor="middle")]
    for tick in x.ticks:
        across, down = _place(x, y, (tick, y.ticks[0]))
        shapes.append(element("text", x.name(tick), x=across, y=down + 18, text_anchor="middle"))
    for tick in y.ticks:
        across, down = _place(x, y, (x.ticks[0], tick))
        shapes.append(element("line", x1=across, x2=WIDTH - RIGHT, y1=down, y2=down))
        shapes.append(element("text", y.name(tick), x=across - 8, y=down + 4, text_anchor="end"))
    return shapes
