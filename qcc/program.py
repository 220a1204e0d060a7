"""A compiled program: call it, look inside it, or export it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from qcc.backends import codegen, entry, header
from qcc.core import abi, files
from qcc.core.errors import InvalidType, InvalidValue, Unavailable
from qcc.core.shapes import MAX_ELEMENTS
from qcc.dialects import module, text
from qcc.pipeline import STAGES, Pipeline
from qcc.runtime import arguments
from qcc.runtime.native import Native
from qcc.targets import host

_FORMATS = (".o", ".s", ".ll")


class Program:
    """What `qcc.compile` returns. Any number of threads may call it at once."""

    def __init__(self, pipeline: Pipeline, threads: int):
        self._pipeline, self._target, self.threads = pipeline, pipeline.target, threads
        self._lowered = pipeline.after(STAGES[-1])
        self._signature = module.signature(self._lowered)
        self._count = len(self._signature.inputs)
        self.name = module.entry(self._lowered).sym_name.data
        with pipeline.blaming_edits("back end"):
            self._workspace = entry.workspace(self._lowered)
            self.llvm_ir = str(entry.translate(self._lowered, self._target, self.name))
            """The LLVM IR. Constants are declared in it, and `export` fills them in."""
        self._call = self._load()

    def __repr__(self) -> str:
        return f"<qcc.Program {self.name}{self._signature} for {self.target}>"

    def __call__(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """Run on NumPy arrays or DLPack tensors. `out` takes the arrays to write the results to."""
        if named or len(arrays) != self._count:
            return self._call(arguments.in_order(self._signature, arrays, named), out)
        return self._call(arrays, out)

    def _load(self) -> Callable[[Sequence[Any], Any], Any]:
        image = codegen.object_file(self.llvm_ir, self._target)
        constants = {s: c.array for s, c in entry.constants(self._lowered, self.name).items()}
        if not (lacking := host.missing(self._target)):
            return Native(
                image, self.name, constants, self._signature, self._workspace, self.threads
            )
        problem = f"this program is for {self.target}, and this machine lacks {', '.join(lacking)}"

        def refuse(*_: object) -> None:
            raise Unavailable(f"{problem}; compile it for 'host', or export it")

        return refuse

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

    @cached_property
    def assembly(self) -> str:
        return codegen.assembly(self.llvm_ir, self._target)

    def workspace_size(self, /, **sizes: int) -> int:
        """Bytes of scratch memory that one call uses, at these run-time sizes."""
        names = self._signature.sizes
        if sizes.keys() != set(names):
            expected, got = (", ".join(items) or "none" for items in (names, sizes))
            raise InvalidValue(f"workspace_size needs the run-time sizes: {expected}; got {got}")
        for name, size in sizes.items():
            if isinstance(size, bool) or not hasattr(size, "__index__"):
                raise InvalidType(f"size {name} must be an integer, got {size!r}")
            if not 0 <= size <= MAX_ELEMENTS:
                raise InvalidValue(f"size {name} must be from 0 to 2^48, got {size}")
        values = {name: int(size) for name, size in sizes.items()}
        self._signature.check(values)
        return self._workspace.bytes.at(values | {abi.THREADS: self.threads})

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
        files.write(path / f"{len(STAGES) + 1}-assembly.s", self.assembly)

    def export(self, path: files.PathLike, name: str | None = None) -> None:
        """Write an object file (`.o`) with a C header beside it, assembly (`.s`) or LLVM IR
        (`.ll`), weights included. Its functions are `NAME_run` and `NAME_workspace_size`."""
        file = files.as_path(path, "path")
        check_format(file)
        name = module.identifier(file.stem) if name is None else name
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise InvalidValue(
                f"name must be a C identifier that starts with a letter, got {name!r}"
            )
        code = entry.translate(self._lowered, self._target, name)
        constants = entry.constants(self._lowered, name)
        if file.suffix == ".o":
            files.write(file, codegen.object_with_constants(code, constants, self._target))
            declarations = header.header(name, self._signature, self.target, self._target.features)
            files.write(file.with_suffix(".h"), declarations)
        else:
            source = codegen.embed(code, constants)
            files.write(
                file, source if file.suffix == ".ll" else codegen.assembly(source, self._target)
            )


def check_format(file: Path) -> None:
    if file.suffix not in _FORMATS:
        raise InvalidValue(f"{file}: the name must end in one of {', '.join(_FORMATS)}")
