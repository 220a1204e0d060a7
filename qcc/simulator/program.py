"""Decodes a kernel into basic blocks, and takes a thread block's threads through them."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from qcc.simulator.block import Block, Register, Step
from qcc.simulator.faults import Fault, Violation, fault_at

# Importing these fills the table of instructions.
from qcc.simulator.instructions import (  # noqa: F401
    bits,
    collectives,
    comparisons,
    conversions,
    floats,
    hopper,
    integers,
    transfers,
)
from qcc.simulator.instructions.decoding import find, instruction
from qcc.simulator.operands import Operands, Slots
from qcc.simulator.ordering import schedule
from qcc.simulator.parser import Kernel, Statement

BRANCHES = ("bra", "bra.uni")
EXITS = ("ret", "ret.uni", "exit")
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


class Program:
    def __init__(self, kernel: Kernel):
        self.kernel = kernel
        self.slots = Slots(kernel)
        statements = kernel.statements
        ends = (i + 1 for i, s in enumerate(statements) if s.mnemonic in BRANCHES + EXITS)
        cuts = sorted({0, len(statements), *kernel.labels.values(), *ends})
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
            basic_block.taken = (
                DONE if statement.mnemonic in EXITS else self.label(operands.expect(1)[0])
            )
            basic_block.guard = guard
            if not guard:
                basic_block.following = basic_block.taken
        else:
            decoder, groups = find(statement.mnemonic)
            step = decoder(operands, *groups)
            basic_block.steps.append((guard.around(step) if guard else step, statement))

    def label(self, name: str) -> int:
        if name not in self.kernel.labels:
            raise Violation(f"unknown label {name}")
        position = self.kernel.labels[name]
        return position if position < len(self.kernel.statements) else DONE

    def execute(self, block: Block, limit: int) -> None:
        waiting = {0: block.live} if self.order else {}  # threads, by their rank in the order
        issued: Counter[int] = Counter()
        while waiting:
            rank = min(waiting)
            start = self.order[rank] if rank >= 0 else ~rank
            basic_block, rank_here = self.basic_blocks[start], self.first_rank[start]
            block.activate(waiting.pop(rank))
            issued[start] += int(np.count_nonzero(np.bincount(block.threads >> 5)))
            limit -= len(basic_block.statements)
            for successor, threads in self.advance(block, basic_block, limit < 0):
                if successor == DONE:
                    block.live = block.live & ~threads
                else:
                    self.enqueue(waiting, rank_here, successor, threads)
        for start, warps in issued.items():
            for statement in self.basic_blocks[start].statements:
                block.statistics.instructions[statement.mnemonic] += warps

    def enqueue(
        self, waiting: dict[int, np.ndarray], rank: int, start: int, threads: np.ndarray
    ) -> None:
        if start in self.leaving:
            # LLVM turns an early return into a branch to the last `ret`. Taking it first
            # keeps those threads from counting as live at a barrier.
            rank = ~start
        elif self.first_rank[start] > rank:
            rank = self.first_rank[start]
        else:
            rank = self.last_rank[start]
        waiting[rank] = waiting[rank] | threads if rank in waiting else threads

    def advance(
        self, block: Block, basic_block: BasicBlock, runaway: bool
    ) -> list[tuple[int, np.ndarray]]:
        """Executes a basic block, and returns where the active threads go next."""
        statement = basic_block.statements[0]
        try:
            if runaway:
                raise Violation("runaway loop: the block has passed the module's step_limit")
            for step, statement in basic_block.steps:  # noqa: B007 (the handler names the statement)
                step(block)
            statement = basic_block.statements[-1]
            return branch(block, basic_block)
        except Violation as violation:
            raise blame(block, statement, violation) from None


def branch(block: Block, basic_block: BasicBlock) -> list[tuple[int, np.ndarray]]:
    if not basic_block.guard:
        return [(basic_block.taken, block.active)]
    passing = basic_block.guard.passing(block)
    sides = (basic_block.taken, passing), (basic_block.following, block.active & ~passing)
    return [(start, threads) for start, threads in sides if np.count_nonzero(threads)]


def blame(block: Block, statement: Statement, violation: Violation) -> Fault:
    thread = block.threads[0] if violation.thread is None else violation.thread
    cause = f"block {block.index}, thread {thread}: {violation}"
    return fault_at(statement.line, statement.text, cause)
