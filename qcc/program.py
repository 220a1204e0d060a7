"""A compiled program: call it, look inside it, or export it."""

from __future__ import annotations

import re
from typing import Any, NoReturn

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from qcc import code
from qcc.core import files
from qcc.core.errors import InvalidType, InvalidValue
from qcc.core.shapes import MAX_ELEMENTS
from qcc.dialects import module, text
from qcc.pipeline import STAGES, Pipeline
from qcc.runtime import arguments


class Program:
    """What `qcc.compile` returns. Any number of threads may call it at once."""

    def __init__(self, pipeline: Pipeline, threads: int, simulate: bool = False):
        self._pipeline, self._target, self.threads = pipeline, pipeline.target, threads
        lowered = pipeline.after(STAGES[-1])
        with pipeline.blaming_edits("back end"):
            self._code = code.kind_for(self._target)(lowered, self._target)
        self.name, self._signature = self._code.name, self._code.signature
        self._count = len(self._signature.inputs)
        self._call = self._code.load(threads, simulate)

    def __repr__(self) -> str:
        return f"<qcc.Program {self.name}{self._signature} for {self.target}>"

    def __deepcopy__(self, _: object) -> Program:
        return self  # it never changes

    def __reduce__(self) -> NoReturn:
        raise InvalidType("a Program cannot be pickled; keep its function, or a dump")

    def __call__(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """Run on NumPy arrays or DLPack tensors. `out` takes the arrays to write the results to."""
        if named or len(arrays) != self._count:
            return self._call(arguments.in_order(self._signature, arrays, named), out)
        return self._call(arrays, out)

    @property
    def target(self) -> str:
        return self._target.name

    @property
    def passes(self) -> list[str]:
        """The names of the passes that made this program, in order."""
        return list(self._pipeline.passes)

    def ir(self, after: str | None = None) -> str:
        """The IR after one pass, or the input if none is named."""
        source = self._pipeline.source
        return text.show(source if after is None else self._pipeline.after(after, verifying=True))

    @property
    def llvm_ir(self) -> str:
        """Constants are only declared in it. `export` fills them in."""
        return self._code.llvm_ir

    @property
    def assembly(self) -> str:
        """On a GPU target, PTX."""
        return self._code.assembly

    def workspace_size(self, /, **sizes: int) -> int:
        """Bytes of scratch memory that one call uses, at these run-time sizes."""
        names = self._signature.sizes
        if sizes.keys() != set(names):
            expected, got = (", ".join(items) or "none" for items in (names, sizes))
            raise InvalidValue(f"workspace_size needs the run-time sizes: {expected}; got {got}")
        for name, size in sizes.items():
            if isinstance(size, bool) or not isinstance(size, int | np.integer):
                raise InvalidType(f"size {name} must be an integer, got {size!r}")
            if not 0 <= size <= MAX_ELEMENTS:
                raise InvalidValue(f"size {name} must be from 0 to 2^48, got {size}")
        values = {name: int(size) for name, size in sizes.items()}
        self._signature.check(values)
        return self._code.workspace(self.threads).at(values)

    def dump(self, folder: files.PathLike) -> None:
        """Write the IR of every stage, then the LLVM IR and the assembly. Each `.mlir` file
        compiles again, and finds its large constants in `constants/`."""
        path, pipeline, saved = files.as_path(folder, "folder"), self._pipeline, set[str]()

        def write(program: ModuleOp) -> None:
            stage = module.stage(program)
            text.save(program, path / f"{STAGES.index(stage):02}-{stage}.mlir", saved)

        write(pipeline.source)
        for program in pipeline.stages(pipeline.passes, verifying=True):
            write(program)
        files.write(path / f"{len(STAGES)}-llvm.ll", self.llvm_ir)
        files.write(path / f"{len(STAGES) + 1}-assembly{self._code.formats[0]}", self.assembly)

    def export(self, path: files.PathLike, name: str | None = None) -> None:
        """Write an object file (`.o`) with a C header beside it, assembly (`.s`) or LLVM IR
        (`.ll`), weights included. Its functions are `NAME_run` and `NAME_workspace_size`.
        A GPU target writes only its kernels, as `.ptx` or `.ll`."""
        file = files.as_path(path, "path")
        code.check_format(file, self._target)
        name = module.identifier(file.stem) if name is None else name
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise InvalidValue(
                f"name must be a C identifier that starts with a letter, got {name!r}"
            )
        self._code.export(file, name)
