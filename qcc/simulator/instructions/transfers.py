"""Loads, stores and asynchronous copies."""

from collections.abc import Iterator

import numpy as np

from qcc.simulator.block import BITS, Block, Step
from qcc.simulator.faults import Violation, forbid
from qcc.simulator.instructions.decoding import instruction, integer_type, lanewise
from qcc.simulator.operands import Operands, constant, elements
from qcc.simulator.parser import width_of

# Where the spaces appear among generic addresses. Every allocation is above these.
WINDOWS = {"shared": 1 << 32, "local": 2 << 32, "param": 3 << 32}
HINTS = (
    "(?:.(?:nc|ca|cg|cs|lu|cv|wb|wt|L1::no_allocate|L[12]::evict_(?:normal|unchanged|first|last)"
    "|L2::(?:64|128|256)B|L2::cache_hint))*"
)
SHAPE = "(?:.v([24]))?.([bsu](?:8|16|32|64)|f32|f64)"


def load_from(
    block: Block,
    space: str | None,
    threads: np.ndarray,
    addresses: np.ndarray,
    size: int,
    is_cached: bool = False,
) -> np.ndarray:
    spaces = block.spaces
    if space is None:
        data = np.empty((len(threads), size), np.uint8)
        for name, part, within in resolve(addresses):
            data[part] = load_from(block, name, threads[part], within, size)
    elif space == "shared":
        data = spaces.shared.load(threads, addresses, size)
        block.statistics.count_shared(threads, addresses, size)
    elif space in ("local", "param"):
        private = spaces.local if space == "local" else spaces.parameters
        data = private.load(threads, addresses, size)
    else:
        data = spaces.memory.load(threads, addresses, size, None, is_cached)
        if space == "global":
            block.statistics.count_global(threads, addresses, data.size)
    return data


def store_to(
    block: Block, space: str | None, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray
) -> None:
    if space is None:
        for name, part, within in resolve(addresses):
            store_to(block, name, threads[part], within, data[part])
    elif space == "shared":
        block.spaces.shared.store(threads, addresses, data)
        block.statistics.count_shared(threads, addresses, data.shape[1])
    elif space == "local":
        block.spaces.local.store(threads, addresses, data)
    else:
        block.spaces.memory.store(threads, addresses, data)
        block.statistics.count_global(threads, addresses, data.size)


def resolve(addresses: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields each state space's name, a mask of the generic addresses in it, and their offsets."""
    rest = np.ones(len(addresses), bool)
    for space, start in WINDOWS.items():
        part = addresses >> 32 == start >> 32
        if part.any():
            yield space, part, addresses[part] - start
            rest &= ~part
    if rest.any():
        yield "global", rest, addresses[rest]


def access_size(count: int, kind: str) -> int:
    size = count * width_of(kind) // 8
    if size > 16:
        raise Violation("an access is at most 16 bytes")
    return size


@instruction(
    f"ld(?:.volatile|.weak)?(?:.(global|const|param|local|shared)(?:::cta)?)?({HINTS}){SHAPE}"
)
def load(operands: Operands, space: str | None, hints: str, count: str | None, kind: str) -> Step:
    texts = operands.expect(2 + ("cache_hint" in hints))
    targets = [operands.target(t, kind, wider=True) for t in elements(texts[0], int(count or 1))]
    address, dtype = operands.address(texts[1]), integer_type(kind)
    size = access_size(len(targets), kind)

    def step(block: Block) -> None:
        data = load_from(block, space, block.threads, address(block), size, ".nc" in hints)
        data = data.view(dtype)
        for target, column in zip(targets, data.T, strict=True):
            block.scatter(target, column.astype(BITS[target.bits]))

    return step


@instruction(f"st(?:.volatile|.weak)?(?:.(global|local|shared)(?:::cta)?)?({HINTS}){SHAPE}")
def store(operands: Operands, space: str | None, hints: str, count: str | None, kind: str) -> Step:
    texts = operands.expect(2 + ("cache_hint" in hints))
    sources = [operands.source(t, kind, wider=True) for t in elements(texts[1], int(count or 1))]
    address, bits = operands.address(texts[0]), width_of(kind)
    access_size(len(sources), kind)

    def step(block: Block) -> None:
        data = np.empty((len(block.threads), len(sources)), BITS[bits])
        for index, source in enumerate(sources):
            data[:, index] = block.read(source, "the stored value", bits)
        store_to(block, space, block.threads, address(block), data.view(np.uint8))

    return step


@instruction("cvta(.to)?.(global|const|local|shared|param)(?:::cta)?.u64")
def convert_address(operands: Operands, to: str | None, space: str) -> Step:
    start = np.uint64(WINDOWS.get(space, 0))
    return lanewise(operands, ["u64"] * 2, lambda a: a - start if to else a + start)


@instruction("mapa.shared::cluster.u32")
def map_to_block(operands: Operands) -> Step:
    """A cluster is one block, so another rank gives an address that is out of bounds."""
    return lanewise(operands, ["u32"] * 3, lambda address, rank: address * (rank == 0))


@instruction("prefetch(?:.global)?.(?:L1|L2(?:::evict_(?:last|normal))?)", "prefetch.tensormap")
def prefetch(operands: Operands) -> Step:
    operands.address(operands.expect(1)[0])
    return lambda block: None


@instruction("cp.async.(ca|cg).shared(?:::cta)?.global(.L2::cache_hint)?(?:.L2::(?:64|128|256)B)?")
def copy_async(operands: Operands, level: str, policy: str | None) -> Step:
    texts = operands.expect(4, 5)[:-1] if policy else operands.expect(3, 4)
    target = operands.address(texts[0])
    source = operands.address(texts[1])
    size = constant(texts[2])
    if size not in ((4, 8, 16) if level == "ca" else (16,)):
        raise Violation(f"cp.async.{level} cannot copy {size} bytes")
    # The last operand is the number of bytes to read, or a predicate that says to read none.
    amount = operands.declared(texts[-1])
    if not amount or amount.bits != 1:
        amount = operands.source(texts[-1], "u32")

    def step(block: Block) -> None:
        threads, given = block.threads, block.read(amount, "the source size")
        used = np.where(given, 0, size) if amount.bits == 1 else given.astype(np.int64)
        forbid(used > size, threads, "the source size exceeds the copy size")
        data = np.zeros((len(threads), size), np.uint8)
        reads = used.nonzero()[0]
        if len(reads):
            readers, sources, used = threads[reads], source(block)[reads], used[reads]
            total = int(used.sum())
            partial = used if total < size * len(reads) else None
            data[reads] = block.spaces.memory.load(readers, sources, size, partial)
            block.statistics.count_global(readers, sources, total)
        targets = target(block)
        block.spaces.shared.start_copy(threads, targets, data)
        block.statistics.count_shared(threads, targets, size)

    return step


@instruction("cp.async.commit_group")
def commit_group(operands: Operands) -> Step:
    operands.expect(0)
    return lambda block: block.spaces.shared.commit(block.active)


@instruction("cp.async.wait_group")
def wait_group(operands: Operands) -> Step:
    pending = constant(operands.expect(1)[0])
    return lambda block: block.spaces.shared.wait(block.active, pending)


@instruction("cp.async.wait_all")
def wait_all(operands: Operands) -> Step:
    operands.expect(0)

    def step(block: Block) -> None:
        block.spaces.shared.commit(block.active)
        block.spaces.shared.wait(block.active, 0)

    return step
