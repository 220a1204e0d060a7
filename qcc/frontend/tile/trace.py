"""Records a tile kernel's nodes and open loops while it is being traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from qcc.frontend.graph import RECORDER, Node, at_user_line, loop_variable, recording
from qcc.support.errors import InvalidTile
from qcc.symbolic.expr import Expr, Var, product
from qcc.symbolic.indexing import unflatten


@dataclass(eq=False)
class Scope:
    """A loop or a `when` that is being traced, or the kernel itself."""

    count: Expr
    nodes: list[Node] = field(default_factory=list[Node])
    is_conditional: bool = False


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    """Yields these nodes in order, and after each loop those in its body."""
    for node in nodes:
        yield node
        yield from walk(node.body)


class Trace:
    def __init__(self, grid: Sequence[Expr], has_run_time_shapes: bool = False):
        self.has_run_time_shapes = has_run_time_shapes
        """Whether a tile's size may be an index, as in `qcc.library`."""
        self.grid = grid
        """The number of blocks along each axis. The first varies fastest."""
        self.scopes = [Scope(product(grid))]
        task = Expr.of(loop_variable(0, product(grid)))
        self.block = unflatten(task, grid[::-1])[::-1]
        """The block's number along each axis."""
        self.usable: set[Node] = set()
        """The tiles that still have a value."""
        self.defined_before: dict[tuple[int, ...], set[str]] = {}
        """The variables that existed before the `when` at each place, in its first trace."""
        self.abandoned: tuple[str, int] | None = None
        """The file and line of a loop whose body was left early, if there is one."""

    @staticmethod
    def current(what: str) -> Trace:
        if not isinstance(trace := RECORDER.get(), Trace):
            raise InvalidTile(f"tile.{what} works only inside a kernel, under @tile.jit")
        return trace

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with recording(self):
            returned = function(*arguments)
        with at_user_line():
            self.check_loops()
        return returned

    @property
    def place(self) -> tuple[int, ...]:
        """Where the next node will be. Both traces of a loop's body agree on that."""
        return tuple(len(scope.nodes) for scope in self.scopes)

    def loaded_variable(self, count: int) -> Var:
        """Returns a variable for the index that the next node loads, named by depth and place."""
        return Var("loaded", f"{len(self.scopes) - 1}.{self.place[-1]}", Expr.of(count))

    def is_in_scope(self, var: Var) -> bool:
        return var.kind == "size" or int(str(var.key).partition(".")[0]) < len(self.scopes)

    def __call__(self, node: Node) -> None:
        """Record a node. One that depends only on constants belongs to no scope."""
        self.check_loops()
        if any(operand.location and operand not in self.usable for operand in node.operands):
            raise InvalidTile(
                "this tile has no value here: it was made inside a tile.range or a tile.when that "
                "has ended, or by another kernel. A loop keeps a variable's value only if each "
                "iteration computes it from the one before, as in `total = total + x`. A tile.when "
                "keeps it only if the variable held a tile of that shape and dtype before"
            )
        if node.location and node.op in ("matmul", "einsum", "conv", "scaled_matmul"):
            raise InvalidTile("tiles are multiplied with `@`, tile.matmul or tile.dot")
        if node.location and node.op != "carried":
            self.scopes[-1].nodes.append(node)
            self.usable.add(node)

    def check_loops(self) -> None:
        if self.abandoned:
            raise InvalidTile(
                "the tile.range loop at {}:{} was left by `break` or `return`; it must run to its "
                "end".format(*self.abandoned)
            )
