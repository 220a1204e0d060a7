"""Follows a plan on a GPU, and gives its launches at known sizes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from qcc.runtime import plan
from qcc.runtime.plan import Buffer, Launch, Step, TensorMap
from qcc.runtime.signature import MAX_MAGNITUDE, Signature
from qcc.support.errors import InvalidIndex, InvalidValue
from qcc.symbolic.dtypes import I64, U8, Array, DType
from qcc.symbolic.expr import Expr
from qcc.symbolic.solver import magnitude

ARGUMENT_ALIGNMENT = 16
"""Kernels move vectors of this many bytes, so every array must start at a multiple of it."""

MAX_BLOCKS = 2**31 - 1

MAX_PARAMETERS = 512
"""CUDA passes a kernel at most 4 KiB before PTX 8.1, and each array or size takes 8 bytes."""

MAX_MAP_SIZE = 2**31 - 1
"""The corner of a tensor map's box has 32 bits, with a sign."""


@dataclass(frozen=True)
class SizedLaunch:
    launch: Launch
    blocks: int
    shared_bytes: int
    sizes: tuple[int, ...]
    offsets: tuple[tuple[int, int], ...]
    maps: tuple[TensorMap[int], ...]
    cleared: tuple[tuple[int, int, int], ...]
    """The base, offset and bytes of what is filled with zeros first."""
    overlaps: bool
    """Whether it is launched as a dependent of the launch just before it."""

    def address(self, buffer: int, bases: Sequence[int]) -> int:
        number, offset = self.offsets[buffer]
        return bases[number] + offset

    def arguments(self, bases: Sequence[int]) -> list[int]:
        return [*self.sizes, *[bases[number] + offset for number, offset in self.offsets]]


class Memory(Protocol):
    """What a plan that depends on data needs of a GPU."""

    def read(self, address: int, data: Array) -> None:
        """Waits for the launches so far."""
        ...

    def allocate_array(
        self, shape: tuple[int, ...], dtype: DType, result: int | None = None
    ) -> int:
        """`result` is the position of the result that it is for, if any."""
        ...


class Follower:
    """Follows a plan through one call. Without `memory` it must not have to wait, and it leaves the
    flags to its caller."""

    def __init__(
        self,
        signature: Signature,
        sizes: Mapping[str, int],
        bases: list[int] | None = None,
        memory: Memory | None = None,
    ):
        """It adds the heap's slots to the `bases`."""
        self._signature, self._memory = signature, memory
        self.sizes = {name: sizes.get(name, 0) for name in signature.all_sizes}
        self.bases = [] if bases is None else bases
        self._capacities: dict[int, int] = {}
        self._cleared: list[tuple[int, int, int]] = []
        self._follows_launch = False

    def launches(self, steps: Sequence[Step]) -> Iterator[SizedLaunch]:
        """Yields each launch, which must be enqueued before the next is asked for."""
        for step in steps:
            if isinstance(step, Launch):
                yield from self._sized(step)
            elif isinstance(step, plan.When):
                yield from self.launches(step.steps if self._hold(step.predicates) else ())
            elif isinstance(step, plan.Loop):
                self.sizes[step.index] = 0
                while self._hold(step.predicates):
                    yield from self.launches(step.steps)
                    self.sizes[step.index] += 1
            else:
                self._on_host(step)

    def _hold(self, predicates: Sequence[Expr]) -> bool:
        return all(predicate.at(self.sizes) >= 0 for predicate in predicates)

    def _on_host(self, step: Step) -> None:
        match step:
            case plan.Assign():
                values = [value.at(self.sizes) for value in step.values]
                self.sizes.update(zip(step.sizes, values, strict=True))
            case plan.Read():
                value = self._read(step.buffer, I64 if step.bytes == I64.itemsize else U8)
                self.sizes[step.size] = plan.checked_size(value, step.message)
            case plan.Require():
                overflows = magnitude(step.margin).at(self.sizes) > MAX_MAGNITUDE
                if overflows or not self._hold([step.margin]):
                    raise plan.unmet(step.margin, step.message, self.sizes)
            case plan.Check() if self._memory and self._read(step.flag, U8):
                raise InvalidIndex(step.message)
            case plan.Reserve():
                self._reserve(step)
            case plan.Clear() if size := step.bytes.at(self.sizes):
                self._cleared.append((step.buffer.base, step.buffer.offset.at(self.sizes), size))
            case plan.Swap():
                self._swap(step.first, step.second)
            case _:
                pass

    def _read(self, buffer: Buffer, dtype: DType) -> int:
        assert self._memory is not None
        value = np.zeros(1, dtype)
        self._memory.read(self.bases[buffer.base] + buffer.offset.at(self.sizes), value.view(U8))
        return int(value[0])

    def _reserve(self, step: plan.Reserve) -> None:
        assert self._memory is not None
        plan.check_elements(count := step.elements.at(self.sizes))
        self._extend(step.base)
        number, results = step.base - len(self._signature.inputs), self._signature.results
        capacity = self._capacities.get(step.base, -1)
        if number < len(results):
            shape, dtype = results[number].shape_at(self.sizes), results[number].dtype
            self.bases[step.base] = self._memory.allocate_array(shape, dtype, number)
        elif count * step.item > capacity:
            # Nothing is freed before the call's end, and doubling keeps the waste in bounds.
            capacity = self._capacities[step.base] = max(count * step.item, 2 * capacity, 0)
            self.bases[step.base] = self._memory.allocate_array((capacity,), U8)

    def _swap(self, first: int, second: int) -> None:
        self._extend(max(first, second))
        bases, capacities = self.bases, self._capacities
        bases[first], bases[second] = bases[second], bases[first]
        capacities[first], capacities[second] = (
            capacities.get(second, -1),
            capacities.get(first, -1),
        )

    def _extend(self, base: int) -> None:
        self.bases += [0] * (base + 1 - len(self.bases))

    def _sized(self, launch: Launch) -> Iterator[SizedLaunch]:
        sizes = self.sizes
        if (blocks := launch.tasks.at(sizes)) <= 0:
            return
        if blocks > MAX_BLOCKS:
            raise InvalidValue(
                f"{launch.kernel} would need {blocks} blocks at these sizes, and CUDA allows "
                f"{MAX_BLOCKS}; give it a larger block in a schedule"
            )
        offsets = tuple((number, offset.at(sizes)) for number, offset in launch.buffers)
        maps = tuple(view.converted(lambda size: size.at(sizes)) for view in launch.maps)
        if any(max(view.sizes) > MAX_MAP_SIZE for view in maps):
            raise InvalidValue(
                f"{launch.kernel} reads an operand that is too large for a tensor map at these "
                "sizes; give it an atom other than wgmma"
            )
        shared, cleared = launch.local_bytes.at({}), tuple(self._cleared)
        overlaps = launch.is_dependent and self._follows_launch and not (cleared or self._memory)
        self._cleared, self._follows_launch = [], True
        arguments = tuple(sizes.values()), offsets, maps
        yield SizedLaunch(launch, blocks, shared, *arguments, cleared, overlaps)
