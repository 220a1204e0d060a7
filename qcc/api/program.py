"""A compiled program: call it, look inside it, save it or export it.

Calling needs no compiler, so the methods that do need one import it.
"""

from __future__ import annotations

import html
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, cast

from qcc.api import saving
from qcc.api.saving import Saved
from qcc.api.variants import Variants
from qcc.compiler.recipe import Recipe
from qcc.frontend.model_file import Importable
from qcc.runtime import abi, arguments, loading, pytorch
from qcc.runtime.gpu.code import KernelLaunch, listed
from qcc.runtime.gpu.stateful import Stateful
from qcc.runtime.tensors import TensorCall
from qcc.support import files
from qcc.support.errors import InvalidType, InvalidValue
from qcc.targets import host

MAX_THREADS = 1024


class Program:
    """A compiled program, as `qcc.compile` and `qcc.load` return it. Any number of threads may call
    it at once."""

    def __init__(self, content: Saved):
        self._content, executable = content, content.executable
        self.name, self.signature = executable.name, executable.signature
        self.threads = content.threads or min(host.usable_cores(), MAX_THREADS)
        self._count = -1 if self.signature.nesting else len(self.signature.arguments)
        self._call = loading.callable_for(executable, self.threads, content.simulate)
        self._file = content.file if content.runs_from_file else None
        self._variants = None
        if (
            isinstance(source := content.recipe.source, Importable)
            and not source.options.occasion.shapes
        ):
            build = partial(_like, content.threads, content.simulate)
            self._variants = Variants(content.recipe, self.signature, build)

    def __repr__(self) -> str:
        return f"<qcc.Program {self.name}{self.signature} for {self.target}>"

    def __deepcopy__(self, _: object) -> Program:
        return self  # it never changes

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (b"".join(self._content.pieces()),)

    def __call__(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """Run on NumPy arrays or DLPack tensors. `out` takes the arrays to write the results to."""
        if named or len(arrays) != self._count:
            arrays = tuple(arguments.in_order(self.signature, arrays, named))
            if nesting := self.signature.nesting:
                return nesting.nested_results(self.call_flat(arrays, nesting.flat_out(out)))
        if self._file:
            self._file.check()
        if out is not None and self._variants and (aliases := self._variants.aliases(arrays, out)):
            return self._variants.in_place(arrays, out, aliases)
        try:
            if pytorch.COMPILER in sys.modules:  # `pytorch.untraced` would slow every call
                return pytorch.call_untraced(self._call, arrays, out)
            return self._call(arrays, out)
        except InvalidValue as error:
            if not self._variants:
                raise
            refusal = error
        return self._variants.after(refusal, arrays, out)

    @pytorch.untraced
    def call_flat(self, arguments: Sequence[Any], out: Any = None) -> Any:
        """Run on the leaves of nested arguments, in the signature's order, and return leaves."""
        if len(arguments) != len(self.signature.arguments):
            raise InvalidType(f"the program takes {self.signature}, got {len(arguments)} arguments")
        if self._file:
            self._file.check()
        return self._call(arguments, out)

    @pytorch.untraced
    def _call_on_tensors(self, inputs: list[Any], sizes: tuple[int, ...], out: list[Any]) -> None:
        if self._file:
            self._file.check()
        self._tensor_call(inputs, sizes, out)

    @cached_property
    def _tensor_call(self) -> TensorCall:
        return TensorCall(self.signature, self._call)

    @pytorch.untraced
    def enqueue(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """Run on GPU tensors without ever waiting. An index out of range is left for
        `check_indices`."""
        flat, nested = self._for_gpu("enqueue", arrays, named, out)
        return nested(cast(Any, self._call)(*flat, waits=False))

    def capture(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """Records a call on GPU tensors as one CUDA graph, and returns an object whose `replay()`
        runs it on what those tensors then hold. Sizes and CPU scalars keep their values."""
        flat, nested = self._for_gpu("capture", arrays, named, out)
        graph = cast(Any, self._call).capture(*flat)
        graph.results = nested(graph.results)
        return graph

    def check_indices(self) -> None:
        """Waits for the GPU, and raises if an index was out of range in any call that was enqueued
        or replayed since the last check. Other calls raise by themselves."""
        if check := getattr(self._call, "check_indices", None):
            check()

    def at_addresses(self, shapes: Any, sizes: tuple[int, ...], addresses: Sequence[int]) -> None:
        """Runs on dense arrays in the CPU's memory, unchecked. It serves `qcc.llm`, and is not
        public."""
        call: Any = self._call  # where the program cannot run, any call of this says why
        getattr(call, "at_addresses", call)(shapes, sizes, addresses)

    def with_state(self, shapes: Mapping[int, tuple[int, ...]]) -> Stateful:
        """Keeps the inputs of these numbers and shapes on the GPU. It serves `qcc.llm`, and is not
        public."""
        return cast(Any, self._call).with_state(shapes)

    def _for_gpu(
        self, method: str, arrays: Sequence[Any], named: dict[str, Any], out: Any
    ) -> tuple[tuple[Any, Any], Callable[[Any], Any]]:
        """Returns the leaves of the arguments and of `out`, and what nests the results."""
        if not hasattr(self._call, "capture"):
            kind = "simulated" if self._content.simulate else f"for {self.target}"
            raise InvalidValue(f"{method} needs a program that runs on a GPU; this one is {kind}")
        if self._file:
            self._file.check()
        leaves = tuple(arguments.in_order(self.signature, arrays, named))
        if nesting := self.signature.nesting:
            return (leaves, nesting.flat_out(out)), nesting.nested_results
        return (leaves, out), lambda results: results

    @property
    def _recipe(self) -> Recipe:
        return self._content.checked_recipe()

    @property
    def target(self) -> str:
        return self._content.executable.target

    @property
    def passes(self) -> list[str]:
        """The names of the passes that made this program, in order."""
        return list(self._recipe.pipeline.passes)

    def ir(self, after: str | None = None) -> str:
        """Returns the IR after the named pass, or the input IR if none is named."""
        if after is None and (saved := self._content.recipe.saved):
            return saved.table["ir"]
        from qcc.dialects import text

        pipeline = self._recipe.pipeline
        return text.show(
            pipeline.source if after is None else pipeline.after(after, verifying=True)
        )

    @property
    def llvm_ir(self) -> str:
        """The program's LLVM IR. It only declares the constants, which `export` fills in."""
        return self._recipe.code.llvm_ir

    @property
    def assembly(self) -> str:
        """The program's assembly, which is PTX on a GPU target."""
        return self._recipe.code.assembly

    def workspace_size(self, /, **sizes: int) -> int:
        """Returns the bytes of workspace that one call uses at these run-time sizes."""
        values = self.signature.checked_sizes(sizes)
        return self._content.executable.workspace.at(values | {str(abi.THREADS.key): self.threads})

    def launches(self, /, **sizes: int) -> list[KernelLaunch]:
        """Returns the launches of one call on a GPU, in order. A size that is left out is 1, or the
        nearest that the program allows."""
        executable = self._content.executable
        if not executable.on_gpu:
            raise InvalidValue(f"launches needs a program for a GPU; this one is for {self.target}")
        return listed(executable, self.signature.completed_sizes(sizes))

    def explain(self, /, **sizes: int) -> str:
        """Returns a report on each kernel: what was fused into it and why fusion stopped, its
        instruction, tiles and buffers, and its work. Amounts are in terms of the run-time sizes,
        unless those are given."""
        from qcc.inspection.explain import explain

        return explain(self._recipe.pipeline, sizes and self.signature.checked_sizes(sizes))

    def _repr_html_(self) -> str:
        """Returns the report of `explain` as HTML, for a notebook to display."""
        title, body = html.escape(repr(self)), html.escape(self.explain())
        return f"<details open><summary><code>{title}</code></summary><pre>{body}</pre></details>"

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


def _like(threads: int | None, simulate: bool, recipe: Recipe) -> Program:
    return Program(Saved(recipe.executable(), recipe, threads, simulate))


def unpickle(data: bytes) -> Program:
    """Pickles name this function by its path; see `support/migrations.py` before moving it."""
    return Program(saving.parse(data))
