"""The tensor memory accelerator's copies, of runs of bytes and of a tensor map's boxes."""

import re
from collections.abc import Callable

import numpy as np

from qcc.simulator import tensor_map
from qcc.simulator.block import Block, Step
from qcc.simulator.clocks import Agent
from qcc.simulator.faults import Violation
from qcc.simulator.instructions.barriers import SHARED, mbarrier_at
from qcc.simulator.instructions.decoding import instruction
from qcc.simulator.instructions.transfers import load_from
from qcc.simulator.operands import Operands, constant, elements

Chunks = tuple[np.ndarray, ...]
"""For each 16 bytes: the global address, how many bytes exist there, and the shared address."""

_COMPLETION = "mbarrier::complete_tx::bytes"
_HINT = "(.L2::cache_hint)?"


def _one_thread(block: Block) -> int:
    return int(block.threads[0])


def _in_turn(action: Step) -> Step:
    """Runs a step for each active thread alone."""

    def step(block: Block) -> None:
        before = block.active
        for thread in block.threads:
            block.activate(np.arange(block.size) == thread)
            action(block)
        block.activate(before)

    return step


def _box(operands: Operands, text: str, rank: str, shared: str) -> Callable[[Block], Chunks]:
    if not (match := re.fullmatch(r"\[([^,]+),(\{.*\})\]", text)):
        raise Violation(f"{text} is not a tensor map and a corner")
    place, start = operands.address(f"[{match[1]}]"), operands.address(shared)
    corner = [operands.source(part, "b32") for part in elements(match[2], int(rank))]

    def chunks(block: Block) -> Chunks:
        if (at := int(place(block)[0])) % 64:
            raise Violation("a tensor map is aligned to 64 bytes")
        addresses = at + np.arange(0, tensor_map.BYTES, 16)
        data = load_from(block, None, block.threads.repeat(len(addresses)), addresses, 16)
        first = [int(block.read(part, "the corner").view(np.int32)[0]) for part in corner]
        return tensor_map.TensorMap.decoded(data.ravel()).chunks(first, int(start(block)[0]))

    return chunks


def _loading(operands: Operands, chunks: Callable[[Block], Chunks], mbarrier: str) -> Step:
    address = operands.address(mbarrier)

    def step(block: Block) -> None:
        sources, used, targets = chunks(block)
        data, inside = np.zeros((len(used), 16), np.uint8), used > 0
        if count := np.count_nonzero(inside):
            threads = block.threads.repeat(count)
            data[inside] = block.spaces.memory.load(threads, sources[inside], 16, used[inside])
            block.statistics.count_global(threads, sources[inside], int(used.sum()))
        found = mbarrier_at(block, int(address(block)[0]), block.threads)
        block.spaces.shared.write_async(_one_thread(block), targets, data, found.copies)
        found.update(more_bytes=-data.size)

    return _in_turn(step)


@instruction(f"cp.async.bulk.{SHARED}.global.{_COMPLETION}{_HINT}")
def load_run(operands: Operands, hint: str | None) -> Step:
    to, origin, count, mbarrier = operands.expect(4 + bool(hint))[:4]
    target, source = operands.address(to), operands.address(origin)
    size = operands.source(count, "b32")

    def chunks(block: Block) -> Chunks:
        if (length := int(block.read(size, "the size")[0])) % 16:
            raise Violation("a bulk copy moves a multiple of 16 bytes")
        offsets = np.arange(0, length, 16)
        return source(block) + offsets, np.full(len(offsets), 16), target(block) + offsets

    return _loading(operands, chunks, mbarrier)


@instruction(f"cp.async.bulk.tensor.([1-5])d.{SHARED}.global(?:.tile)?.{_COMPLETION}{_HINT}")
def load_box(operands: Operands, rank: str, hint: str | None) -> Step:
    to, tensor, mbarrier = operands.expect(3 + bool(hint))[:3]
    return _loading(operands, _box(operands, tensor, rank, to), mbarrier)


def _stores(block: Block, warp: int) -> Agent:
    reading = "the start of a bulk store that may still read it"
    return block.spaces.shared.clocks.agent(("stores", warp), reading=reading)


@instruction(f"cp.async.bulk.tensor.([1-5])d.global.{SHARED}(?:.tile)?.bulk_group{_HINT}")
def store_box(operands: Operands, rank: str, hint: str | None) -> Step:
    tensor, origin = operands.expect(2 + bool(hint))[:2]
    chunks = _box(operands, tensor, rank, origin)

    def step(block: Block) -> None:
        (targets, used, sources), thread = chunks(block), _one_thread(block)
        data = block.spaces.shared.read_async(thread, sources, 16, _stores(block, thread >> 5))
        inside = np.arange(16) < used[:, None]
        if count := np.count_nonzero(inside):
            addresses, threads = (targets[:, None] + np.arange(16))[inside], np.full(count, thread)
            block.spaces.memory.store(threads, addresses, data[inside][:, None])

    return _in_turn(step)


@instruction("cp.async.bulk.commit_group")
def commit_stores(operands: Operands) -> Step:
    operands.expect(0)

    def step(block: Block) -> None:
        for warp in block.warps.tolist():
            _stores(block, warp).epoch += 1

    return step


@instruction("cp.async.bulk.wait_group(?:.read)?")
def wait_for_stores(operands: Operands) -> Step:
    pending = constant(operands.expect(1)[0])

    def step(block: Block) -> None:
        for warp in block.warps.tolist():
            block.spaces.shared.clocks.finish(_stores(block, warp), np.array([warp]), pending)

    return step


@instruction(f"fence.proxy.async(?:.{SHARED})?")
def fence_proxy(operands: Operands) -> Step:
    operands.expect(0)
    return lambda block: block.spaces.shared.unfenced.fill(False)
