"""Draws the roofline and the graph of kernels, as SVG."""

import math
from collections import Counter
from collections.abc import Sequence
from html import escape

from qcc.inspection.bench import Report
from qcc.inspection.kernels import Buffer, Kernel

_INK, _FAINT, _PRODUCT, _PLAIN = "#1f2933", "#cbd2d9", "#2563eb", "#7b8794"


def _svg(width: float, height: float, parts: Sequence[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'font-family="sans-serif" font-size="12" fill="{_INK}">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>\n'
    )


def _text(x: float, y: float, text: str, anchor: str = "start", extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {extra}>{escape(text)}</text>'


def _line(points: Sequence[tuple[float, float]], colour: str) -> str:
    listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{listed}" fill="none" stroke="{colour}"/>'


def roofline(report: Report) -> str:
    """Draws the roofline on logarithmic axes. A dot's area is its kernel's share of the time."""
    rows = [r for r in report.kernels if r.is_counted and r.operations and r.bytes and r.seconds]
    peaks = {name: 1e-9 * n * report.threads for name, n in report.operations_per_second.items()}
    slope = 1e-9 * report.bytes_per_second * report.threads
    dots = [(row.operations / row.bytes, 1e-9 * row.operations / row.seconds) for row in rows]
    corners = [(1.0, slope), *((peak / slope, peak) for peak in peaks.values())]
    left, bottom = (math.floor(math.log10(min(v))) for v in zip(*dots, *corners, strict=True))
    right, top = (math.floor(math.log10(max(v))) + 1 for v in zip(*dots, *corners, strict=True))

    def at(x: float, y: float) -> tuple[float, float]:
        across = (math.log10(x) - left) / (right - left)
        up = (math.log10(y) - bottom) / (top - bottom)
        return 60 + 640 * across, 400 - 370 * up

    parts = [_text(380, 440, "Operations per byte", "middle"), _text(10, 18, "GOPS")]
    for power in range(left, right + 1):
        x = at(10**power, 1)[0]
        parts += [_line([(x, 30), (x, 400)], _FAINT), _text(x, 418, f"{10**power:g}", "middle")]
    for power in range(bottom, top + 1):
        y = at(1, 10**power)[1]
        parts += [_line([(60, y), (700, y)], _FAINT), _text(54, y + 4, f"{10**power:g}", "end")]
    start = max(10**left, 10**bottom / slope)
    for name, peak in peaks.items():
        roof = [at(start, start * slope), at(peak / slope, peak), at(10**right, peak)]
        parts += [_line(roof, _INK), _text(696, roof[-1][1] - 5, name, "end")]
    whole, labels = sum(row.seconds for row in rows), list[tuple[float, float]]()
    for row, dot in zip(rows, dots, strict=True):
        (x, y), radius = at(*dot), 3 + 9 * math.sqrt(row.seconds / whole)
        parts.append(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}" fill="{_PRODUCT}" opacity="0.7">'
            f"<title>{escape(row.name or row.kernel)}</title></circle>"
        )
        if row.seconds > 0.1 * whole:
            below = y + radius + 13
            while any(abs(x - a) < 90 and abs(below - b) < 14 for a, b in labels):
                below += 14
            labels.append((x, below))
            parts += [
                _line([(x, y + radius), (x, below - 11)], _FAINT),
                _text(x, below, row.name or row.kernel, "middle"),
            ]
    return _svg(730, 450, parts)


def _edge(source: tuple[int, int], reader: tuple[int, int]) -> str:
    """Draws an edge. One that skips levels curves right of the boxes, wider if it is longer."""
    (start, above), (end, level) = source, reader
    top, bottom = 52 + 66 * above, 10 + 66 * level
    path = f"M{start},{top} C{start},{top + 12} {end},{bottom - 12} {end},{bottom}"
    if level - above > 1:
        far = max(start, end) + 125 + 25 * math.log2(level - above)
        bend = f"C{far:.0f},{top} {far:.0f},{bottom}"
        path = f"M{start + 115},{top - 14} {bend} {end + 115},{bottom + 14}"
    return f'<path d="{path}" fill="none" stroke="{_PLAIN}" opacity="0.6"/>'


def kernel_graph(kernels: Sequence[Kernel]) -> str:
    """Draws each kernel below all that it reads from. Kernels with contractions are blue."""
    places: dict[Buffer, tuple[int, int]] = {}
    taken, edges, boxes = Counter[int](), list[str](), list[str]()

    def box(level: int, title: str, note: str, colour: str) -> tuple[int, int]:
        x, y = 10 + 250 * taken[level], 10 + 66 * level
        taken[level] += 1
        boxes.append(
            f'<g><title>{escape(note)}</title><rect x="{x}" y="{y}" width="230" height="42" rx="6" '
            f'fill="white" stroke="{colour}" stroke-width="1.5"/>'
            + _text(x + 10, y + 17, title[:30], extra='font-weight="bold"')
            + f"{_text(x + 10, y + 34, note if len(note) < 37 else f'{note[:35]}…')}</g>"
        )
        return x + 115, level

    for item in kernels:
        for buffer in (b for b in item.reads if b.home == "input" and b not in places):
            shape = ", ".join(map(str, buffer.memory.shape))
            places[buffer] = box(0, buffer.name, f"{buffer.memory.dtype}[{shape}]", _FAINT)
        sources = {places[buffer] for buffer in item.reads if buffer in places}
        level = 1 + max((above for _, above in sources), default=0)
        functions = dict.fromkeys(name for stage in item.stages for name in stage.functions)
        place = box(
            level,
            (item.title or item.label)[-30:],
            ", ".join(functions),
            _PLAIN if item.products == 0 else _PRODUCT,
        )
        places |= dict.fromkeys(item.writes, place)
        edges += [_edge(source, place) for source in sorted(sources)]
    return _svg(250 * max(taken.values(), default=1) + 160, 66 * (len(taken) + 1), edges + boxes)
