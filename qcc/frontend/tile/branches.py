"""`tile.when`: code that runs only if a condition on indices holds.

It is a loop of one trip or none. So a variable that it assigns a new tile is loop-carried, and
keeps its old tile if the body does not run.
"""

import sys
from typing import Any, NoReturn

from qcc.frontend.graph import Node, at_user_line
from qcc.frontend.tile import indices
from qcc.frontend.tile.jumps import has_jumped
from qcc.frontend.tile.trace import Scope, Trace, walk
from qcc.frontend.tile.variables import Snapshot, changes, snapshot
from qcc.support.errors import InvalidTile
from qcc.symbolic.dtypes import BOOL
from qcc.symbolic.expr import Expr, maximum, minimum


@at_user_line()
def when(condition: Any) -> "_When":
    """Runs the body of a `with` only if a comparison of indices holds."""
    trace = Trace.current("when")
    margin = indices.checked(indices.margin_of(condition), "a condition", trace)
    return _When(trace, minimum(maximum(margin + 1, 0), 1))


class _When:
    def __init__(self, trace: Trace, trips: Expr):
        self.trace, self.trips = trace, trips

    @at_user_line()
    def __bool__(self) -> NoReturn:
        raise InvalidTile("tile.when goes in a `with`, not in an `if`")

    def __enter__(self) -> None:
        self.frame = sys._getframe(1)  # pyright: ignore[reportPrivateUsage]
        self.entered_at = self.frame.f_lasti
        self.before = snapshot(self.frame)
        self.trace.scopes.append(Scope(self.trips, is_conditional=True))

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            with at_user_line():
                if has_jumped(self.frame, self.entered_at):  # while tracing, whatever the condition
                    raise InvalidTile(
                        "the body of a tile.when cannot be left by `return`, `break` or "
                        "`continue`; put the code that follows under the opposite condition"
                    )
                self.trace.check_loops()
                self._finish(snapshot(self.frame))

    def _finish(self, after: Snapshot) -> None:
        trace = self.trace
        body = trace.scopes.pop().nodes
        made = list(walk(body))
        changed = changes(self.before, after, trace)
        # A temporary that a loop's first trace has left behind is nothing for its second to keep.
        names = trace.defined_before.setdefault(trace.place, set(self.before))
        starts = _starts({n: pair for n, pair in changed.items() if n in names}, set(made), trace)
        carried = [Node("carried", (), n.dtype, n.shape, location=n.location) for n in starts]
        # Reading the carried tile, rather than its start, lets the body update it in place.
        pairs = zip(starts.values(), carried, strict=True)
        renamed = {old: new for old, new in pairs if _can_stand_for(new, old)}
        for node in made:
            node.operands = tuple(renamed.get(operand, operand) for operand in node.operands)
        fields = {"count": self.trips, "depth": len(trace.scopes), "body": body}
        fields |= {"carried": carried, "following": list(starts)}
        Node("loop", tuple(starts.values()), BOOL, (), fields, location="UB")
        trace.usable -= set(made) - set(starts)


def _can_stand_for(new: Node, old: Node) -> bool:
    return old.location == new.location or (old.location, new.location) == ("UB", "L0C")


def _starts(changed: dict[str, tuple[Any, Any]], made: set[Node], trace: Trace) -> dict[Node, Node]:
    """Maps each new tile that outlives the body to the old one that it replaces."""
    replaced: dict[Node, list[Any]] = {}
    for name, (old, new) in changed.items():
        if not isinstance(new, Node) or new not in made:
            raise InvalidTile(
                f"`{name}` is set inside this tile.when, which may not run; only a tile that is "
                "computed there can replace another, so give the new value a name of its own"
            )
        replaced.setdefault(new, []).append(old)
    return {
        new: old
        for new, (old, *others) in replaced.items()
        if old in trace.usable
        and (old.dtype, old.shape) == (new.dtype, new.shape)
        and all(other is old for other in others)
    }
