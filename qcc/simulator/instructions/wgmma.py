"""Hopper's wgmma, which completes only when its group is waited for.

The result is computed at once, but counts as undefined until then. Its mask of undefined bits is a
tag that names the group. A move carries the tag along, since ptxas coalesces such moves, and any
other instruction spoils it.
"""

import numpy as np

from qcc.simulator.block import Block, Register, Step
from qcc.simulator.clocks import Agent
from qcc.simulator.faults import Violation, forbid
from qcc.simulator.instructions.barriers import GROUP, require_whole_groups
from qcc.simulator.instructions.decoding import instruction, integer_type, mask_of
from qcc.simulator.instructions.rounding import FORMATS
from qcc.simulator.operands import Operands, constant, elements
from qcc.simulator.tensor_map import swizzled

SWIZZLE_BYTES = {0: 16, 1: 128, 2: 64, 3: 32}
_TAG, _EPOCHS = 0xA5000000, 1 << 24


def _groups(block: Block) -> list[int]:
    require_whole_groups(block)
    return (block.threads[::GROUP] // GROUP).tolist()


def _queue(block: Block, group: int) -> Agent:
    reading = "the start of a wgmma that may still read it"
    return block.spaces.shared.clocks.agent(("wgmma", group), reading=reading)


def _for_threads(block: Block, values: list[int]) -> np.ndarray:
    """Spreads a value for each active warpgroup over the block. The other threads get 0."""
    result = np.zeros(block.size, np.uint32)
    result[block.threads] = np.repeat(values, GROUP)
    return result


@instruction("wgmma.(fence|commit_group).sync.aligned")
def delimit_group(operands: Operands, kind: str) -> Step:
    operands.expect(0)

    def step(block: Block) -> None:
        for group in _groups(block):
            block.objects["fenced", group] = kind == "fence"
            _queue(block, group).epoch += kind != "fence"

    return step


@instruction("wgmma.wait_group.sync.aligned")
def wait_for_groups(operands: Operands) -> Step:
    pending = constant(operands.expect(1)[0])

    def step(block: Block) -> None:
        queues = {group: _queue(block, group) for group in _groups(block)}
        for group, queue in queues.items():
            block.spaces.shared.clocks.finish(queue, 4 * group + np.arange(4), pending)
        running = _for_threads(block, [max(q.epoch - pending, 0) for q in queues.values()])
        for slot in block.tainted:
            if (mask := block.unknown[slot]) is not None and mask.dtype == np.uint32:
                mask = np.where(mask ^ _TAG < running, np.uint32(0), mask)
                block.unknown[slot] = mask if mask.any() else None

    return step


def matrix_in_shared(
    block: Block, descriptors: np.ndarray, rows: int, transposed: bool = False
) -> np.ndarray:
    """Returns, for each warpgroup, the rows of 32 bytes that its descriptor names. A `transposed`
    matrix has 16-bit elements, and its columns are contiguous."""
    matrices, shared = [], block.spaces.shared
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
        if transposed:
            k, byte = np.indices((16, rows // 8)) * [[[1]], [[16]]]
            across, down = (stride, leading) if width == 16 else (leading, stride)
            at = start + k // 8 * down + k % 8 * width + byte // width * across + byte % width
        queue = _queue(block, int(threads[0]) // GROUP)
        data = shared.read_async(threads[0], swizzled(at, width).ravel(), 16, queue)
        data = (
            data.view(np.uint16).reshape(16, rows).T.copy().view(np.uint8) if transposed else data
        )
        matrices.append(data.reshape(rows, 32))
    return np.stack(matrices)


def _read(block: Block, registers: list[Register]) -> np.ndarray:
    return np.array([block.read(register, "the wgmma operand") for register in registers])


def _numbers(data: np.ndarray, kind: str) -> np.ndarray:
    data = np.ascontiguousarray(data)
    is_float = kind in FORMATS
    items = (
        FORMATS[kind].decode(data.view(np.uint32)) if is_float else data.view(integer_type(kind))
    )
    return items.reshape(*data.shape[:2], -1).astype(np.float64)


def _accumulators(block: Block, registers: list[Register], keeps: np.ndarray) -> np.ndarray:
    """Returns the bits to add to. A wgmma may take the result of one that is still running."""
    masks = np.array([mask_of(block, register.slot)[block.threads] for register in registers])
    in_flight = masks ^ _TAG < _EPOCHS
    cause = "the wgmma operand depends on an uninitialized register or undefined value"
    forbid(((masks != 0) & ~in_flight & keeps).T, block.threads, cause)
    _require_fence(block, np.count_nonzero(~in_flight, axis=0) > 0)
    return np.array([block.values[register.slot][block.threads] for register in registers]) * keeps


def _require_fence(block: Block, threads: np.ndarray) -> None:
    fenced = np.repeat([block.objects.get(("fenced", g), False) for g in _groups(block)], GROUP)
    cause = "wgmma.fence must come between a register's other uses and a wgmma"
    forbid(threads & ~fenced, block.threads, cause)


@instruction(
    r"wgmma.mma_async.sync.aligned.m64n(\d+)k32.(s32).([su]8).([su]8)",
    r"wgmma.mma_async.sync.aligned.m64n(\d+)k32.(f32).(e4m3|e5m2).(e4m3|e5m2)",
    r"wgmma.mma_async.sync.aligned.m64n(\d+)k16.(f32).(b?f16).(b?f16)",
)
def multiply(operands: Operands, columns: str, total: str, *kinds: str) -> Step:
    """Decodes a wgmma. Each warp has 16 rows, laid out as in an mma but with more columns."""
    in_registers, n = operands.texts[1].startswith("{"), int(columns)
    count = 4 if total == "s32" else 8 - in_registers if "16" in kinds[0] else 6
    d, a, b, keep, *flags = operands.expect(count)
    if any(constant(sign) != 1 for sign in flags[:2]):
        raise Violation("negated operands are not supported")
    transposes = [False, False, *(bool(constant(flag)) for flag in flags[2:])][-2:]
    accumulators = [operands.target(text, total) for text in elements(d, n // 2)]
    left = [operands.source(text, "b32" if in_registers else "b64") for text in elements(a, 1, 4)]
    right, keeps = operands.source(b, "b64"), operands.source(keep, "pred")

    def product(block: Block) -> np.ndarray:
        if in_registers:  # [half of K, half of the rows, group, warp, row, word]
            _require_fence(block, np.ones(len(block.threads), bool))
            words = _read(block, left).reshape(2, 2, -1, 4, 8, 4).transpose(2, 3, 1, 4, 0, 5)
            lhs = words.reshape(-1, 64, 8)
        else:
            lhs = matrix_in_shared(block, _read(block, left), 64, transposes[0])
        rhs = matrix_in_shared(block, _read(block, [right]), n, transposes[1])
        matrices = _numbers(lhs, kinds[0]) @ _numbers(rhs, kinds[1]).mT
        pairs = matrices.reshape(-1, 2, 8, n // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
        return pairs.reshape(n // 2, -1)

    def step(block: Block) -> None:
        tags = _for_threads(block, [_TAG | _queue(block, group).epoch for group in _groups(block)])
        old = _accumulators(block, accumulators, _read(block, [keeps])[0])
        bits = np.zeros((n // 2, block.size), np.uint32)
        if total == "s32":
            bits[:, block.threads] = product(block).astype(np.int64) + old
        else:
            single = FORMATS["f32"]
            bits[:, block.threads] = single.encode(product(block) + single.decode(old))
        for target, row in zip(accumulators, bits, strict=True):
            block.write(target, row, tags)

    return step
