"""Runs PTX text with no GPU, and fails where the hardware's behaviour would be undefined.

It is written from the PTX ISA and imports nothing from the compiler, so that the two cannot share
a mistake.
"""

from .faults import Fault
from .memory import Memory
from .module import Module
from .statistics import Statistics

__all__ = ["Fault", "Memory", "Module", "Statistics"]
