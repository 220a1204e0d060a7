"""What a pass may know besides the IR."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.symbolic.dtypes import Array
from qcc.symbolic.schedule import EVERY_KERNEL, Schedule
from qcc.targets import Target


@dataclass(frozen=True)
class Settings:
    target: Target
    schedule: Schedule

    evaluate: Callable[[Operation, Mapping[SSAValue, Array]], list[Array]]
    """Returns an op's results, given the tensors that it reads."""
    compile: Callable[[ModuleOp], Callable[..., Array]]
    """Compiles a program of one kernel for this machine, to fold large constants."""

    @property
    def has_plain_names(self) -> bool:
        """Whether the schedule names kernels as `kernel14`. That counts the kernels of a graph with
        no layers, recognized attention, fused concatenation or merged groups, so the passes make
        none of those."""
        names = self.schedule.kernels.keys() - {EVERY_KERNEL}
        return bool(names) and not any(re.match(r"(layer\d+|main)_", name) for name in names)
