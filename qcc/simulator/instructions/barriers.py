"""Instructions at which threads wait for each other: barriers, mbarriers and setmaxnreg."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from qcc.simulator.block import Block, Step, Wait
from qcc.simulator.clocks import MOST_AGENTS, Agent
from qcc.simulator.faults import Violation, forbid
from qcc.simulator.instructions.collectives import lanes_of, require_whole_warps
from qcc.simulator.instructions.decoding import instruction
from qcc.simulator.operands import Operands, constant

SHARED = "shared(?:::cta|::cluster)?"  # a cluster is one block
GROUP = 128
_ORDER = "(?:.(?:acquire|release))?(?:.(?:cta|cluster))?"
_POOL = 65536


def _no_clock() -> np.ndarray:
    return np.zeros(MOST_AGENTS, np.int32)


def parts(block: Block, *keys: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yields each combination of the active threads' keys, and a mask of those that have it."""
    for row in np.unique(np.array(keys, np.int64).T, axis=0).tolist():
        chosen = np.zeros(block.size, bool)
        chosen[block.threads] = np.all([k == v for k, v in zip(keys, row, strict=True)], axis=0)
        yield row, chosen


def warps_of(chosen: np.ndarray) -> np.ndarray:
    return np.unique(chosen.nonzero()[0] >> 5)


def require_whole_groups(block: Block) -> None:
    groups = block.threads // GROUP
    partial = np.bincount(groups)[groups] != GROUP
    forbid(partial, block.threads, "partial warpgroup: all 128 threads must execute this together")


@dataclass
class Barrier:
    """One use of a named barrier. It counts warps, as the hardware does."""

    expected: int
    arrived: int = 0
    waiting: list[np.ndarray] = field(default_factory=list)
    votes: list[bool] = field(default_factory=list)
    clock: np.ndarray = field(default_factory=_no_clock)

    def arrive(self, block: Block, chosen: np.ndarray, waits: bool) -> None:
        shared, warps = block.spaces.shared, warps_of(chosen)
        self.arrived += len(warps)
        self.clock = np.maximum(self.clock, shared.clocks.release(warps))
        self.waiting += [chosen] * waits
        if self.arrived > self.expected:
            raise Violation(f"more threads arrive than the barrier's {32 * self.expected}")
        if self.is_over() and self.waiting:
            together = np.any(self.waiting, axis=0)
            shared.clocks.acquire(warps_of(together), self.clock)
            if (block.live & ~together).any():
                shared.order_warps(together.nonzero()[0])
            else:
                shared.order_block()
                block.spaces.memory.order_block()
        elif waits:
            block.waits.append(Wait(chosen, self.is_over, lambda: self._deadlock(block)))

    def is_over(self) -> bool:
        return self.arrived == self.expected

    def _deadlock(self, block: Block) -> Violation:
        absent = int(np.argmax(~np.any(self.waiting, axis=0)))
        return Violation("deadlock: the barrier is not reached by this thread", absent)


@instruction("bar(?:.cta)?.(sync|arrive)", "barrier(?:.cta)?.(sync|arrive)(?:.aligned)?")
def barrier(operands: Operands, kind: str) -> Step:
    texts = operands.expect(2, 2 - (kind == "sync"))
    sources = [operands.source(text, "b32") for text in texts]

    def step(block: Block) -> None:
        if not block.converged and lanes_of(block, block.live & ~block.active).any():
            elsewhere = np.isin(np.arange(block.size) >> 5, block.warps) & ~block.active
            absent = int(np.argmax(block.live & elsewhere))
            raise Violation("the barrier is not reached by this thread, which is live", absent)
        for (name, *count), chosen in parts(
            block, *(block.read(s, "the barrier") for s in sources)
        ):
            if not 0 <= name < 16 or (count and count[0] % 32):
                raise Violation("a barrier's number is from 0 to 15, and it counts whole warps")
            expected = count[0] // 32 if count else len(warps_of(block.live))
            found = _current(block, name, expected)
            if count and found.expected != expected:
                raise Violation("the threads at a barrier differ in its count")
            found.arrive(block, chosen, waits=kind == "sync")

    return step


@instruction("bar(?:.cta)?.red.(and|or).pred", "barrier(?:.cta)?.red.(and|or)(?:.aligned)?.pred")
def vote_at_barrier(operands: Operands, kind: str) -> Step:
    """A barrier of the whole block, which also combines a predicate from each thread."""
    result, name, vote = operands.expect(3)
    target, source = operands.target(result, "pred"), operands.source(vote, "pred")
    number = operands.source(name, "b32")

    def step(block: Block) -> None:
        require_whole_warps(block)
        active, name = block.active, int(block.read(number, "the barrier")[0])
        found = _current(block, name, len(warps_of(block.live)))
        found.votes += block.read(source, "the vote").tolist()
        found.arrive(block, active, waits=True)
        block.activate(np.any(found.waiting, axis=0))  # those that came earlier get it too
        block.write(target, np.full(block.size, (any if kind == "or" else all)(found.votes)))
        block.activate(active)

    return step


def _current(block: Block, name: int, expected: int) -> Barrier:
    if (found := block.objects.get(name)) is None or found.is_over():
        found = block.objects[name] = Barrier(expected)
    return found


@dataclass
class Mbarrier:
    expected: int
    copies: Agent
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0
    clock: np.ndarray = field(default_factory=_no_clock)
    completed: np.ndarray = field(default_factory=_no_clock)
    """What the last completed phase orders before a thread that sees it."""

    def update(self, arrivals: int = 0, more_bytes: int = 0) -> None:
        self.arrived += arrivals
        self.awaited_bytes += more_bytes
        if self.arrived > self.expected:
            raise Violation(f"more arrivals in one phase than the mbarrier's {self.expected}")
        if self.arrived == self.expected and not self.awaited_bytes:
            self.clock[self.copies.number] = self.copies.epoch
            self.completed, self.arrived, self.phase = self.clock.copy(), 0, self.phase + 1
            self.copies.epoch += 1


def mbarrier_at(block: Block, address: int, threads: np.ndarray) -> Mbarrier:
    if (found := block.objects.get(("mbarrier", address))) is None:
        raise Violation("the mbarrier is not initialized", int(threads[0]))
    block.spaces.shared.load(threads, np.full(len(threads), address), 8)  # a race with its init
    return found


@instruction(f"mbarrier.init.{SHARED}.b64")
def initialize(operands: Operands) -> Step:
    place, count = operands.expect(2)
    address, expected = operands.address(place), operands.source(count, "b32")

    def step(block: Block) -> None:
        shared, at = block.spaces.shared, address(block)
        shared.store(block.threads, at, np.zeros((len(at), 8), np.uint8))
        for own, number in zip(at.tolist(), block.read(expected, "the count"), strict=True):
            copies = shared.clocks.agent(("copies", own), "a bulk copy that may be in flight")
            block.objects["mbarrier", own] = Mbarrier(int(number), copies)

    return step


@instruction(f"mbarrier.inval.{SHARED}.b64")
def invalidate(operands: Operands) -> Step:
    address = operands.address(operands.expect(1)[0])

    def step(block: Block) -> None:
        for own in address(block).tolist():
            block.objects.pop(("mbarrier", own), None)

    return step


@instruction(f"mbarrier.arrive(.expect_tx)?{_ORDER}.{SHARED}.b64")
def arrive(operands: Operands, expects: str | None) -> Step:
    state, place, *rest = operands.expect(3, 3 if expects else 2)
    address, amount = operands.address(place), operands.source([*rest, "1"][0], "b32")
    if state != "_":
        raise Violation("an mbarrier's state is not supported; wait on its parity")

    def step(block: Block) -> None:
        for (at, number), chosen in parts(block, address(block), block.read(amount, "the count")):
            threads = chosen.nonzero()[0]
            found = mbarrier_at(block, at, threads)
            released = block.spaces.shared.clocks.release(warps_of(chosen))
            found.clock = np.maximum(found.clock, released)
            total = number * len(threads)
            found.update(*((len(threads), total) if expects else (total,)))

    return step


@instruction(f"mbarrier.(try|test)_wait.parity{_ORDER}.{SHARED}.b64")
def wait_for_phase(operands: Operands, kind: str) -> Step:
    """try_wait may suspend a thread for as long as it likes, and here that is until it is true."""
    result, place, wanted = operands.expect(3, 4)[:3]
    done, address = operands.target(result, "pred"), operands.address(place)
    parity = operands.source(wanted, "b32")

    def waiting(block: Block, at: int, odd: int, chosen: np.ndarray) -> Wait:
        found = mbarrier_at(block, at, chosen.nonzero()[0])

        def is_over() -> bool:
            if over := found.phase & 1 != odd:
                block.spaces.shared.clocks.acquire(warps_of(chosen), found.completed)
            return over

        cause = "deadlock: nothing can complete this phase of the mbarrier"
        return Wait(chosen, is_over, lambda: Violation(cause))

    def step(block: Block) -> None:
        answers = np.ones(block.size, bool)
        for key, chosen in parts(block, address(block), block.read(parity, "the parity") & 1):
            if not (wait := waiting(block, key[0], key[1], chosen)).is_over():
                block.waits += [wait] * (kind == "try")
                answers[chosen] = kind == "try"
        block.write(done, answers)

    return step


@instruction("fence.mbarrier_init.release.cluster")
def fence_initialization(operands: Operands) -> Step:
    """It is for the other blocks of a cluster."""
    operands.expect(0)
    return lambda block: None


@instruction("setmaxnreg.(inc|dec).sync.aligned.u32")
def set_registers(operands: Operands, way: str) -> Step:
    """A warpgroup that wants more registers waits until others have given them up."""
    count = constant(operands.expect(1)[0])
    if count % 8 or not 24 <= count <= 256:
        raise Violation("a thread has from 24 to 256 registers, in eights")
    limit = operands.slots.kernel.directives.get("maxnreg", [256])[0]

    def request(held: np.ndarray, pool: int, group: int, chosen: np.ndarray) -> Wait:
        def is_over() -> bool:
            if fits := held.sum() - held[group] + count <= pool:
                held[group] = count
            return bool(fits)

        cause = "deadlock: no warpgroup gives up the registers that this one asks for"
        return Wait(chosen, is_over, lambda: Violation(cause))

    def step(block: Block) -> None:
        require_whole_groups(block)
        first, groups = min(limit, _POOL // block.size // 8 * 8), -(-block.size // GROUP)
        held = block.objects.setdefault("registers", np.full(groups, first))
        for (group,), chosen in parts(block, block.threads // GROUP):
            if count < held[group] if way == "inc" else count > held[group]:
                raise Violation(f"the warpgroup has {held[group]} registers")
            if not (wait := request(held, first * groups, group, chosen)).is_over():
                block.waits.append(wait)

    return step
