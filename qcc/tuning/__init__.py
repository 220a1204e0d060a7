"""`qcc.tune`: looks for a faster schedule by measuring."""

from collections.abc import Mapping
from typing import Any

from qcc import driver
from qcc.core import files
from qcc.core.schedule import Schedule
from qcc.program import Program
from qcc.targets import UNSPECIFIED


def tune(
    source: Any,
    *inputs: Any,
    sizes: Mapping[str, int] | None = None,
    budget: float = 30.0,
    target: str = UNSPECIFIED,
    threads: int | None = None,
    schedule: Schedule | files.PathLike | None = None,
    activation_scales: str | None = None,
) -> Schedule:
    """The fastest schedule found in about `budget` seconds, at these run-time sizes.

    `source` may be a program. The other arguments are those of `qcc.compile`, and `schedule` is
    where the search starts. Only a candidate that gives the same bits as the start can win.
    """
    from qcc.tuning.search import search

    if isinstance(source, Program) and not inputs and activation_scales is None:
        recipe = driver.overridden(source._recipe, target, schedule)  # pyright: ignore[reportPrivateUsage]
    else:
        recipe = driver.recipe(source, inputs, target, schedule, activation_scales)
    return search(recipe, sizes, budget, threads).schedule
