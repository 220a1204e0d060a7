"""A compiled program: call it, look inside it, save it or export it.

Calling needs no compiler, so the methods that do need one import it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qcc import saving, targets
from qcc.core import abi, files
from qcc.core.errors import InvalidType, InvalidValue, Unavailable
from qcc.core.executable import Executable
from qcc.core.shapes import MAX_ELEMENTS
from qcc.runtime import arguments
from qcc.saving import Saved
from qcc.targets import host

MAX_THREADS = 1024


class Program:
    """What `qcc.compile` and `qcc.load` return. Any number of threads may call it at once."""

    def __init__(self, content: Saved):
        self._content, self._recipe, executable = content, content.recipe, content.executable
        self.name, self._signature = executable.name, executable.signature
        self.threads = content.threads or min(host.usable_cores(), MAX_THREADS)
        self._count = len(self._signature.inputs)
        self._call = _callable(executable, self.threads, content.simulate)

    def __repr__(self) -> str:
        return f"<qcc.Program {self.name}{self._signature} for {self.target}>"

    def __deepcopy__(self, _: object) -> Program:
        return self  # it never changes

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (b"".join(self._content.pieces()),)

    def __call__(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """Run on NumPy arrays or DLPack tensors. `out` takes the arrays to write the results to."""
        if named or len(arrays) != self._count:
            return self._call(arguments.in_order(self._signature, arrays, named), out)
        return self._call(arrays, out)

    @property
    def target(self) -> str:
        return self._content.executable.target

    @property
    def passes(self) -> list[str]:
        """The names of the passes that made this program, in order."""
        return list(self._recipe.pipeline.passes)

    def ir(self, after: str | None = None) -> str:
        """The IR after one pass, or the input if none is named."""
        if after is None and self._recipe.saved:
            return self._recipe.saved.table["ir"]
        from qcc.dialects import text

        pipeline = self._recipe.pipeline
        return text.show(
            pipeline.source if after is None else pipeline.after(after, verifying=True)
        )

    @property
    def llvm_ir(self) -> str:
        """Constants are only declared in it. `export` fills them in."""
        return self._recipe.code.llvm_ir

    @property
    def assembly(self) -> str:
        """On a GPU target, PTX."""
        return self._recipe.code.assembly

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
        return self._content.executable.workspace.at(values | {str(abi.THREADS.key): self.threads})

    def dump(self, folder: files.PathLike) -> None:
        """Write the IR of every stage, then the LLVM IR and the assembly. Each `.mlir` file
        compiles again, and finds its large constants in `constants/`."""
        self._recipe.code.dump(files.as_path(folder, "folder"))

    def save(self, path: files.PathLike) -> None:
        """Write a `.qcc` file for `qcc.load`: the code, the packed weights and the graph."""
        file = files.as_path(path, "path")
        with files.replacing(file) as drafts, (drafts / file.name).open("wb") as draft:
            draft.writelines(self._content.pieces())
            draft.flush()
            os.fsync(draft.fileno())

    def export(
        self,
        path: files.PathLike,
        name: str | None = None,
        *,
        fortran: bool = False,
        targets: Sequence[str] = (),
    ) -> None:
        """Write `.o`, `.a` or `.so` with a C header beside it, or `.s` or `.ll`, weights included.
        Its functions are `NAME_run` and `NAME_workspace_size`. For a GPU, write `.ptx` or `.cubin`,
        with a header and a file of weights.

        `fortran` adds a module. With `targets`, it holds a version for each of those instead, and
        runs the best that the CPU allows.
        """
        self._recipe.export(files.as_path(path, "path"), name, fortran, targets)


def unpickle(data: bytes) -> Program:
    """Pickles name this function, so it stays here."""
    return Program(saving.parse(data))


def lacking(executable: Executable) -> str | None:
    """Why this machine cannot run it, if it cannot."""
    if executable.on_gpu:
        absent = host.missing(targets.find(executable.target))
    else:
        absent = host.missing_from_cpu(executable.triple, executable.features)
    problem = f"this program is for {executable.target}, and this machine lacks {', '.join(absent)}"
    return problem if absent else None


def _callable(executable: Executable, threads: int, simulate: bool) -> Callable[[Any, Any], Any]:
    """It takes the inputs in order, and `out`."""
    if executable.on_gpu:
        from qcc.runtime.gpu import code, cuda

        if simulate:
            from qcc.runtime.gpu.simulated import Simulated

            return Simulated(code.Code(executable))
        device = targets.find(executable.target).device
        assert device is not None
        return cuda.Cuda(code.Code(executable), device.runs_on)
    if simulate:
        raise InvalidValue(f"simulate=True needs a GPU target, not {executable.target}")
    if not (problem := lacking(executable)):
        from qcc.runtime.native import Native

        return Native(executable, threads)

    def refuse(*_: object) -> None:
        raise Unavailable(f"{problem}; compile it for 'host', or export it")

    return refuse
