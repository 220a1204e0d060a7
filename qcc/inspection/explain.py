"""Writes the text of `explain`: a description of each of a program's kernels."""

import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qcc.compiler.pass_manager import Pipeline, settings_for
from qcc.dialects import module
from qcc.inspection.kernels import Buffer, Kernel, Stage, describe
from qcc.passes.analysis.cycles import Prediction, predict
from qcc.passes.graph import approximation
from qcc.runtime import abi
from qcc.symbolic.expr import Call, Expr, Factor, size
from qcc.symbolic.schedule import Options

_WIDTH = 100
_THREADS = str(abi.THREADS.key)


def explain(pipeline: Pipeline, sizes: Mapping[str, int]) -> str:
    found, writer = describe(pipeline), _Writer(sizes)
    name, signature = module.entry(pipeline.source).sym_name.data, module.signature(pipeline.source)
    count = f"{len(found)} kernel{'s' * (len(found) != 1)}"
    lines = [f"{name}{signature}", f"{count} for {pipeline.target.name}"]
    if (launches := sum(item.count for item in found)) > len(found):
        lines[-1] += f", in {launches} launches"
    lines[-1] += "".join(f", {key} = {value}" for key, value in sizes.items())
    lines += _methods(pipeline)
    firsts: dict[object, str] = {}
    for item in found:
        form = tuple(replace(stage, label="", origins=(), stopped="") for stage in item.stages)
        form = form, *(buffer.memory for buffer in (*item.reads, *item.writes))
        if (first := firsts.setdefault(form, item.label)) == item.label or item.local:
            heading, *rows = writer.kernel(item)
            lines += ["", _titled(item, heading), *rows]
        else:
            origins = [origin for stage in item.stages for origin in stage.origins]
            lines += [
                "",
                _titled(item, f"{item.label}: as {first}, on other tensors"),
                *_row("from", short_sources(origins)),
                *_runs(item),
            ]
    return "\n".join(lines) + "\n"


def _titled(kernel: Kernel, heading: str) -> str:
    return f"{kernel.title} | {heading}" if kernel.title else heading


def _methods(pipeline: Pipeline) -> list[str]:
    """Lists what `precision=` and `weights=` have made of each product."""
    if pipeline.is_lowered or not approximation.has_options(pipeline.source):
        return []
    choices = approximation.choose(pipeline.after("canonicalize"), settings_for(pipeline.target))
    return ["", "products"] * bool(choices) + [f"  {c.title}: {c.summary}" for c in choices]


def _row(title: str, text: str, indent: int = 1) -> list[str]:
    start = "  " * indent + f"{title:9}"
    wrapper = textwrap.TextWrapper(
        _WIDTH, start, " " * len(start), break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(text)


def _runs(kernel: Kernel) -> list[str]:
    if kernel.is_invariant:
        return _row("runs", "once, since no trip of its loop changes it")
    if kernel.count > 1:
        return _row("runs", f"{kernel.count} times, once in each call of its layer")
    return _row("runs", kernel.when)


def short_sources(places: Sequence[str]) -> str:
    """Lists source locations briefly: ONNX nodes without their file, which is the same for all, and
    other files without their folder."""
    short = (re.sub(r".*: node (.*)", r"\1", place) for place in places)
    return ", ".join(dict.fromkeys(p if p.endswith("'") else os.path.basename(p) for p in short))


def amount(number: float, unit: str) -> str:
    step = 1024 if unit == "B" else 1000
    for prefix in ("", "K", "M", "G", "T"):
        if number < step or prefix == "T":
            return f"{number:.4g} {prefix}{'i' * bool(prefix and unit == 'B')}{unit}"
        number /= step
    raise AssertionError


def _readable(factor: Factor) -> Expr:
    """Shows a chain's rows per task as `task_rows`, since the formula for it says little."""
    shared = isinstance(factor, Call) and factor.op == "floordiv" and factor.right.constant is None
    return size("task_rows") if shared else Expr.of(factor)


@dataclass(frozen=True)
class _Writer:
    sizes: Mapping[str, int]

    def value(self, value: Expr) -> Expr:
        known = value.substitute({size(n).variables[0]: Expr.of(v) for n, v in self.sizes.items()})
        return known.rebuild(_readable)

    def amount(self, value: Expr, unit: str) -> str:
        number = self.value(value).constant
        return f"{self.value(value)} {unit}" if number is None else amount(number, unit)

    def buffer(self, buffer: Buffer) -> str:
        memory = buffer.memory
        shape = ", ".join(str(self.value(extent)) for extent in memory.shape)
        home = buffer.home + ", packed" * bool(memory.storage and memory.storage.block)
        return f"{buffer.name}: {memory.dtype}[{shape}], {home}, {self.amount(memory.bytes, 'B')}"

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        if chained := [stage.label for stage in kernel.stages] != [kernel.label]:
            yield f"{kernel.label}: {len(kernel.stages)} stages, whose results stay in their task"
        for stage in kernel.stages:
            yield from self.stage(stage, 1 + chained)
        yield from _runs(kernel)
        for title, buffers in (("reads", kernel.reads), ("writes", kernel.writes)):
            for number, buffer in enumerate(buffers):
                yield from _row(title * (not number), self.buffer(buffer))
        local = [(variant, buffer) for variant, some in kernel.local.items() for buffer in some]
        for number, (variant, buffer) in enumerate(local):
            text = self.buffer(buffer) + f", in {variant}" * bool(variant)
            yield from _row("local" * (not number), text)
        work = [f"{self.amount(kernel.products, 'ops')} in contractions"] * (kernel.products != 0)
        work += [
            f"{self.amount(kernel.others, 'ops')} elsewhere"
            if work
            else self.amount(kernel.others, "ops")
        ]
        work.append(f"{self.amount(kernel.moved, 'B')} of memory traffic")
        yield from _row("work", "at most " * (not kernel.is_counted) + ", ".join(work))
        if times := self.predictions(kernel):
            yield from _row("time", _time(times, kernel.stages[0]))
        if kernel.widens:
            yield from _row("note", _FLOAT64)

    def predictions(self, kernel: Kernel) -> list[tuple[Prediction, int]]:
        """Returns each stage's time and count, or nothing if a size is not known."""
        found: list[tuple[Prediction, int]] = []
        for stage in kernel.stages:
            runs, *sizes = (self.number(e) for e in (stage.runs, *stage.extents, *stage.k_sizes))
            if stage.problem is None or runs is None or None in sizes:
                return []
            batch, rows, columns, *k_sizes = (Expr.of(size or 0) for size in sizes)
            problem = replace(
                stage.problem, batch=batch, rows=rows, columns=columns, k_sizes=tuple(k_sizes)
            )
            options = next(
                o
                for _, o in stage.variants
                if o.max_rows is None or rows.offset <= o.max_rows or o is stage.variants[-1][1]
            )
            found.append((predict(problem, options), runs * all(sizes)))
        return found

    def number(self, value: Expr) -> int | None:
        names = {str(var.key) for var in value.variables}
        return value.at({**self.sizes, _THREADS: 1}) if names <= {*self.sizes, _THREADS} else None

    def stage(self, stage: Stage, indent: int) -> Iterator[str]:
        extents = [self.value(extent) for extent in stage.extents]
        shape = " x ".join(
            f"({e})" if " " in str(e) else str(e) for e in extents[extents[0] == 1 :]
        )
        k_sizes = "".join(f", K = {self.value(size)}" for size in stage.k_sizes)
        yield f"{'  ' * (indent - 1)}{stage.label}: {shape}{k_sizes}"
        yield from _row("fuses", ", ".join(stage.functions) or "a copy", indent)
        yield from _row("from", short_sources(stage.origins), indent)
        yield from _row("boundary", stage.stopped, indent)
        if stage.key:  # on one line, to be copied
            yield f"{'  ' * indent}{'key':9}{stage.key}"
        for name, options in stage.variants:
            yield from _row(name if stage.variants[1:] else "schedule", _schedule(options), indent)


_FLOAT64 = (
    "it computes in float64, which is slow. An int32 tensor times a float32 one does, so cast it "
    "to float32 first. So do long sums, and powers"
)


def _time(parts: Sequence[tuple[Prediction, int]], stage: Stage) -> str:
    assert stage.problem is not None
    rate, names = (
        stage.problem.target.core.gigahertz,
        ["multiplying", "other work", "L2", "L3", "memory"],
    )
    cycles, *busy = sum(
        count * np.array([p.cycles, p.multiplying, p.other, *p.transfers]) for p, count in parts
    )  # pyright: ignore
    shares = (
        f"{name} {own / cycles:.0%}"
        for name, own in zip(names, busy, strict=True)
        if own > cycles / 200
    )
    return ", ".join(
        [f"about {float(f'{cycles / rate / 1000:.2g}'):g} us on one core at {rate:g} GHz", *shares]
    )


def _schedule(options: Options) -> str:
    def show(value: object) -> str:
        if not isinstance(value, list):
            return str(value)
        return ("x" if isinstance(value[0], int) else "+").join(map(str, value))

    given = options.as_dict()
    parts = [f"up to {given.pop('max_rows')} rows"] if "max_rows" in given else []
    parts += [f"instruction {given.pop('atom')}"] if "atom" in given else []
    return ", ".join([*parts, *(f"{key} {show(value)}" for key, value in given.items())])
