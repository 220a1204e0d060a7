"""The memory that a CPU program takes from a `qcc_allocator`, in slots that only grow."""

from collections.abc import Sequence

from qcc.backends.cpu.kernels import slot
from qcc.backends.cpu.launching import NULL
from qcc.backends.llvm.ir import Function, Module, Value, i64
from qcc.support.arrays import ALIGNMENT

ALLOCATE, RELEASE, CONTEXT = range(3)
"""The fields of a `qcc_allocator`."""
_MEMORY, _CAPACITY = range(2)
_TRUE = Value("i1", "true")


def define_heap(result: Module, name: str) -> None:
    """Defines `NAME.release(slot, allocator)` and `NAME.reserve(slot, bytes, allocator)`, which
    says whether it succeeded."""
    f = Function(result, f"{name}.release", "internal void")
    entry, allocator = f.parameter("ptr", "slot"), f.parameter("ptr", "allocator")
    memory = f.load("ptr", entry)
    f.return_if(f.compare("icmp eq", memory, NULL))
    release, context = (f.load("ptr", slot(f, allocator, n)) for n in (RELEASE, CONTEXT))
    f.do(f"call void {release.text}({memory}, {context})")
    f.finish()

    f = Function(result, f"{name}.reserve", "internal i1")
    entry, wanted = f.parameter("ptr", "slot"), f.parameter("i64", "bytes")
    allocator, capacity = f.parameter("ptr", "allocator"), f.load("i64", slot(f, entry, _CAPACITY))
    f.return_if(f.compare("icmp sle", wanted, capacity), _TRUE)
    f.call("void", f"{name}.release", entry, allocator)
    # A tensor that grows in a loop should not be allocated in every trip.
    grown = f.binary("add", capacity, f.binary("lshr", capacity, i64(1)))
    size = f.call("i64", "llvm.smax.i64", wanted, grown)
    allocate, context = (f.load("ptr", slot(f, allocator, n)) for n in (ALLOCATE, CONTEXT))
    memory = f.emit("ptr", f"call ptr {allocate.text}({size}, {context})")
    f.store(memory, entry)
    f.store(size, slot(f, entry, _CAPACITY))
    f.finish(f.compare("icmp ne", memory, NULL))


class Heap:
    def __init__(self, f: Function, name: str, allocator: Value, keys: Sequence[object]):
        """Starts with an empty slot for each key."""
        self._f, self._name, self._allocator = f, name, allocator
        self._slots = {key: f.stack("[2 x i64]") for key in keys}
        for entry in self._slots.values():
            f.store(NULL, entry)
            f.store(i64(0), slot(f, entry, _CAPACITY))

    def __contains__(self, key: object) -> bool:
        return key in self._slots

    def reserve(self, key: object, size: Value) -> Value:
        """Emits whether there is room for so many bytes, and for aligning them."""
        f = self._f
        size = f.binary("add", f.call("i64", "llvm.smax.i64", size, i64(0)), i64(ALIGNMENT))
        return f.call("i1", f"{self._name}.reserve", self._slots[key], size, self._allocator)

    def memory(self, key: object) -> Value:
        return self._f.load("ptr", self._slots[key])

    def swap(self, first: object, second: object) -> None:
        f, entries = self._f, (self._slots[first], self._slots[second])
        contents = [f.load("[2 x i64]", entry) for entry in entries]
        for content, entry in zip(contents, reversed(entries), strict=True):
            f.store(content, entry)

    def release(self, kept: Sequence[object] = ()) -> None:
        for entry in (entry for key, entry in self._slots.items() if key not in kept):
            self._f.call("void", f"{self._name}.release", entry, self._allocator)


def aligned(f: Function, memory: Value) -> Value:
    negated = f.binary("sub", i64(0), f.convert("ptrtoint", memory, "i64"))
    return f.advance(memory, f.binary("and", negated, i64(ALIGNMENT - 1)))
