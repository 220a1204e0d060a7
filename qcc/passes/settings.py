"""What a pass may know besides the IR."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.ir import Operation

from qcc.symbolic.dtypes import Array
from qcc.symbolic.schedule import Schedule
from qcc.targets import Target


@dataclass(frozen=True)
class Settings:
    target: Target
    schedule: Schedule

    fold: Callable[[Operation], list[Array]]
    """Evaluates an op that depends only on constants, and returns its results."""
