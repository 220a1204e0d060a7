"""Runs a program on a GPU. A call on GPU tensors only enqueues work, on the caller's stream."""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from qcc.runtime import arguments
from qcc.runtime.gpu import staged
from qcc.runtime.gpu.code import Binding, Code
from qcc.runtime.gpu.driver import driver
from qcc.runtime.gpu.frameworks import Described, Framework, framework_of
from qcc.runtime.gpu.freeing import free_pending, freed_with
from qcc.runtime.gpu.graphs import Graph
from qcc.runtime.gpu.launcher import Launcher
from qcc.runtime.gpu.loaded import Loaded
from qcc.runtime.gpu.resident import Resident, Session
from qcc.runtime.gpu.stateful import Stateful
from qcc.runtime.signature import Parameter
from qcc.support.errors import InvalidType, InvalidValue, Unavailable
from qcc.symbolic.dtypes import U8, Array, DType

_REMEMBERED = 8


@dataclass(slots=True)
class _Known:
    """A kind of call that has been checked, so that the next like it need not be."""

    library: Framework
    kinds: Sequence[Any]
    has_out: bool
    apart: Sequence[tuple[int, int, int, int]]
    """Pairs of tensors that must not overlap, each as its number and its bytes."""
    device: int
    context: int
    allocators: Sequence[Callable[[], Any]]
    """For the results unless they are given, and then for the arena if there is one."""
    loaded: Loaded
    binding: Binding
    launcher: Launcher

    def addresses(self, tensors: Sequence[Any], has_out: bool) -> list[int] | None:
        """Returns the tensors' addresses, if the call is of this kind."""
        if has_out != self.has_out or len(tensors) != len(self.kinds):
            return None
        if not (at := self.library.recognize(tensors, self.kinds)):
            return None
        for a, a_bytes, b, b_bytes in self.apart:
            if at[a] < at[b] + b_bytes and at[b] < at[a] + a_bytes:
                return None
        status, context = self.loaded.cuda.bindings.cuCtxGetId(0)  # of the current one
        return at if not status and context == self.context else None


@dataclass(frozen=True)
class _Call:
    """A checked call on GPU tensors."""

    library: Framework
    device: int
    binding: Binding
    given: Sequence[Any]
    outputs: Sequence[Any]
    tensors: Sequence[Any]
    """The inputs, the results and the arena. A view that kernels cannot use has a stand-in."""

    @property
    def is_direct(self) -> bool:
        pairs = zip((*self.given, *self.outputs), self.tensors, strict=False)
        return all(own is used for own, used in pairs)

    @property
    def addresses(self) -> list[int]:
        return list(map(self.library.address, self.tensors))


class _StreamMemory:
    """A GPU's memory, for a plan that depends on data. It allocates through the caller's library,
    which orders that on the stream."""

    def __init__(self, call: _Call, loaded: Loaded, stream: int):
        self._call, self._loaded, self._stream = call, loaded, stream
        self.results: dict[int | None, Any] = {}
        self._heap: list[Any] = []

    def read(self, address: int, data: Array) -> None:
        if int(self._loaded.cuda.call("cuStreamIsCapturing", self._stream)):
            self._loaded.code.refuse_if_it_waits("captured")
        self._loaded.cuda.call("cuStreamSynchronize", self._stream)
        self._loaded.memory.read(address, data)

    def allocate_array(
        self, shape: tuple[int, ...], dtype: DType, result: int | None = None
    ) -> int:
        library = self._call.library
        tensor = self.results[result] = library.empty(shape, dtype, self._call.device)
        self._heap.append(tensor)
        return library.address(tensor)


class Cuda:
    def __init__(self, code: Code, runs_on: Callable[[tuple[int, int]], bool]):
        self._code, self._runs_on = code, runs_on
        self._loaded: dict[int, Loaded] = {}
        self._known: list[_Known] = []
        self._lock = threading.Lock()
        signature = code.signature
        self._names = [f"argument '{p.name}'" for p in signature.inputs]
        self._names += [
            f"out[{n}]" if signature.results[1:] else "out" for n in range(len(signature.results))
        ]

    def __call__(self, every: Sequence[Any], out: Any, waits: bool = True) -> Any:
        given = every if out is None else (*every, *(out if isinstance(out, tuple) else (out,)))
        for known in self._known:
            if addresses := known.addresses(given, out is not None):
                return self._call_again(known, addresses, every, out, waits)
        if not waits:
            self._code.refuse_if_it_waits("enqueued")
        if call := self._on_device(every, out):
            return self._enqueue(call, every, out, waits)
        if not waits:
            raise InvalidValue(
                "enqueue takes GPU tensors; a call on arrays in CPU memory must wait"
            )
        free_pending()
        with driver().context(None) as context, ExitStack() as cleanup:
            return staged.call(self._code, Session(self._load(context), cleanup), every, out)

    def _call_again(
        self, known: _Known, addresses: list[int], every: Sequence[Any], out: Any, waits: bool
    ) -> Any:
        library, binding = known.library, known.binding
        tensors, stream = [make() for make in known.allocators], library.stream(known.device)
        addresses += map(library.address, tensors)
        arguments.mark_written(self._code.signature, every, out)
        known.launcher(addresses, stream)
        if binding.flags:
            known.loaded.check_flags(binding, addresses[-1], stream, waits)
        if out is not None:
            return arguments.returned(out)
        count = len(binding.shapes)
        return tensors[0] if count == 1 else tuple(tensors[:count]) or None

    def _enqueue(self, call: _Call, every: Sequence[Any], out: Any, waits: bool) -> Any:
        signature, library, binding = self._code.signature, call.library, call.binding
        with driver().context(call.device) as context:
            loaded, stream = self._load(context), library.stream(call.device)
            arguments.mark_written(signature, call.given, call.outputs or None)
            results = self._launch(call, loaded, stream, waits)
            if binding.launches is not None:
                self._remember(call, every, loaded, self._launcher(loaded, binding))
        updated = [(call.given[number], call.tensors[number]) for number in signature.updated]
        for output, result in (*updated, *zip(call.outputs, results, strict=False)):
            if output is not result:
                library.assign(output, result, call.device)
        return arguments.returned(results if out is None else out)

    def _launch(self, call: _Call, loaded: Loaded, stream: int, waits: bool) -> list[Any]:
        """Enqueues a call, and returns its results."""
        binding, code, first = call.binding, self._code, len(call.given)
        results = list(call.tensors[first:][: len(binding.shapes)])
        if binding.launches is not None:
            self._launcher(loaded, binding)(call.addresses, stream)
        else:
            bases = loaded.with_constants(call.addresses)
            memory = _StreamMemory(call, loaded, stream)
            for step in code.follower(binding, bases, memory).launches(code.steps):
                loaded.launch(step, bases, stream)
            for number in code.signature.late_results:
                results[number] = memory.results[number]
        if binding.flags:
            loaded.check_flags(binding, call.addresses[-1], stream, waits)
        return results

    def _launcher(self, loaded: Loaded, binding: Binding) -> Launcher:
        if (found := binding.launchers.get(loaded)) is None:
            found = binding.launchers[loaded] = loaded.launcher(binding.launches or ())
        return found

    def _remember(
        self, call: _Call, every: Sequence[Any], loaded: Loaded, launcher: Launcher
    ) -> None:
        library, device, binding = call.library, call.device, call.binding
        signature = self._code.signature
        plain = len(every) == len(call.given) and not signature.size_elements
        given = *every, *call.outputs
        if not (plain and all(a is b for a, b in zip(given, call.tensors, strict=False))):
            return
        kinds = [(type(t), t.shape, t.dtype, device) for t in given]
        written = *signature.updated, *range(len(every), len(given))
        pairs = ((a, b) for a in written for b in range(len(given)) if a != b)
        apart = [(a, given[a].nbytes, b, given[b].nbytes) for a, b in pairs]
        results = zip(binding.shapes, signature.results, strict=True)
        made = [] if call.outputs else [(shape, result.dtype) for shape, result in results]
        made += [((binding.arena,), U8)] * bool(binding.arena)
        allocators = [library.allocator(*pair, device) for pair in made]
        context = int(loaded.cuda.call("cuCtxGetId", loaded.context))
        call_kind = library, kinds, bool(call.outputs), apart, device, context
        known = _Known(*call_kind, allocators, loaded, binding, launcher)
        others = (old for old in self._known if (old.kinds, old.context) != (kinds, context))
        self._known = [known, *others][:_REMEMBERED]

    def capture(self, every: Sequence[Any], out: Any) -> Graph:
        self._code.refuse_if_it_waits("captured")
        call, signature = self._on_device(every, out), self._code.signature
        if not (call and call.is_direct):
            raise InvalidValue(
                "a graph works on its tensors in place, so they must be PyTorch's or CuPy's, on "
                "the GPU, contiguous, and aligned to 16 bytes"
            )

        free_pending()

        def enqueue(stream: int) -> None:
            self._launch(call, loaded, stream, waits=False)

        results = call.tensors[len(call.given) :][: len(call.binding.shapes)]
        written = partial(arguments.mark_written, signature, call.given, results)
        with driver().context(call.device) as context:
            loaded, stream = self._load(context), partial(call.library.stream, call.device)
            return Graph(loaded, enqueue, stream, written, arguments.returned(results))

    def check_indices(self) -> None:
        for loaded in list(self._loaded.values()) if self._code.checks else ():
            loaded.check_kept()

    def _on_device(self, every: Sequence[Any], out: Any) -> _Call | None:
        """Returns None for a call on arrays in CPU memory."""
        signature = self._code.signature
        given, sizes = signature.split(every)
        if out is not None:
            signature.check_takes_out()
        outputs = [] if out is None else arguments.listed(out, len(signature.results))
        values = (*given, *outputs)
        kinds = list(map(framework_of, values, self._names))
        if not (first := next(filter(None, kinds), None)):
            return None
        library, model = first(), kinds.index(first)
        given, device = list(given), library.describe(values[model]).device
        for number, kind in enumerate(kinds):
            if kind is None and number < len(given) and not signature.inputs[number].shape:
                scalar = arguments.checked_input(signature.inputs[number], given[number])
                given[number] = library.scalar(scalar, device)
            elif kind is not first:
                here = f"a {kind.__name__} GPU tensor" if kind else "in CPU memory"
                other = f"{self._names[model]} is a {first.__name__} GPU tensor"
                raise InvalidValue(f"{self._names[number]} is {here}, but {other}")
        return self._checked(library, given, sizes, outputs)

    @contextmanager
    def resident(self, inputs: Sequence[Array]) -> Generator[Resident]:
        self._code.refuse_if_it_waits("timed kernel by kernel")
        inputs, sizes = self._code.signature.split(inputs)
        with driver().context(None) as context, ExitStack() as cleanup:
            session = Session(self._load(context), cleanup)
            binding = self._code.bind(tuple(array.shape for array in inputs), sizes)
            yield Resident(session, binding, staged.place(self._code, binding, session, inputs))

    def with_state(self, shapes: Mapping[int, tuple[int, ...]]) -> Stateful:
        with driver().context(None) as context:
            session = Session(self._load(context), ExitStack())
            freed_with(session, session.cuda, context).push(session.cleanup)
        return Stateful(self._code, session, shapes)

    def _load(self, context: Any) -> Loaded:
        cuda = driver()
        key = int(cuda.call("cuCtxGetId", context))  # unlike a context's handle, never reused
        with self._lock:
            if key not in self._loaded:
                if not self._runs_on(capability := cuda.capability()):
                    advice = (
                        "compile it for 'cuda'"
                        if capability >= (8, 0)
                        else "qcc needs 8.0 or later"
                    )
                    raise Unavailable(
                        f"this program is for {self._code.target}, and the GPU has compute "
                        f"capability {capability[0]}.{capability[1]}; {advice}, or simulate=True"
                    )
                free_pending()
                self._loaded[key] = Loaded(cuda, context, self._code)
            return self._loaded[key]

    def _checked(
        self,
        library: Framework,
        given: Sequence[Any],
        sizes: tuple[int, ...],
        outputs: Sequence[Any],
    ) -> _Call:
        signature, count = self._code.signature, len(given)
        seen = [library.describe(value) for value in (*given, *outputs)]
        parameters, device = (*signature.inputs, *signature.results), seen[0].device
        self._check(seen, parameters)
        binding = self._code.bind(tuple(tensor.shape for tensor in seen[:count]), sizes)
        self._check_outputs(seen, binding.shapes)
        shapes = [*(tensor.shape for tensor in seen[:count]), *binding.shapes]
        tensors = [*given, *outputs]
        for number, parameter in enumerate(parameters):
            if number >= len(seen) or not seen[number].direct:  # a strided or misaligned view
                if number in signature.contiguous:
                    raise arguments.not_contiguous(self._names[number])
                fresh = library.empty(shapes[number], parameter.dtype, device)
                if number < count:
                    library.assign(fresh, given[number], device)
                tensors[number : number + 1] = [fresh]
        if binding.arena:
            tensors.append(library.empty([binding.arena], U8, device))
        return _Call(library, device, binding, given, outputs, tensors)

    def _check(self, seen: Sequence[Described], parameters: Sequence[Parameter]) -> None:
        for tensor, parameter, name in zip(seen, parameters, self._names, strict=False):
            if tensor.dtype != parameter.dtype_name:
                raise InvalidType(f"{name}: expected dtype {parameter.dtype}, got {tensor.dtype}")
            if tensor.device != seen[0].device:
                other = f"{self._names[0]} is on GPU {seen[0].device}"
                raise InvalidValue(f"{name} is on GPU {tensor.device}, but {other}")

    def _check_outputs(self, seen: Sequence[Described], shapes: Sequence[tuple[int, ...]]) -> None:
        count = len(self._code.signature.inputs)
        for number in (*self._code.signature.updated, *range(count, len(seen))):
            output = seen[number]
            if number >= count and output.shape != (shape := shapes[number - count]):
                raise InvalidValue(
                    f"{self._names[number]}: expected shape {shape}, got {output.shape}"
                )
            if output.overlaps_itself:
                raise InvalidValue(
                    f"{self._names[number]} overlaps itself, as a broadcast view does"
                )
            for other, name in zip(seen[: max(number, count)], self._names, strict=False):
                ends = output.address + output.span, other.address + other.span
                # Interleaved views pass: strided inputs are copied before anything is written.
                dense = output.contiguous and other.contiguous
                if other is not output and (output.address == other.address or dense):
                    if max(output.address, other.address) < min(ends):
                        raise InvalidValue(
                            f"{self._names[number]} overlaps {name}; pass a separate tensor"
                        )
