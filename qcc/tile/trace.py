"""Records a tile kernel's nodes and open loops while it is being traced."""

from __future__ import annotations

from dataclasses import dataclass, field

from qcc.frontend.graph import RECORDER, Node
from qcc.support.errors import InvalidTile
from qcc.symbolic.expr import Expr


@dataclass(eq=False)
class Scope:
    """A loop that is being traced, or the kernel itself."""

    count: Expr
    nodes: list[Node] = field(default_factory=list[Node])


class Trace:
    def __init__(self, blocks: Expr):
        self.scopes = [Scope(blocks)]
        self.usable: set[Node] = set()
        """The tiles that still have a value."""
        self.abandoned: tuple[str, int] | None = None
        """The file and line of a loop whose body was left early, if there is one."""

    @staticmethod
    def current(what: str) -> Trace:
        if not isinstance(trace := RECORDER.get(), Trace):
            raise InvalidTile(f"tile.{what} works only inside a kernel, under @tile.jit")
        return trace

    def __call__(self, node: Node) -> None:
        """Record a node. One that depends only on constants belongs to no scope."""
        self.check_loops()
        if any(operand.location and operand not in self.usable for operand in node.operands):
            raise InvalidTile(
                "this tile has no value here: it was made inside a tile.range loop that has ended, "
                "or by another kernel. A loop keeps a variable's value only if each iteration "
                "computes it from the one before, as in `total = total + x`"
            )
        if node.location and node.op in ("matmul", "einsum"):
            raise InvalidTile("tiles are multiplied with `@` or tile.matmul")
        if node.location and node.op != "carried":
            self.scopes[-1].nodes.append(node)
            self.usable.add(node)

    def check_loops(self) -> None:
        if self.abandoned:
            raise InvalidTile(
                "the tile.range loop at {}:{} was left by `break` or `return`; it must run to its "
                "end".format(*self.abandoned)
            )
