"""Builds a self-contained page that steps through the passes, from the template `page.html`."""

import json
import re
import sys
import time
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

from qcc.compiler.machine_code import MachineCode
from qcc.compiler.recipe import Recipe
from qcc.dialects import module, text
from qcc.inspection import drawings
from qcc.inspection.highlight import TOKENS
from qcc.inspection.kernels import describe
from qcc.passes import PASSES
from qcc.support import garbage, progress
from qcc.support.errors import InvalidValue


def purpose(name: str) -> str:
    return (sys.modules[PASSES[name].__module__].__doc__ or "\n").splitlines()[0]


@garbage.seldom_collected()
def page(recipe: Recipe) -> str:
    pipeline, lines, stages = recipe.pipeline, dict[str, int](), list[dict[str, Any]]()

    def add(name: str, summary: str, seconds: float | None, content: str) -> None:
        """Records a stage. Most lines outlive several passes, so each is stored once."""
        numbers = [lines.setdefault(line, len(lines)) for line in content.splitlines()]
        stages.append({"name": name, "purpose": summary, "seconds": seconds, "lines": numbers})

    add(
        module.stage(pipeline.source),
        "What the compiler was given.",
        None,
        text.show(pipeline.source),
    )
    start, program = time.perf_counter(), pipeline.source
    with progress.bar("qcc: printing stages") as show:
        for program in pipeline.stages(pipeline.passes, False):
            name = module.stage(program)
            add(name, purpose(name), time.perf_counter() - start, text.show(program))
            show(len(stages) / (len(pipeline.passes) + 1), name)
            start = time.perf_counter()
    code = MachineCode(pipeline, program)
    add("llvm", "The last stage, as LLVM IR.", None, code.llvm_ir)
    add("assembly", "What LLVM makes of that.", None, code.assembly)

    drawing = ""
    with suppress(InvalidValue):  # IR that is already tiled has no graph
        drawing = drawings.kernel_graph(describe(pipeline))
    data = {"lines": list(lines), "stages": stages, "tokens": {k: v[0] for k, v in TOKENS.items()}}
    blanks = {
        "TITLE": escape(f"{code.name} for {pipeline.target.name}"),
        "DRAWING": drawing,
        "DATA": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    frame = (Path(__file__).parent / "page.html").read_text(encoding="utf-8")
    return re.sub(r"\{\{(\w+)}}", lambda blank: blanks[blank[1]], frame)
