"""Hopper's asynchronous instructions: wgmma, bulk copies, and mbarriers with expect-tx."""

from dataclasses import dataclass, field

import numpy as np

from qcc.simulator.block import Block, Register, Step
from qcc.simulator.faults import Violation, forbid
from qcc.simulator.instructions.decoding import instruction, integer_type
from qcc.simulator.instructions.rounding import FORMATS
from qcc.simulator.operands import Operands, constant, elements
from qcc.simulator.shared import IN_FLIGHT, READY

GROUP = 128
SWIZZLE_BYTES = {0: 16, 1: 128, 2: 64, 3: 32}


@dataclass
class Mbarrier:
    expected: int
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0
    copies: list[tuple[int, np.ndarray]] = field(default_factory=list)


def barrier_at(block: Block, addresses: np.ndarray) -> Mbarrier:
    forbid(addresses != addresses[0], block.threads, "threads that name different mbarriers")
    if (found := block.spaces.shared.barriers.get(int(addresses[0]))) is None:
        raise Violation("the mbarrier is not initialized")
    return found


def require_one_thread(block: Block) -> None:
    if len(block.threads) != 1:
        raise Violation("this is supported only from one thread at a time")


SHARED = "shared(?:::cta)?"


@instruction(f"mbarrier.init.{SHARED}.b64")
def initialize(operands: Operands) -> Step:
    place, count = operands.expect(2)
    address, expected = operands.address(place), operands.source(count, "b32")

    def step(block: Block) -> None:
        require_one_thread(block)
        shared, at = block.spaces.shared, address(block)
        shared.store(block.threads, at, np.zeros((1, 8), np.uint8))
        shared.barriers[int(at[0])] = Mbarrier(int(block.read(expected, "the count")[0]))

    return step


@instruction(f"mbarrier.arrive.expect_tx.{SHARED}.b64")
def arrive(operands: Operands) -> Step:
    _, place, count = operands.expect(3)
    address, size = operands.address(place), operands.source(count, "b32")

    def step(block: Block) -> None:
        require_one_thread(block)
        barrier = barrier_at(block, address(block))
        barrier.arrived += 1
        barrier.awaited_bytes += int(block.read(size, "the byte count")[0])
        if barrier.arrived > barrier.expected:
            raise Violation("an arrival for the next phase, before any thread has awaited this one")

    return step


@instruction("cp.async.bulk.shared::(?:cluster|cta).global.mbarrier::complete_tx::bytes")
def copy_in_bulk(operands: Operands) -> Step:
    to, origin, count, mbarrier = operands.expect(4)
    target, source, barrier = map(operands.address, (to, origin, mbarrier))
    size = operands.source(count, "b32")

    def step(block: Block) -> None:
        require_one_thread(block)
        shared, length = block.spaces.shared, int(block.read(size, "the size")[0])
        if length % 16:
            raise Violation("a bulk copy moves a multiple of 16 bytes")
        offsets, start = np.arange(0, length, 16), int(target(block)[0])
        threads = np.full(len(offsets), block.threads[0])
        data = block.spaces.memory.load(threads, source(block) + offsets, 16)
        shared.claim(threads, start + offsets, 16)
        shared.state[start : start + length] = IN_FLIGHT
        barrier_at(block, barrier(block)).copies.append((start, data.ravel()))

    return step


@instruction(f"mbarrier.try_wait.parity.{SHARED}.b64")
def wait_for_phase(operands: Operands) -> Step:
    result, place, wanted = operands.expect(3)
    done, address = operands.target(result, "pred"), operands.address(place)
    parity = operands.source(wanted, "b32")

    def step(block: Block) -> None:
        shared, at = block.spaces.shared, address(block)
        shared.load(block.threads, at, 8)  # which finds a race with its initialization
        barrier = barrier_at(block, at)
        if np.any(block.read(parity, "the parity") & 1 == barrier.phase & 1):
            moved = sum(len(data) for _, data in barrier.copies)
            if barrier.arrived < barrier.expected or moved != barrier.awaited_bytes:
                raise Violation("deadlock: nothing can complete this phase of the mbarrier")
            for start, data in barrier.copies:
                span = slice(start, start + len(data))
                shared.data[span], shared.state[span], shared.writers[span] = data, READY, 0
                shared.unfenced[span] = False
            shared.barriers[int(at[0])] = Mbarrier(barrier.expected, phase=barrier.phase + 1)
        block.write(done, np.ones(block.size, bool))

    return step


@instruction(f"fence.proxy.async(?:.{SHARED})?")
def fence_proxy(operands: Operands) -> Step:
    operands.expect(0)
    return lambda block: block.spaces.shared.unfenced.fill(False)


def require_whole_groups(block: Block) -> None:
    groups = block.threads // GROUP
    partial = np.bincount(groups)[groups] != GROUP
    forbid(partial, block.threads, "partial warpgroup: all 128 threads must execute this together")


@instruction("wgmma.(fence|commit_group|wait_group).sync.aligned")
def synchronize_wgmma(operands: Operands, kind: str) -> Step:
    pending = [constant(text) for text in operands.expect(int(kind == "wait_group"))]

    def step(block: Block) -> None:
        require_whole_groups(block)
        shared = block.spaces.shared
        shared.registers_fenced |= kind == "fence"
        if kind == "commit_group":
            shared.wgmma_reads.append([])
        for count in pending:
            shared.wait_wgmma(count)

    return step


def matrix_in_shared(block: Block, descriptors: np.ndarray, rows: int) -> np.ndarray:
    """Returns, for each warpgroup, the rows of 32 bytes that its descriptor names."""
    matrices = []
    for threads, words in zip(
        block.threads.reshape(-1, GROUP), descriptors.reshape(-1, GROUP), strict=True
    ):
        forbid(words != words[0], threads, "the threads of a warpgroup differ in a descriptor")
        word = int(words[0])
        start, leading, stride = ((word >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        if word >> 49 & 7:
            raise Violation("a descriptor's base offset is not supported")
        width, (row, half) = SWIZZLE_BYTES[word >> 62], np.indices((rows, 2))
        at = start + row // 8 * stride + row % 8 * width + half * (leading if width == 16 else 16)
        at ^= (at >> 7) % (width // 16) << 4
        matrices.append(block.spaces.shared.start_wgmma_read(threads, at.ravel()).reshape(rows, 32))
    return np.stack(matrices)


@instruction(
    r"wgmma.mma_async.sync.aligned.m64n(\d+)k32.(s32).([su]8).([su]8)",
    r"wgmma.mma_async.sync.aligned.m64n(\d+)k16.(f32).(b?f16).(b?f16)",
)
def multiply(operands: Operands, columns: str, total: str, *kinds: str) -> Step:
    """Decodes a wgmma. Each warp has 16 rows, laid out as in an mma but with more columns."""
    in_registers, n = operands.texts[1].startswith("{"), int(columns)
    d, a, b, keep, *flags = operands.expect(4 if total == "s32" else 8 - in_registers)
    if list(map(constant, flags)) != [1, 1, 0, 0][: len(flags)]:
        raise Violation("negated and transposed operands are not supported")
    accumulators = [operands.target(text, total) for text in elements(d, n // 2)]
    left = [operands.source(text, "b32" if in_registers else "b64") for text in elements(a, 1, 4)]
    right, keeps = operands.source(b, "b64"), operands.source(keep, "pred")

    def read(block: Block, registers: list[Register]) -> np.ndarray:
        return np.array([block.read(register, "the wgmma operand") for register in registers])

    def values(data: np.ndarray, kind: str) -> np.ndarray:
        data = np.ascontiguousarray(data)
        numbers = (
            data.view(integer_type(kind))
            if total == "s32"
            else FORMATS[kind].decode(data.view(np.uint32))
        )
        return numbers.reshape(*data.shape[:2], -1).astype(np.float64)

    def step(block: Block) -> None:
        require_whole_groups(block)
        if not block.spaces.shared.registers_fenced:
            raise Violation("wgmma.fence must come before the first wgmma")
        if in_registers:  # [half of K, half of the rows, group, warp, row, word]
            words = read(block, left).reshape(2, 2, -1, 4, 8, 4).transpose(2, 3, 1, 4, 0, 5)
            lhs = words.reshape(-1, 64, 8)
        else:
            lhs = matrix_in_shared(block, read(block, left), 64)
        rhs = matrix_in_shared(block, read(block, [right]), n)
        product = values(lhs, kinds[0]) @ values(rhs, kinds[1]).mT
        pairs = product.reshape(-1, 2, 8, n // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
        result = pairs.reshape(n // 2, -1)
        if read(block, [keeps]).any():
            old = read(block, accumulators)
            result = result + (old.view(np.int32) if total == "s32" else FORMATS["f32"].decode(old))
        bits = (
            result.astype(np.int64).astype(np.uint32)
            if total == "s32"
            else FORMATS["f32"].encode(result)
        )
        for target, row in zip(accumulators, np.ascontiguousarray(bits), strict=True):
            block.scatter(target, row)

    return step
