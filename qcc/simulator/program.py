"""Decodes a kernel into basic blocks, and orders them."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from qcc.simulator.block import Block, Register, Step
from qcc.simulator.faults import Violation, fault_at

# Importing these fills the table of instructions.
from qcc.simulator.instructions import (  # noqa: F401
    atomics,
    barriers,
    bits,
    bulk,
    collectives,
    comparisons,
    conversions,
    floats,
    integers,
    transfers,
    wgmma,
)
from qcc.simulator.instructions.decoding import find, instruction
from qcc.simulator.operands import Operands, Slots
from qcc.simulator.ordering import schedule
from qcc.simulator.parser import Kernel, Statement

BRANCHES = ("bra", "bra.uni")
EXITS = ("ret", "ret.uni", "exit")
_MAY_WAIT = re.compile(r"bar(rier)?(\.cta)?\.sync|mbarrier\.try_wait|setmaxnreg")
_NEEDS_CLOCKS = re.compile(r"mbarrier|wgmma|cp\.async\.bulk")
DONE = -1  # the successor of a thread that exits


@instruction("trap")
def trap(operands: Operands) -> Step:
    def step(block: Block) -> None:
        raise Violation("the kernel trapped")

    return step


@dataclass
class Guard:
    predicate: Register
    negated: bool

    def passing(self, block: Block) -> np.ndarray:
        value = block.require(self.predicate, "the branch or guard")
        return block.active & (~value if self.negated else value)

    def around(self, inner: Step) -> Step:
        def step(block: Block) -> None:
            before, passing = block.active, self.passing(block)
            count = np.count_nonzero(passing)
            if count == len(block.threads):
                inner(block)
            elif count:
                block.activate(passing)
                inner(block)
                block.activate(before)

        return step


@dataclass
class BasicBlock:
    """Straight-line code, then a branch to `taken` if `guard` passes and else to `following`."""

    statements: list[Statement]
    taken: int
    following: int
    guard: Guard | None = None
    steps: list[tuple[Step, Statement]] = field(default_factory=list)

    @cached_property
    def span(self) -> int:
        """How many threads must be free to run it: a warp, or a warpgroup."""
        names = (statement.mnemonic for statement in self.statements)
        return 128 if any(name.startswith(("wgmma", "setmaxnreg")) for name in names) else 32


def _ends_basic_block(statement: Statement) -> bool:
    return statement.mnemonic in BRANCHES + EXITS or bool(_MAY_WAIT.match(statement.mnemonic))


def _needs_clocks(statement: Statement) -> bool:
    is_partial = re.match(r"bar(rier)?\.(?!warp)", statement.mnemonic) and statement.operands[1:]
    return bool(is_partial or _NEEDS_CLOCKS.match(statement.mnemonic))


class Program:
    def __init__(self, kernel: Kernel):
        self.kernel = kernel
        self.slots = Slots(kernel)
        statements = kernel.statements
        ends = (i + 1 for i, s in enumerate(statements) if _ends_basic_block(s))
        self.has_clocks = any(map(_needs_clocks, statements))
        cuts = sorted({0, len(statements), *kernel.labelled, *ends})
        self.basic_blocks = {
            start: self.decode_basic_block(start, end) for start, end in pairwise(cuts)
        }
        graph = {
            start: [s for s in (basic_block.taken, basic_block.following) if s != DONE]
            for start, basic_block in self.basic_blocks.items()
        }
        self.order = schedule(graph, 0) if graph else []
        self.last_rank = {start: rank for rank, start in enumerate(self.order)}
        self.first_rank = {start: rank for rank, start in reversed(list(enumerate(self.order)))}
        self.leaving = {DONE}  # the basic blocks from which a thread can only exit
        for start in reversed(self.order):
            basic_block = self.basic_blocks[start]
            if not basic_block.steps and {basic_block.taken, basic_block.following} <= self.leaving:
                self.leaving.add(start)

    def decode_basic_block(self, start: int, end: int) -> BasicBlock:
        following = end if end < len(self.kernel.statements) else DONE
        basic_block = BasicBlock(self.kernel.statements[start:end], following, following)
        for statement in basic_block.statements:
            try:
                self.decode(statement, basic_block)
            except Violation as violation:
                raise fault_at(statement.line, statement.text, violation) from None
        return basic_block

    def decode(self, statement: Statement, basic_block: BasicBlock) -> None:
        operands, guard = Operands(statement, self.slots), None
        if text := statement.guard:
            guard = Guard(operands.target(text.removeprefix("!"), "pred"), text.startswith("!"))
        if statement.mnemonic in BRANCHES + EXITS:
            basic_block.taken = DONE if statement.mnemonic in EXITS else self.label(operands)
            basic_block.guard = guard
            if not guard:
                basic_block.following = basic_block.taken
        else:
            decoder, groups = find(statement.mnemonic)
            step = decoder(operands, *groups)
            basic_block.steps.append((guard.around(step) if guard else step, statement))

    def label(self, operands: Operands) -> int:
        (name,), scope = operands.expect(1), operands.scope
        while name not in scope.labels:
            if not (scope := scope.parent):
                raise Violation(f"unknown label {name}")
        position = scope.labels[name]
        return position if position < len(self.kernel.statements) else DONE
