"""`qcc.tune`: looks for a faster schedule by measuring."""

from collections.abc import Mapping
from typing import Any

from qcc.api import driver
from qcc.api.program import Program
from qcc.frontend.import_options import ImportOptions
from qcc.support import files
from qcc.symbolic.precision import DEFAULT_LEVEL
from qcc.symbolic.schedule import Schedule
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
    precision: str = DEFAULT_LEVEL,
    weights: str | Mapping[str, str | None] | None = None,
) -> Schedule:
    """Returns the fastest schedule found in about `budget` seconds, at these run-time sizes.

    `source` may be a program. The other arguments are those of `qcc.compile`, and `schedule` is
    where the search starts. Only a candidate that gives the same bits as the start can win.
    """
    from qcc.api.tuning.search import search

    allowed = driver.checked_precision(precision, weights)
    if isinstance(source, Program) and not inputs and activation_scales is None:
        recipe = driver.with_given_options(source._recipe, target, schedule)  # pyright: ignore[reportPrivateUsage]
        recipe = recipe.allowing(allowed)
    else:
        options = ImportOptions.of(activation_scales, allowed, None)
        recipe = driver.recipe(source, inputs, target, schedule, options)
    return search(recipe, sizes, budget, threads).schedule
