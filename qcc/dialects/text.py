"""Prints and parses whole modules."""

from __future__ import annotations

import io
import re
import traceback
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects import builtin, func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Dialect, Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError

from qcc.dialects import control, fields, graph, kernel, language, plan, roles, tile, types, vec
from qcc.dialects.locations import location, name_of, source_of
from qcc.dialects.pointwise import FAMILIES
from qcc.support import files, migrations
from qcc.support.errors import Error, InvalidIR, reporting_bugs
from qcc.support.names import without_folder
from qcc.symbolic.constants import Constant

_QCC_OPS = [*graph.OPS, *control.OPS, *kernel.OPS, *FAMILIES["qcc"].ops]
DIALECTS = (
    Dialect("qcc", [*_QCC_OPS], [types.TensorType, *fields.FIELDS]),
    Dialect(
        "tile",
        [*language.OPS, *tile.OPS, *FAMILIES["tile"].ops],
        [types.BufferType, types.TileType],
    ),
    Dialect("vec", [*vec.OPS, *roles.OPS, *FAMILIES["vec"].ops], []),
    Dialect("plan", [*plan.OPS], []),
)


@cache
def context() -> Context:
    loaded = Context()
    for dialect in (builtin.Builtin, func.Func, scf.Scf, *DIALECTS):
        loaded.load_dialect(dialect)
    return loaded


def origins(module: ModuleOp) -> list[tuple[str, int, str] | None]:
    """Returns each op's source line and name, which the printed IR leaves out. It is for storing,
    so it does not name the author's folders."""
    sources = ((source_of(op), name_of(op)) for op in module.walk())
    return [at and (without_folder(at[0]), at[1], name) for at, name in sources]


def set_origins(module: ModuleOp, places: Sequence[tuple[str, int, str] | None]) -> None:
    for op, place in zip(module.walk(), places, strict=False):
        op.location = location(*place) if place else builtin.UnknownLoc()


class _LocatingParser(Parser):
    """Records each op's line, for the verifier's messages."""

    _position, _line = 0, 1

    def parse_operation(self) -> Operation:
        self._line += str(self.lexer.input.content).count("\n", self._position, self.pos)
        self._position, line = self.pos, self._line
        op = super().parse_operation()
        op.location = location(self.lexer.input.name, line)
        return op

    @property
    def place(self) -> str:
        return f"{self.lexer.input.name}:{self._line}"


_QUOTES = re.compile(r'//.*|"(?:[^"\\\n\v\f]|\\["nt\\]|\\[0-9A-Fa-f]{2})*+"|"')


def _check_strings(text: str, name: str) -> None:
    """Refuses an unterminated string, on which xDSL's lexer would take exponential time."""
    for found in (found for found in _QUOTES.finditer(text) if found[0] == '"'):
        line = text.count("\n", 0, found.start()) + 1
        raise InvalidIR(f"{name}:{line}: a string does not end on its line, or has a bad escape")


def _is_raised_by_qcc(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("qcc.")


@reporting_bugs("the parser")
def parse(text: str, name: str = "<ir>") -> ModuleOp:
    """Parse, without verifying. Large constants are looked for beside the file `name`."""
    _check_strings(text, name)
    text = migrations.module_text(text)
    parser = None
    try:
        parser = _LocatingParser(context(), text, name)
        module = parser.parse_module()
    except ParseError as error:
        where = error.span.get_location()
        line = "".join(text.splitlines()[where.line - 1 : where.line]).strip()[:160]
        raise InvalidIR(f"{name}:{where.line}:{where.col + 1}: {error.msg}\n  {line}") from None
    except Error:
        raise
    except (DiagnosticException, ValueError, LookupError, AssertionError, RecursionError) as error:
        # xDSL raises these on some malformed text. From qcc's own code, they are bugs.
        if _is_raised_by_qcc(error) and not isinstance(error, RecursionError):
            raise
        raise InvalidIR(f"{parser.place if parser else name}: cannot parse: {error!r}") from None
    module.location = location(name, 1)
    return module


def load(path: Path) -> ModuleOp:
    return parse(files.read_text(path), str(path))


def show(op: Operation) -> str:
    stream = io.StringIO()
    Printer(stream).print_op(op)
    return stream.getvalue() + "\n"


def large_constants(module: ModuleOp) -> list[Constant]:
    """Returns the constants that the module's text refers to by file name."""
    constants = (op.elements.data for op in module.walk() if isinstance(op, graph.ConstantOp))
    return [constant for constant in constants if constant.size > fields.INLINE_ELEMENTS]


def save(module: ModuleOp, path: Path, saved: set[str] | None = None) -> None:
    """Write the text, and beside it the large constants whose names are not yet in `saved`."""
    saved = set() if saved is None else saved
    for constant in large_constants(module):
        if constant.name not in saved:
            constant.save(path.parent)
            saved.add(constant.name)
    files.write(path, show(module))
