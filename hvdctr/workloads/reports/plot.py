"""The scaling plot, as SVG: an image need not have a plotting library."""

import html
import math

from .synthetic import title
from .wording import Summary

_WIDTH, _HEIGHT = 720, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 680, 70, 380
_MEASURED, _IDEAL = "#1f6feb", "#8b949e"


def _text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{html.escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, more: str = "") -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{colour}" {more}/>'


def scaling(summary: Summary) -> str:
    """Both axes are logarithmic, so perfect scaling is a straight line."""
    points = summary["scaling"]
    one, most = points[0]["images_per_second"]["mean"], max(points[-1]["ranks"], 2)
    low = math.floor(math.log2(min(each["images_per_second"]["min"] for each in points) / one))
    high = math.log2(max(most, *(each["images_per_second"]["max"] / one for each in points)))

    def x(ranks: float) -> float:
        return _LEFT + 20 + (_RIGHT - _LEFT - 40) * math.log2(ranks) / math.log2(most)

    def y(rate: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (math.log2(rate / one) - low) / (high - low)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>', _text(_WIDTH / 2, 28, title(summary))]
    for rate in (one * 2.0**power for power in range(low, math.floor(high) + 1)):
        label = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        parts += [_line(_LEFT, y(rate), _RIGHT, y(rate), "#e5e7eb"), _text(_LEFT - 8, y(rate) + 4, label, "end")]
    parts += [_text(_LEFT - 8, _TOP - 18, "images/s", "end"), _text((_LEFT + _RIGHT) / 2, _BOTTOM + 44, "ranks")]
    parts.append(_line(x(1), y(one), x(most), y(one * most), _IDEAL, 'stroke-dasharray="6 4"'))
    parts.append(_text(x(most), y(one * most) - 24, "dashed: perfect scaling", "end", f'fill="{_IDEAL}"'))
    path = " ".join(f"{x(each['ranks']):.1f},{y(each['images_per_second']['mean']):.1f}" for each in points)
    parts.append(f'<polyline points="{path}" fill="none" stroke="{_MEASURED}" stroke-width="2"/>')
    for each in points:
        at, rate = x(each["ranks"]), each["images_per_second"]
        parts += [
            _line(at, y(rate["min"]), at, y(rate["max"]), _MEASURED),
            f'<circle cx="{at:.1f}" cy="{y(rate["mean"]):.1f}" r="4" fill="{_MEASURED}"/>',
            _text(at + 7, y(rate["mean"]) + 17, f"{each['efficiency']:.0%}", "start", f'fill="{_MEASURED}"'),
            _text(at, _BOTTOM + 22, str(each["ranks"])),
        ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="13">', *parts, "</svg>\n"])
