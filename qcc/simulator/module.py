"""Checks a launch, lays out its variables, and runs its blocks one after another, in any order."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from qcc.simulator import shared
from qcc.simulator.block import BITS, Block, Spaces
from qcc.simulator.faults import Fault
from qcc.simulator.memory import Memory, PrivateMemory
from qcc.simulator.operands import SPECIAL
from qcc.simulator.parser import Kernel, Parser, Variable
from qcc.simulator.program import Program
from qcc.simulator.scheduler import Scheduler
from qcc.simulator.statistics import Statistics

STATIC_SHARED_LIMIT = 48 * 1024
# The most shared memory that one block can opt in to, in KiB, by target.
SHARED_LIMITS = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}


class Module:
    """The kernels of one PTX text, decoded once."""

    step_limit = 2_000_000  # A block that executes more instructions is taken to loop forever.

    def __init__(self, ptx_text: str):
        parser = Parser(ptx_text)
        self._target = parser.target
        with np.errstate(all="ignore"):
            self._programs = {kernel.name: Program(kernel) for kernel in parser.kernels}

    def launch(
        self,
        name: str,
        grid: int,
        threads: int,
        shared_bytes: int,
        arguments: Sequence[int | bytes],
        memory: Memory,
        order: Sequence[int] | None = None,
        dependent: bool = False,
    ) -> Statistics:
        """Runs `grid` blocks of `threads` threads. A float argument is passed as its bits, and a
        struct or a tensor map as its bytes.

        The blocks run in this `order`, or else in a shuffled one. A `dependent` launch may start
        before the last one has ended, as with CUDA's programmatic stream serialization."""
        if name not in self._programs:
            raise Fault(f"no kernel is named {name}; the module has {', '.join(self._programs)}")
        program = self._programs[name]
        check_shape(program.kernel, grid, threads)
        layout = Layout(program, memory)
        self._check_shared(name, layout.dynamic_start - shared.START, shared_bytes)
        parameters = layout.pass_arguments(arguments)
        if order is None:
            order = np.random.default_rng(grid).permutation(grid).tolist()
        if sorted(order or ()) != list(range(grid)):
            raise Fault(f"{name}: an order must list each of the {grid} blocks once")
        memory.start_launch(dependent)
        statistics = Statistics()
        for index in order or ():
            end = layout.dynamic_start + shared_bytes
            block_shared = shared.SharedMemory(end, threads, program.has_clocks)
            local = PrivateMemory("local", threads, layout.local_bytes)
            memory.start_block(index * threads, threads, dependent)
            spaces = Spaces(memory, block_shared, local, parameters)
            block = Block(index, threads, spaces, statistics)
            layout.fill_registers(block, grid)
            with np.errstate(all="ignore"):
                Scheduler(program, block, self.step_limit).run()
            memory.let_dependents_start(np.arange(threads))  # as its exit does
        return statistics

    def _check_shared(self, name: str, static: int, dynamic: int) -> None:
        limit = SHARED_LIMITS.get(self._target, 48) * 1024
        if static > STATIC_SHARED_LIMIT:
            raise Fault(f"{name}: {static} bytes of static shared memory exceed the 48 KiB limit")
        if dynamic < 0 or static + dynamic > limit:
            raise Fault(
                f"{name}: cannot have {static} static and {dynamic} dynamic bytes of shared "
                f"memory; the limit of sm_{self._target} is {limit}"
            )


def check_shape(kernel: Kernel, grid: int, threads: int) -> None:
    if not 1 <= grid < 2**31:
        raise Fault(f"{kernel.name}: a grid has from 1 to 2**31 - 1 blocks, not {grid}")
    if not 1 <= threads <= 1024:
        raise Fault(f"{kernel.name}: a block has from 1 to 1024 threads, not {threads}")
    most = math.prod(kernel.directives.get("maxntid", [1024]))
    if threads > most:
        raise Fault(f"{kernel.name}: {threads} threads exceed .maxntid {most}")
    required = kernel.directives.get("reqntid", [threads])
    if required[:1] != [threads] or math.prod(required) != threads:
        raise Fault(f"{kernel.name}: {threads} threads do not match .reqntid {required}")


class Layout:
    """The addresses of the variables that a kernel uses."""

    def __init__(self, program: Program, memory: Memory):
        self.kernel, self.initial = program.kernel, program.slots.initial
        self.addresses: dict[str, int] = {}
        names = {initial for _, initial in self.initial}
        used = [variable for name, variable in self.kernel.variables.items() if name in names]
        self.parameter_bytes = self.place(self.kernel.parameters, 0)
        self.local_bytes = self.place([v for v in used if v.space == "local"], 0)
        # Dynamic arrays have no size, so they all begin where the static ones end.
        in_shared = [v for v in used if v.space == "shared"]
        in_shared.sort(key=lambda v: (v.size is None, -v.align))
        self.dynamic_start = self.place(in_shared, shared.START)
        for variable in used:
            if variable.space in ("global", "const"):
                contents = variable.contents.ljust(variable.size or 0, b"\0")
                self.addresses[variable.name] = memory.allocate(len(contents))
                memory.write(self.addresses[variable.name], np.frombuffer(contents, np.uint8))

    def place(self, variables: list[Variable], end: int) -> int:
        for variable in variables:
            self.addresses[variable.name] = end + -end % variable.align
            end = self.addresses[variable.name] + (variable.size or 0)
        return end

    def pass_arguments(self, arguments: Sequence[int | bytes]) -> PrivateMemory:
        name, parameters = self.kernel.name, self.kernel.parameters
        if len(arguments) != len(parameters):
            raise Fault(f"{name} takes {len(parameters)} arguments, not {len(arguments)}")
        space = PrivateMemory("parameter", 1, self.parameter_bytes)
        for parameter, given in zip(parameters, arguments, strict=True):
            is_struct = isinstance(given, bytes)
            argument = int.from_bytes(given, "little") if is_struct else operator.index(given)
            start, size = self.addresses[parameter.name], parameter.size or 0
            if not -(256**size) // 2 <= argument < 256**size:
                raise Fault(f"{name}: {argument} does not fit the {size} bytes of {parameter.name}")
            space.data[0, start : start + size] = list(
                (argument % 256**size).to_bytes(size, "little")
            )
            space.unwritten[0, start : start + size] = False
        return space

    def fill_registers(self, block: Block, grid: int) -> None:
        for bits, initial in self.initial:
            if initial is None:
                block.add_register(bits, None)
                continue
            if isinstance(initial, int):
                value = initial
            elif initial in SPECIAL:
                value = SPECIAL[initial](block.threads, block.index, grid)
            else:
                value = self.addresses[initial]
            block.add_register(bits, np.full(block.size, value, np.uint64).astype(BITS[bits]))
