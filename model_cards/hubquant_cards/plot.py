"""The card's plot of bits and sensitivity by layer, as plain SVG."""

from collections.abc import Iterator, Sequence

_WIDTH, _LEFT, _PANEL, _BARS = 720, 64, 140, 84


def bar_panels(panels: Sequence[tuple[str, Sequence[float]]]) -> str:
    """A titled bar chart for each series, one above the other, over the same layers."""
    height = _PANEL * len(panels) + 8
    shapes = [shape for number, panel in enumerate(panels) for shape in _panel(*panel, top=number * _PANEL)]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" font-family="sans-serif" '
            'font-size="12" fill="#333">',
            f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(title: str, values: Sequence[float], top: int) -> Iterator[str]:
    floor, step, peak = top + 32 + _BARS, (_WIDTH - _LEFT - 16) / len(values), max(*values, 1e-12)
    yield f'<text x="{_LEFT}" y="{top + 20}" font-weight="bold">{title}</text>'
    for share in (0, 0.5, 1):
        y = floor - share * _BARS
        yield f'<path d="M{_LEFT} {y}H{_WIDTH - 16}" stroke="#ddd"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{share * peak:.2g}</text>'
    colour = "#d9772b" if top else "#3b76af"
    for layer, value in enumerate(values):
        x, size = _LEFT + layer * step, max(value, 0) / peak * _BARS
        yield f'<path d="M{x + step / 2:.1f} {floor}v{-size:.1f}" stroke="{colour}" stroke-width="{0.8 * step:.1f}"/>'
        if layer % (1 if len(values) <= 12 else 5) == 0:
            yield f'<text x="{x + step / 2:.1f}" y="{floor + 15}" text-anchor="middle">{layer}</text>'
