"""What a pass may know besides the IR."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.symbolic.dtypes import Array
from qcc.symbolic.schedule import Schedule
from qcc.targets import Target


@dataclass(frozen=True)
class Settings:
    target: Target
    schedule: Schedule
    """From `fuse` on, it names kernels by their labels."""

    evaluate: Callable[[Operation, Mapping[SSAValue, Array]], list[Array]]
    """Returns an op's results, given the tensors that it reads."""
    compile: Callable[[ModuleOp], Callable[..., Array]]
    """Compiles a program of one kernel for this machine, to fold large constants."""
