"""Writes the text of `qcc bench`: where the time goes, and then each kernel against its limit."""

from collections.abc import Sequence

from qcc import targets
from qcc.inspection.bench import Report, Row
from qcc.inspection.explain import amount
from qcc.inspection.titles import for_any_layer

_MOST_PARTS, _MOST_KERNELS = 10, 12
_SMALLEST_SHARE = 0.005


def table(report: Report, every_kernel: bool = False) -> str:
    rows = sorted(report.kernels, key=lambda row: -row.seconds)
    shown = rows if every_kernel else rows[:_MOST_KERNELS]
    lines = [*_shares(rows), "", *_kernels(shown)]
    if len(shown) < len(rows):
        lines.append(f"and {len(rows) - len(shown)} faster kernels, which --all lists")
    return "\n".join([*lines, "", *_totals(report)]) + "\n"


def _seconds(rows: Sequence[Row]) -> float:
    return sum(row.seconds for row in rows)


def _shares(rows: Sequence[Row]) -> list[str]:
    """Sums the kernels of one name and line, in every layer."""
    parts: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        source = "" if row.name and row.source.endswith("'") else row.source  # an ONNX node's name
        parts.setdefault((for_any_layer(row.name), source), []).append(row)
    whole = _seconds(rows) or 1.0

    def cells(own: Sequence[Row], name: str, source: str) -> list[str]:
        share, launches = _seconds(own) / whole, sum(row.launches for row in own)
        return [f"{share:.1%}", f"{1e6 * _seconds(own):.1f}", str(launches), name, source]

    ranked = sorted(parts.items(), key=lambda part: -_seconds(part[1]))
    count = sum(_seconds(own) >= _SMALLEST_SHARE * whole for _, own in ranked[:_MOST_PARTS])
    lines = [["Share", "Time, us", "Launches", "Name", "From"]]
    for (general, source), own in ranked[:count]:
        is_one_name = len({row.name for row in own}) == 1
        lines.append(cells(own, (own[0].name if is_one_name else general) or "-", source))
    if rest := [row for _, own in ranked[count:] for row in own]:
        lines.append(cells(rest, "the rest", ""))
    return _aligned(lines, ">>><<")


def _kernels(rows: Sequence[Row]) -> list[str]:
    lines = [["Time, us", "GOPS", "GB/s", "Of the limit", "Kernel", "Variant", "Name"]]
    for row in rows:
        has_rates = row.is_counted and row.seconds > 0
        counts = row.operations, row.bytes
        rates = (f"{1e-9 * count / row.seconds:.1f}" if has_rates else "-" for count in counts)
        time = f"{1e6 * row.seconds:.1f}"
        lines.append([time, *rates, _of_the_limit(row), row.kernel, row.variant, row.name])
    return _aligned(lines, ">>><<<<")


def _of_the_limit(row: Row) -> str:
    if not row.launches:
        return "not launched"
    if not row.is_counted:
        return "data decides its work"
    if row.bound == "memory" and row.share_of_limit > 1:
        return "in a nearer cache"
    limit = row.instruction if row.bound == "arithmetic" else "memory"
    return f"{row.share_of_limit:.0%} of {limit}"


def _aligned(lines: Sequence[Sequence[str]], sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    forms = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return ["  ".join(map(format, line, forms)).rstrip() for line in lines]


def _totals(report: Report) -> list[str]:
    sizes = "".join(f", {name} = {size}" for name, size in report.sizes.items())
    call = f"One call: {1e6 * report.seconds:.1f} us on {report.target}"
    peaks = [f"{name} {amount(n, 'ops')}/s" for name, n in report.operations_per_second.items()]
    bandwidth = f"{1e-9 * report.bytes_per_second:.1f} GB/s"
    if targets.find(report.target).is_gpu:
        return [call + sizes, f"The GPU copies {bandwidth}"]
    limits = f"One core's limits: {', '.join(peaks)}, reading {bandwidth}"
    return [f"{call}, threads = {report.threads}{sizes}", limits]
