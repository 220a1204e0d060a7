"""What a machine can do. Passes read these fields, and never the name."""

from dataclasses import dataclass, replace

from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import DType
from qcc.targets.atom import Atom

MAX_SCRATCH_BYTES = 2**26


@dataclass(frozen=True)
class Caches:
    """Bytes of data cache that one core has to itself."""

    l1: int = 32 * 1024
    l2: int = 1024 * 1024
    line: int = 64
    follows_streams: bool = False
    """Whether the hardware prefetches a stream so well that software only gets in its way."""


@dataclass(frozen=True)
class Core:
    """How fast one core of a CPU works, in round figures that suit the server cores of today.
    `passes/analysis/cycles.py` predicts times from these, and each atom has its own cycles."""

    gigahertz: float = 3
    loads: float = 2
    """Vectors that it loads from L1 in a cycle."""
    pointwise: float = 2
    """Vector instructions that it runs in a cycle."""
    latency: float = 3
    """Cycles until an accumulator can be added to again, given that tiles overlap a little."""
    loop_exit: float = 70
    """Cycles that the end of a K loop costs: a mispredicted branch, and draining the pipeline."""
    run_start: float = 20
    """Cycles that the start of a run of memory costs, before the hardware prefetches it."""
    bytes_from: tuple[float, float, float] = 32, 16, 6
    """Bytes that it gets in a cycle from L2, from L3 and from memory."""


@dataclass(frozen=True)
class Device:
    """The limits of a machine whose kernels run as blocks of cooperating threads."""

    shared_bytes: int  # for one block
    processors: int
    capability: tuple[int, int]

    exact: bool = False
    """Whether the code runs on this capability only, and not on later ones."""

    lanes: int = 32  # threads in a warp
    max_threads: int = 1024
    registers: int = 65536  # for one block

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability == self.capability or (capability > self.capability and not self.exact)


@dataclass(frozen=True)
class LocalMemory:
    """The memory that holds a task's own buffers."""

    name: str
    limit: int
    fast_bytes: int
    """How much of it a task can use without slowing down."""
    cached: bool
    """Whether it is ordinary memory behind the caches. Its size can then be a run-time size, and
    buffers that lie a power of two apart compete for cache sets."""


@dataclass(frozen=True)
class Target:
    name: str
    description: str

    triple: str
    cpu: str
    features: tuple[str, ...]
    """LLVM's names for what the code needs beyond the architecture's baseline."""

    vector_bytes: int
    registers: int
    atoms: tuple[Atom, ...]

    native: frozenset[str] = frozenset()
    """Which of these are single instructions: "fma", "round" (in all four directions), "f16" and
    "bf16" (casts from and to float32), "half_pairs" (bfloat16's `+ - *`, two at a time), the
    optional functions, "load_matrices" (a warp loads fragments from local memory) and
    "dependent_launch" (see `overlap-launches`). The passes do without the others."""

    caches: Caches = Caches()
    core: Core = Core()
    device: Device | None = None

    smallest_masked: int | None = None
    """The size in bytes of the narrowest element that a load or store can mask, if any."""
    byte_shuffle: str | None = None
    """The intrinsic that looks a vector of bytes up in a table of 16, if there is one."""
    spare_units: bool = False
    """Whether dot products leave some vector units idle, so that an epilogue can overlap them."""
    async_copies: bool = False
    """Whether operands reach local memory by asynchronous copies, which move aligned vectors of a
    row and convert nothing. Otherwise they are packed in the order in which the atom loads them."""
    proven: bool = True
    """Whether its code has been seen to run on silicon. If not, `host` checks it first."""
    default: bool = True
    """Whether `host` may mean it. One that has not been timed against its neighbour must be
    named."""

    @property
    def is_gpu(self) -> bool:
        """Whether a task is a block of threads. A thread's vector is then a row of scalar
        registers, and the assembler hoists invariants and schedules instructions by itself."""
        return self.device is not None

    @property
    def lanes(self) -> int:
        """The threads in a warp."""
        return self.device.lanes if self.device else 1

    @property
    def local_memory(self) -> LocalMemory:
        if self.device:
            return LocalMemory(
                "shared memory", self.device.shared_bytes, self.device.shared_bytes, cached=False
            )
        return LocalMemory("scratch", MAX_SCRATCH_BYTES, self.caches.l2 // 2, cached=True)

    @property
    def identity(self) -> str:
        """A text that identifies the target. Unlike its repr, which has a set, it is the same in
        every process."""
        return repr((replace(self, native=frozenset()), sorted(self.native)))

    def masks(self, dtype: DType) -> bool:
        """Whether a vector load of this type can leave out lanes, at little cost."""
        return self.smallest_masked is not None and dtype.itemsize >= self.smallest_masked

    def atom(self, name: str) -> Atom:
        for atom in self.atoms:
            if atom.name == name:
                return atom
        known = ", ".join(atom.name for atom in self.atoms)
        raise InvalidValue(f"target {self.name} has no atom {name!r}; it has {known}")
