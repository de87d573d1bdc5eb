"""Draws the ratios against the peers as an SVG bar chart."""

from collections.abc import Sequence
from xml.sax.saxutils import escape

from .measure import Row

_LEFT, _UNIT, _STEP, _TOP = 330, 340, 26, 44  # pixels; _UNIT is a ratio of one
_COLOURS = {"nanobind": "#2a6f97", "PyTorch": "#c8553d"}


def draw(rows: Sequence[Row]) -> str:
    shown = [row for row in rows if row.against in _COLOURS]
    width = _LEFT + int(_UNIT * max([1, *(row.ratio for row in shown)])) + 70
    height, one = _TOP + _STEP * len(shown) + 10, _LEFT + _UNIT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Our cost over the peer\'s; lower wins</text>',
        f'<path d="M{one} {_TOP - 8}V{height - 6}" stroke="gray" stroke-dasharray="4"/>',
        f'<text x="{one}" y="{_TOP - 14}" text-anchor="middle" fill="gray">the peer</text>',
    ]
    for i, row in enumerate(shown):
        y, length = _TOP + i * _STEP, row.ratio * _UNIT
        digits = 3 if row.ratio < 0.01 else 2
        label = escape(f"{row.work} ({row.against})")
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{length:.1f}" height="18" '
            f'fill="{_COLOURS[row.against]}"/>',
            f'<text x="{_LEFT + length + 6:.1f}" y="{y + 13}">{row.ratio:.{digits}f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
