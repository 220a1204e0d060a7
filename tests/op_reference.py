"""Writes docs/ops.md, and the operators of docs/onnx.md: `python -m tests.op_reference`."""

import inspect
import re
from pathlib import Path

from qcc.dialects.pointwise import ApplyOp
from qcc.dialects.text import DIALECTS
from qcc.frontend.onnx.operators import OPERATORS
from qcc.symbolic.functions import FUNCTIONS

PAGE = Path(__file__).parent.parent / "docs/ops.md"
INTRODUCTION = """# Op reference

`python -m tests.op_reference` makes this page from the definitions. [The IR](ir.md) explains types,
subscripts and layouts.

## Pointwise ops

Each dialect has these on its own values: tensors, which broadcast, or scalars; tiles; and vectors.
Operands have one element type. `expand-math` removes the second group, which `vec` lacks.
"""


def pointwise(primitive):
    return " ".join(f"`{f.name}`" for f in FUNCTIONS.values() if f.primitive == primitive)


def entry(op):
    """A docstring's prose, and then its examples."""
    prose, code = [], []
    for line in filter(None, inspect.cleandoc(op.__doc__).splitlines()):
        is_code = re.match(r"%\w+ = |(qcc|tile|vec)\.\w+ |  |}$", line)
        (code if is_code else prose).append(line)
    example = "".join(f"\n  {line}" for line in ["```mlir", *code, "```"]) if code else ""
    return f"- **`{op.name}`** {' '.join(prose)}{example}"


def reference():
    parts = [INTRODUCTION, f"- {pointwise(True)}\n- {pointwise(False)}\n"]
    seen = set()
    for dialect in DIALECTS:
        ops = [op for op in dialect.operations if not issubclass(op, ApplyOp)]
        entries = [entry(op) for op in ops if op.__doc__ not in seen]
        seen |= {op.__doc__ for op in ops}
        parts += [f"## `{dialect.name}`\n", "\n".join(entries) + "\n"]
    return "\n".join(parts)


def with_operators(page):
    """Puts a row for each module of ONNX operators in a page's table."""
    rows = {}
    for name, function in sorted(OPERATORS.items(), key=lambda item: ("." in item[0], item[0])):
        heading = inspect.getmodule(function).__doc__.partition(":")[0]
        rows.setdefault(heading, []).append(name.replace("com.microsoft.", "ms."))
    table = "".join(f"| {key} | `{'` `'.join(rows[key])}` |\n" for key in sorted(rows))
    return re.sub(r"(?<=\| Group \| Operators \|\n\|---\|---\|\n)(\|.*\n)*", table, page)


if __name__ == "__main__":
    PAGE.write_text(reference())
    (onnx := PAGE.with_name("onnx.md")).write_text(with_operators(onnx.read_text()))
