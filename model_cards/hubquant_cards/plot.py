"""Draws the cards' plots as plain SVG."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from itertools import pairwise
from typing import NamedTuple

from hubquant_cards.wording import LOSS_GRADES, WORST_GRADE

_WIDTH, _LEFT, _PANEL_HEIGHT, _BAR_HEIGHT = 720, 64, 140, 84
_HEIGHT, _TOP, _BOTTOM, _RIGHT = 400, 56, 350, 644  # The frame of `size_against_loss`.
_COLOURS = ("#3b76af", "#d9772b", "#3a923a", "#9467bd", "#c03d3e", "#845b53", "#666")
_GRADE_COLOURS = ("#e6f3e6", "#f3f8e6", "#fdf8e1", "#fdeede", "#fbe3e3")  # From the least loss to the most.
_CHARACTER_WIDTH, _TEXT_HEIGHT = 7, 10
_MIN_KL = 1e-5  # A lossless copy must have a place on a logarithmic axis.


class Point(NamedTuple):
    """One model in the plot of size against loss. The points of one `series` are joined by a line."""

    nbytes: int
    kl: float
    label: str
    series: str
    is_marked: bool = False


class _Box(NamedTuple):
    """The rectangle that a point or a label covers."""

    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "_Box") -> bool:
        shares_columns = self.left < other.right and other.left < self.right
        return shares_columns and self.top < other.bottom and other.top < self.bottom


def bar_panels(panels: Sequence[tuple[str, Sequence[float]]]) -> str:
    """Draw one bar chart for each title and its values by layer, with the charts one above the other."""
    shapes = (shape for number, panel in enumerate(panels) for shape in _panel(*panel, top=number * _PANEL_HEIGHT))
    return _svg(_PANEL_HEIGHT * len(panels) + 8, shapes)


def size_against_loss(
    points: Sequence[Point], title: str = "KL divergence from the source (lower is better)", shows_grades: bool = False
) -> str:
    """Plot each model's KL divergence, on a logarithmic axis, against the size of its weights.

    With `shows_grades`, bands in the background give the word for each range of the loss.
    """
    unit, scale = ("GB", 1e9) if max(point.nbytes for point in points) >= 2e9 else ("MB", 1e6)
    sizes, losses = [point.nbytes / scale for point in points], [math.log10(max(point.kl, _MIN_KL)) for point in points]
    x_of, (min_size, max_size) = _axis(sizes, _LEFT, _RIGHT, margin=0.02 * max(sizes))
    y_of, (min_loss, max_loss) = _axis(losses, _BOTTOM, _TOP, margin=0.15)
    shapes = [f'<text x="{_LEFT}" y="20" font-weight="bold">{escape(title)}</text>']
    shapes += _grade_bands(y_of) if shows_grades else ()
    for size in _linear_ticks(min_size, max_size):
        shapes.append(f'<path d="M{x_of(size):.1f} {_TOP}V{_BOTTOM}" stroke="#e4e4e4"/>')
        shapes.append(f'<text x="{x_of(size):.1f}" y="{_BOTTOM + 16}" text-anchor="middle">{size:g}</text>')
    for kl in _log_ticks(min_loss, max_loss):
        y = y_of(math.log10(kl))
        shapes.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#ddd"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{kl:g}</text>')
    shapes.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 38}" text-anchor="middle">Size, in {unit}</text>')
    upright = f"translate(14 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    shapes.append(f'<text transform="{upright}" text-anchor="middle">Loss (KL divergence)</text>')

    positions = {point: (x_of(size), y_of(loss)) for point, size, loss in zip(points, sizes, losses, strict=True)}
    taken = [_Box(x - 4, y - 4, x + 4, y + 4) for x, y in positions.values()]
    legend_x = _LEFT
    for number, series in enumerate(dict.fromkeys(point.series for point in points)):
        colour, members = _COLOURS[number % len(_COLOURS)], sorted(point for point in points if point.series == series)
        shapes.append(f'<text x="{legend_x}" y="42" fill="{colour}">● {escape(series)}</text>')
        legend_x += 24 + _CHARACTER_WIDTH * len(series)
        line = " ".join("{:.1f},{:.1f}".format(*positions[point]) for point in members)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        for point in members:
            shapes += _dot(*positions[point], colour, point.is_marked)
            if point.label:
                taken.append(box := _label_box(point.label, *positions[point], taken))
                shapes.append(
                    f'<text x="{box.left:.1f}" y="{box.bottom:.1f}" fill="{colour}">{escape(point.label)}</text>'
                )
    if shows_grades and any(point.is_marked for point in points):
        shapes.append(f'<text x="{legend_x}" y="42">A ring marks what is on this page</text>')
    return _svg(_HEIGHT, shapes)


def _svg(height: int, shapes: Iterable[str]) -> str:
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12" fill="#333">'
    )
    return "\n".join([start, f'<rect width="{_WIDTH}" height="{height}" fill="white"/>', *shapes, "</svg>\n"])


def _grade_bands(y_of: Callable[[float], float]) -> Iterator[str]:
    """Yield a band for each grade of loss that the axis covers, with the grade's name if there is room."""
    edges = [_BOTTOM, *(min(max(y_of(math.log10(kl)), _TOP), _BOTTOM) for kl in LOSS_GRADES.values()), _TOP]
    for grade, colour, (bottom, top) in zip([*LOSS_GRADES, WORST_GRADE], _GRADE_COLOURS, pairwise(edges), strict=True):
        if (height := bottom - top) > 0:
            yield f'<rect x="{_LEFT}" y="{top:.1f}" width="{_WIDTH - _LEFT}" height="{height:.1f}" fill="{colour}"/>'
        if height > _TEXT_HEIGHT:
            yield f'<text x="{_RIGHT + 8}" y="{top + height / 2 + 4:.1f}">{grade}</text>'


def _dot(x: float, y: float, colour: str, is_marked: bool) -> Iterator[str]:
    yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}"/>'
    if is_marked:
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="8" fill="none" stroke="{colour}" stroke-width="1.5"/>'


def _label_box(label: str, x: float, y: float, taken: Sequence[_Box]) -> _Box:
    """Place a point's label at the corner where it stays within the frame and covers the fewest `taken` boxes."""
    width = _CHARACTER_WIDTH * len(label)
    right, left, above, below = x + 9, x - 9 - width, y - 8, y + 8 + _TEXT_HEIGHT
    corners = (right, above), (left, below), (right, below), (left, above)  # The lines fall to the right.
    boxes = (_Box(start, baseline - _TEXT_HEIGHT, start + width, baseline) for start, baseline in corners)
    return min(boxes, key=lambda box: (box.left < _LEFT or box.right > _RIGHT, sum(map(box.overlaps, taken))))


def _axis(
    values: Sequence[float], start: int, end: int, margin: float
) -> tuple[Callable[[float], float], tuple[float, float]]:
    """Return a function from a value to its coordinate, and the range of values that the axis shows."""
    margin = max(margin, 0.08 * (max(values) - min(values)))
    low, high = min(values) - margin, max(values) + margin
    return lambda value: start + (value - low) / (high - low) * (end - start), (low, high)


def _linear_ticks(low: float, high: float) -> list[float]:
    """Return round numbers between `low` and `high`, about eight at most."""
    power = 10 ** math.floor(math.log10((high - low) / 8))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 8)
    return [count * step for count in range(max(0, math.ceil(low / step)), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    """Return round numbers for a logarithmic axis from 10^low to 10^high."""
    factors = (1,) if high - low > 3 else (1, 2, 5) if high - low > 1 else (1, 1.5, 2, 3, 4, 5, 7)
    ticks = (factor * 10.0**power for power in range(math.floor(low), math.ceil(high)) for factor in factors)
    return [tick for tick in ticks if low <= math.log10(tick) <= high]


def _panel(title: str, values: Sequence[float], top: int) -> Iterator[str]:
    """Yield the shapes of one bar chart."""
    bottom, step, peak = top + 32 + _BAR_HEIGHT, (_WIDTH - _LEFT - 16) / len(values), max(*values, 1e-12)
    yield f'<text x="{_LEFT}" y="{top + 20}" font-weight="bold">{title}</text>'
    for share in (0, 0.5, 1):
        y = bottom - share * _BAR_HEIGHT
        yield f'<path d="M{_LEFT} {y}H{_WIDTH - 16}" stroke="#ddd"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{share * peak:.2g}</text>'
    colour = "#d9772b" if top else "#3b76af"
    for layer, value in enumerate(values):
        x, bar = _LEFT + layer * step, max(value, 0) / peak * _BAR_HEIGHT
        yield f'<path d="M{x + step / 2:.1f} {bottom}v{-bar:.1f}" stroke="{colour}" stroke-width="{0.8 * step:.1f}"/>'
        if layer % (1 if len(values) <= 12 else 5) == 0:
            yield f'<text x="{x + step / 2:.1f}" y="{bottom + 15}" text-anchor="middle">{layer}</text>'
