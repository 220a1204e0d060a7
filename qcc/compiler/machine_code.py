"""Turns the last stage of the IR into LLVM IR, assembly and an executable."""

from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from qcc.backends.cpu import entry
from qcc.backends.llvm import codegen
from qcc.backends.ptx import nvptx
from qcc.compiler import executables
from qcc.compiler.caching import Code
from qcc.compiler.pass_manager import STAGES, Pipeline
from qcc.dialects import module, text, vec
from qcc.runtime.executable import Executable, constant_symbol
from qcc.support import files
from qcc.support.arrays import aligned
from qcc.support.errors import reporting_bugs
from qcc.symbolic.dtypes import Array


class MachineCode:
    def __init__(self, pipeline: Pipeline, lowered: ModuleOp | None = None):
        self._pipeline = pipeline
        self.lowered, self.target = lowered or pipeline.after(STAGES[-1]), pipeline.target
        self.name = module.entry(self.lowered).sym_name.data

    @cached_property
    @reporting_bugs("the back end")
    def llvm_ir(self) -> str:
        if self.target.is_gpu:
            return str(nvptx.translate(self.lowered, self.target, self.name))
        return str(entry.Entry(self.lowered, self.target, self.name).translate())

    @cached_property
    def assembly(self) -> str:
        return codegen.assembly(self.llvm_ir, self.target)

    def dump(self, folder: Path) -> None:
        pipeline, saved = self._pipeline, set[str]()
        for program in chain([pipeline.source], pipeline.stages(pipeline.passes, verifying=True)):
            stage = module.stage(program)
            text.save(program, folder / f"{STAGES.index(stage):02}-{stage}.mlir", saved)
        files.write(folder / f"{len(STAGES)}-llvm.ll", self.llvm_ir)
        ending = "ptx" if self.target.is_gpu else "s"
        files.write(folder / f"{len(STAGES) + 1}-assembly.{ending}", self.assembly)

    def timed(self) -> tuple[Executable, Array]:
        """Returns an instrumented executable for a CPU, and a row for each `vec.launch`, in which
        that adds up its nanoseconds and its runs."""
        count = sum(isinstance(op, vec.LaunchOp) for op in module.entry(self.lowered).walk())
        counters = aligned(np.zeros((count, 2), np.int64))
        symbol = constant_symbol(self.name, len(entry.constants(self.lowered, self.name)))
        made = executables.for_cpu(self.lowered, self.target, timer=symbol).with_weights()
        made = replace(made, constants=[*made.constants, counters])
        return made, counters

    @cached_property
    def without_weights(self) -> Code:
        if self.target.is_gpu:
            return executables.for_gpu(self.lowered, self.target, self.assembly)
        return executables.for_cpu(self.lowered, self.target)

    def executable(self) -> Executable:
        return self.without_weights.with_weights()
