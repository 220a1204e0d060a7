"""Instructions that threads execute together: shuffles, reductions, ldmatrix, stmatrix and mma."""

import numpy as np

from qcc.simulator.block import Block, Register, Step, all_bits
from qcc.simulator.faults import forbid
from qcc.simulator.instructions.decoding import instruction, integer_type, mask_of
from qcc.simulator.instructions.rounding import FORMATS, fma64
from qcc.simulator.instructions.transfers import WINDOWS, store_to
from qcc.simulator.operands import Operands, elements
from qcc.simulator.parser import width_of


def require_whole_warps(block: Block) -> None:
    if not block.full or block.size % 32:
        warps = block.threads >> 5
        partial = np.bincount(warps)[warps] != 32
        forbid(partial, block.threads, "partial warp: all 32 threads must execute this together")


def lanes_of(block: Block, chosen: np.ndarray) -> np.ndarray:
    """Returns, for each active thread, the `chosen` lanes of its warp as a mask."""
    padded = np.zeros((block.size + 31) // 32 * 32, bool)
    padded[: block.size] = chosen
    return np.packbits(padded, bitorder="little").view(np.uint32)[block.threads >> 5]


def require_members(block: Block, register: Register) -> np.ndarray:
    """Checks that every live thread in the member mask is here, and returns the masks."""
    members, threads = block.read(register, "the member mask"), block.threads
    forbid(~members >> (threads & 31) & 1, threads, "the thread is not in its member mask")
    absent = members & lanes_of(block, block.live & ~block.active)
    forbid(absent, threads, "partial warp: a thread in the member mask is elsewhere")
    return members


@instruction("elect.sync")
def elect(operands: Operands) -> Step:
    results, members = operands.expect(2)
    lane, _, flag = results.partition("|")
    leader, is_leader = operands.target(lane, "b32"), operands.target(flag, "pred")
    mask = operands.source(members, "b32")

    def step(block: Block) -> None:
        present = require_members(block, mask).astype(np.int64) & lanes_of(block, block.active)
        lowest = np.log2(present & -present).astype(np.uint32)
        block.scatter(leader, lowest)
        block.scatter(is_leader, lowest == block.threads & 31)

    return step


@instruction("bar.warp.sync")
def warp_barrier(operands: Operands) -> Step:
    mask = operands.source(operands.expect(1)[0], "b32")

    def step(block: Block) -> None:
        # The race detector cannot record an order among only some of a warp's threads.
        whole = lanes_of(block, block.live) & ~require_members(block, mask) == 0
        block.spaces.shared.order_warps(block.threads[whole])

    return step


def shuffle_lanes(mode: str, b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lane that each thread reads, and whether the one it asked for was in range."""
    lane = np.arange(len(b)) & 31
    b, segment = b & 31, c >> 8 & 31
    first = lane & segment
    bound = first | c & 31 & ~segment
    asked = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first | b & ~segment}[mode]
    valid = asked >= bound if mode == "up" else asked <= bound
    return np.where(valid, asked, lane), valid


@instruction("shfl.sync.(up|down|bfly|idx).b32")
def shuffle(operands: Operands, mode: str) -> Step:
    results, *rest = operands.expect(5)
    result, _, flag = results.partition("|")
    target, in_range = operands.target(result, "b32"), operands.target(flag or "_", "pred")
    a, b, c, mask = (operands.source(text, "b32") for text in rest)

    def step(block: Block) -> None:
        present = np.zeros(block.size, np.uint32)
        present[block.threads] = require_members(block, mask) & lanes_of(block, block.active)
        lanes, valid = shuffle_lanes(mode, *(block.require(r, "the lane") for r in (b, c)))
        sources = np.minimum(np.arange(block.size) & -32 | lanes, block.size - 1)
        value = block.values[a.slot][sources]
        absent = all_bits(present >> lanes & 1 == 0, value.dtype)
        block.write(target, value, mask_of(block, a.slot)[sources] | absent)
        block.write(in_range, valid)

    return step


REDUCERS = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


@instruction("redux.sync.(add|min|max|and|or|xor).([usb]32)")
def reduce_lanes(operands: Operands, kind: str, type_: str) -> Step:
    result, source, members = operands.expect(3)
    target, value = operands.target(result, "b32"), operands.source(source, "b32")
    mask = operands.source(members, "b32")

    def step(block: Block) -> None:
        teams = (block.threads >> 5 << 32) | require_members(block, mask).astype(np.int64)
        values = block.read(value, "the operand").view(np.int32 if type_ == "s32" else np.uint32)
        totals = np.empty_like(values)
        for team in np.unique(teams):
            totals[teams == team] = REDUCERS[kind].reduce(values[teams == team], dtype=totals.dtype)
        block.scatter(target, totals.view(np.uint32))

    return step


@instruction("ldmatrix.sync.aligned.m8n8.x([124])(.trans)?(.shared(?:::cta)?)?.b16")
def load_matrix(operands: Operands, number: str, trans: str | None, shared: str | None) -> Step:
    results, place = operands.expect(2)
    count, address = int(number), operands.address(place)
    targets = [operands.target(text, "b32") for text in elements(results, count)]

    def step(block: Block) -> None:
        require_whole_warps(block)
        threads, addresses = block.threads, address(block) - (0 if shared else WINDOWS["shared"])
        if count < 4:  # Eight lanes give the rows of each matrix, and the rest are ignored.
            giving = threads & 31 < 8 * count
            threads, addresses = threads[giving], addresses[giving]
        rows = block.spaces.shared.load(threads, addresses, 16, by_warp=True)
        block.statistics.count_shared(threads, addresses, 16)
        matrices = rows.view(np.uint16).reshape(-1, count, 8, 8)
        matrices = matrices.swapaxes(2, 3) if trans else matrices
        # Lane l gets elements 2l and 2l + 1 of each matrix, counting along its rows.
        for index, target in enumerate(targets):
            block.scatter(target, matrices[:, index].ravel().view(np.uint32))

    return step


@instruction("stmatrix.sync.aligned.m8n8.x([124])(.trans)?.shared(?:::cta)?.b16")
def store_matrix(operands: Operands, number: str, trans: str | None) -> Step:
    place, values = operands.expect(2)
    count, address = int(number), operands.address(place)
    sources = [operands.source(text, "b32") for text in elements(values, count)]

    def step(block: Block) -> None:
        require_whole_warps(block)
        words = np.array([block.read(source, "the stored value") for source in sources])
        matrices = words.view(np.uint16).reshape(count, -1, 8, 8).swapaxes(0, 1)
        rows = np.ascontiguousarray(matrices.swapaxes(2, 3) if trans else matrices)
        giving = block.threads & 31 < 8 * count
        threads, addresses = block.threads[giving], address(block)[giving]
        store_to(block, "shared", threads, addresses, rows.view(np.uint8).reshape(-1, 16))

    return step


class Fragments:
    """The operands of an mma, as whole matrices with a leading axis for the warp.

    Every register is a strip of eight rows (columns, for B), one for each group of four lanes.
    The group's lanes hold consecutive runs of k. A's registers go down and then across, B's go
    along k, and C's come in pairs of neighbouring columns and then go down.
    """

    def __init__(self, operands: Operands, m: int, k: int, kind: str, total: str):
        d, a, b, c = operands.expect(4)
        self.m, self.k = m, k
        word = "f64" if kind == "f64" else "b32"
        self.strips = k * width_of(kind) // (4 * width_of(word))
        self.d = [operands.target(text, total) for text in elements(d, m // 4)]
        self.a = [operands.source(text, word) for text in elements(a, self.strips * m // 8)]
        self.b = [operands.source(text, word) for text in elements(b, self.strips)]
        self.c = [operands.source(text, total) for text in elements(c, m // 4)]

    def read(self, block: Block) -> list[np.ndarray]:
        """Returns the bits of A, B and C, each with a row for each register."""
        require_whole_warps(block)
        groups = self.a, self.b, self.c
        return [np.array([block.read(r, "the mma operand") for r in group]) for group in groups]

    def matrix_a(self, values: np.ndarray) -> np.ndarray:
        strips = values.reshape(self.strips, self.m // 8, -1, 8, self.k // self.strips)
        return strips.transpose(2, 1, 3, 0, 4).reshape(-1, self.m, self.k)

    def matrix_b(self, values: np.ndarray) -> np.ndarray:
        strips = values.reshape(self.strips, -1, 8, self.k // self.strips)
        return strips.transpose(1, 0, 3, 2).reshape(-1, self.k, 8)

    def registers(self, matrix: np.ndarray) -> np.ndarray:
        """Returns an m x 8 matrix in the fragment layout of C and D."""
        strips = matrix.reshape(-1, self.m // 8, 32, 2)
        return strips.transpose(1, 3, 0, 2).reshape(self.m // 4, -1)

    def write(self, block: Block, bits: np.ndarray) -> None:
        for target, row in zip(self.d, np.ascontiguousarray(bits), strict=True):
            block.scatter(target, row)


MMA = "mma.sync.aligned"


@instruction(f"{MMA}.m16n8k(16|32).row.col(.satfinite)?.s32.([su]8).([su]8).s32")
def mma_integer(operands: Operands, k: str, sat: str | None, a_kind: str, b_kind: str) -> Step:
    fragments = Fragments(operands, 16, int(k), a_kind, "s32")
    a_type, b_type = integer_type(a_kind), integer_type(b_kind)

    def step(block: Block) -> None:
        a, b, c = fragments.read(block)
        # float32 is quicker, and exact: 32 products of bytes stay below 2**24.
        left = fragments.matrix_a(a.view(a_type)).astype(np.float32)
        right = fragments.matrix_b(b.view(b_type)).astype(np.float32, order="C")
        total = fragments.registers(left @ right).astype(np.int64) + c.view(np.int32)
        if sat:
            total = np.minimum(np.maximum(total, -(2**31)), 2**31 - 1)
        fragments.write(block, total.astype(np.uint32))

    return step


@instruction(
    rf"{MMA}.m16n8k(8|16).row.col.f32.(b?f16).(\2).f32",
    f"{MMA}.m16n8k(4|8).row.col.f32.(tf32).(tf32).f32",
    f"{MMA}.m16n8k(32).row.col.f32.(e4m3|e5m2).(e4m3|e5m2).f32",
)
def mma_float(operands: Operands, k: str, *kinds: str) -> Step:
    fragments = Fragments(operands, 16, int(k), kinds[0], "f32")
    left, right, single = (FORMATS[kind] for kind in (*kinds, "f32"))

    def step(block: Block) -> None:
        a, b, c = fragments.read(block)
        product = fragments.matrix_a(left.decode(a)) @ fragments.matrix_b(right.decode(b))
        fragments.write(block, single.encode(fragments.registers(product) + single.decode(c)))

    return step


@instruction(f"{MMA}.m8n8k4.row.col(?:.rn)?.f64.f64.f64.f64")
def mma_double(operands: Operands) -> Step:
    fragments = Fragments(operands, 8, 4, "f64", "f64")

    def step(block: Block) -> None:
        a, b, c = (bits.view(np.float64) for bits in fragments.read(block))
        left, right, total = fragments.matrix_a(a), fragments.matrix_b(b), c.ravel()
        for k in range(4):
            pair = np.broadcast_arrays(left[:, :, k, None], right[:, None, k])
            x, y = (fragments.registers(matrix).ravel() for matrix in pair)
            total = fma64(x, y, total)
        fragments.write(block, total.reshape(c.shape).view(np.uint64))

    return step
