"""Fuses kernels by inlining: a read of a tensor becomes the body of the kernel that wrote it.

Kernels are visited last to first, so each sees its final consumers. There are no patterns: the
only questions are whether inlining would repeat real work, and whether the contractions of the
consumer would still agree on which loops are rows and which are columns. Constants are
left to be folded, except for dequantized weights, which must stay narrow in memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import cast

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph, kernel, module
from qcc.dialects.base import LoopValues
from qcc.dialects.kernel import ContractOp, FoldOp, MapOp, ReadOp, ReduceOp, kernel_of
from qcc.dialects.loaded_index import LoadIndexOp
from qcc.dialects.pointwise import ApplyOp, LiteralOp, LookupOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import agreement, kernels
from qcc.passes.analysis.agreement import kind_of, sides_of
from qcc.passes.analysis.carries import separate_carries
from qcc.passes.analysis.operands import plain_read, typical
from qcc.passes.kernel import extremes, guards, naming
from qcc.passes.kernel.merging import is_movable, merge, merge_siblings
from qcc.passes.kernel.splitting import split_divided_loop
from qcc.passes.settings import Settings
from qcc.symbolic.dtypes import FLOATS, I32, NARROW, width
from qcc.symbolic.expr import Expr, at_most, product, total
from qcc.symbolic.indexing import divisions
from qcc.targets import Target

MAX_STAGED_GROUP = 256  # whole groups must fit in shared memory
MAX_COPIES = 4
MAX_DIVISIONS = 8
_POINTWISE_DEPTH = 5
_REPEATED = "its elements are needed more than once, and would be computed each time"


Epilogues = set[Operation | SSAValue]
"""Kernels, calls and arguments of layers."""


@dataclass(frozen=True)
class Site:
    """The reads of one element within one block, in block order."""

    reads: list[ReadOp]
    at: tuple[Expr, ...]

    @property
    def kernel(self) -> MapOp:
        return kernel_of(self.reads[0])

    @property
    def in_operand(self) -> bool:
        return isinstance(self.reads[0].parent_op(), ContractOp)

    @property
    def evaluations(self) -> Expr:
        used = {var for index in self.at for var in index.variables}
        # `hoist-operands` will hoist an operand out of the loops that it does not depend on.
        loops = [var for var in self.kernel.loops if var in used or not self.in_operand]
        loops += [fold.loops[0] for fold in self.folds]
        count = product(cast(Expr, var.extent) for var in loops)
        # Padding adds points, at which nothing is read.
        is_padded = (
            self.reads[0].inside
            and not self.folds
            and all(v in used or v.extent == 1 for v in loops)
        )
        return memory_of(self.reads[0].source).elements if is_padded else count

    @property
    def has_windows(self) -> bool:
        """Whether it is in an operand whose rows overlap, as a convolution's do."""
        if not self.in_operand:
            return False
        k, loops = self.folds[0].loops[0], set(self.kernel.loops)
        slides = any(k in index.variables and loops & set(index.variables) for index in self.at)
        elements = memory_of(self.reads[0].source).elements
        return slides and typical(self.evaluations) > 1.5 * typical(elements)

    @property
    def folds(self) -> list[FoldOp]:
        """The reductions and contractions that enclose the reads, innermost first."""
        found, op = list[FoldOp](), self.reads[0].parent_op()
        while isinstance(op, FoldOp):
            found, op = [*found, op], op.parent_op()
        return found


def fuse(program: ModuleOp, settings: Settings) -> None:
    constant = kernels.constants(program)
    original = kernels.maps(program)
    epilogues = _after_contractions(program, constant)
    expanding = _expanding_constants(op for op in original if op in constant)
    for producer in agreement.inlining_order(original, constant, settings.target):
        if producer.parent is None or not _is_inlinable(producer):
            continue
        if producer not in constant and not guards.prepare(producer, producer in epilogues):
            obstacle = "its consumer reads it only where a predicate holds"
        elif not kernels.users(producer):  # splitting has shown that none of it is read
            obstacle = None
        elif _would_nest_divisions(producer):
            obstacle = "its consumers' subscripts would have too many divisions"
        elif producer not in constant and _feeds_windows(producer):
            obstacle = _REPEATED
        elif producer in constant and _is_reused_out_of_order(producer, constant):
            obstacle = "it is computed while compiling"
        elif _strands_loaded_index(producer):
            obstacle = "an index that is loaded from data would not be the same for a whole task"
        elif _is_view_or_literal(producer):
            obstacle = None
        elif producer in constant:
            sites = _sites(producer)
            weights = producer in expanding and all(
                _is_weight(producer, s, constant) for s in sites
            )
            obstacle = None if weights else "it is computed while compiling"
        elif _scales_groups(producer):
            obstacle = _REPEATED
        else:
            obstacle = _obstacle(producer, epilogues, settings.target)
        if obstacle:
            producer.attributes[kernels.KEPT] = StringAttr(obstacle)
        else:
            _inline(producer)
    guards.split_slow_kernels(program, settings.target)
    separate_carries(program)
    constant = kernels.constants(program)
    extremes.fuse_with_producers(
        [op for op in kernels.maps(program) if op not in constant], constant
    )
    running = [op for op in kernels.maps(program) if op not in constant]
    merge_siblings([op for op in running if not _is_grouped(op)], constant)
    merge_siblings([op for op in running if op.parent and _is_grouped(op)], constant)
    naming.name_kernels(program, constant)
    for op in (op for op in kernels.maps(program) if op not in constant):
        while split := split_divided_loop(
            op, [index for read in op.reads for index in read.exprs("at")]
        ):
            op = split
    kernels.remove_unused(program)
    for function in module.bodies(program):
        function.update_function_type()  # a result may now be a buffer


def _is_grouped(op: MapOp) -> bool:
    return any(contraction.group for contraction in op.contractions)


def _after_contractions(program: ModuleOp, constant: set[Operation]) -> Epilogues:
    """Returns the kernels downstream of a contraction or a gather, which duplicating them would
    duplicate too. A reduction to one scalar, such as a scale, ends that, since it is stored in any
    case. Every layer has contractions."""
    found: Epilogues = set()
    for function, calls in module.calls(program).items():
        pairs = zip(function.args, calls[-1].operands, strict=True)
        found.update(calls, (arg for arg, value in pairs if isinstance(value.owner, graph.CallOp)))
    for op in (op for op in kernels.maps(program) if op not in constant):
        if op.contractions or any(
            read.among or _is_among(read.source, found)
            for read in op.reads
            if _continues_epilogue(read)
        ):
            found.add(op)
    return found


def _is_among(value: SSAValue, epilogues: Epilogues) -> bool:
    return value in epilogues or value.owner in epilogues


def _continues_epilogue(read: ReadOp) -> bool:
    source = read.source.owner
    reduces = isinstance(source, MapOp) and (
        source.extremes or any(isinstance(op, ReduceOp) for op in source.block.ops)
    )
    return not reduces or memory_of(read.source).elements != 1


def _expanding_constants(constant: Iterable[MapOp]) -> set[Operation]:
    """Returns the constant pointwise kernels whose results are larger than their sources, as
    dequantized weights are."""

    def bits(value: SSAValue) -> int:
        memory = memory_of(value)
        return memory.elements.at({}) * width(memory.dtype)

    origins: dict[SSAValue, int] = {}
    found: set[Operation] = set()
    for op in constant:
        sources = {read.source for read in op.reads}
        needed, own = sum(origins.get(s) or bits(s) for s in sources), bits(op.outputs[0])
        origins[op.outputs[0]] = min(needed, own)
        plain = not _is_costly(op) and not any(isinstance(o, FoldOp) for o in op.block.ops)
        if plain and width(dtype_of(op.outputs[0])) >= 8 and own > needed:
            found.add(op)
    return found


def _is_weight(producer: MapOp, site: Site, constant: set[Operation]) -> bool:
    """Whether a site feeds only the right operand of a contraction that runs at run time, or is a
    scale for each of a sum's groups. For integers, only a lookup in a table is left until then."""
    op, is_float = site.reads[0].parent_op(), dtype_of(site.reads[0].result) in FLOATS
    if site.kernel in constant or not isinstance(op, ContractOp):
        return is_float and _sums_groups(op)
    looks_up = isinstance(producer.writes[0].value.owner, LookupOp)
    return (looks_up or dtype_of(op.result) != I32) and site.reads[0] not in kernel.reads_of(
        op.inputs[0]
    )


def _sums_groups(op: Operation | None) -> bool:
    """Whether an op is a reduction over an integer contraction, which may be yet to be inlined."""
    folds = _nearest_folds(op) if isinstance(op, ReduceOp) else ()
    return any(isinstance(fold, ContractOp) and dtype_of(fold.result) == I32 for fold in folds)


def _nearest_folds(op: MapOp | ReduceOp) -> Iterator[FoldOp]:
    """Yields the folds in an op's body, and in the kernels that a few pointwise ones lead to."""
    level: Iterable[Operation] = [op]
    for _ in range(_POINTWISE_DEPTH):
        ops = [inner for outer in level for inner in outer.regions[0].block.ops]
        yield from (inner for inner in ops if isinstance(inner, FoldOp))
        sources = (inner.source.owner for inner in ops if isinstance(inner, ReadOp))
        level = dict.fromkeys(source for source in sources if isinstance(source, MapOp))


def _scales_groups(producer: MapOp) -> bool:
    """Whether a kernel finishes a statistic of each group, which every column would repeat."""
    if not any(_sums_groups(user.parent_op()) for user in kernels.users(producer)):
        return False
    reduced = any(isinstance(fold, ReduceOp) for fold in _nearest_folds(producer))
    return reduced and _would_recompute(producer, _sites(producer))


def _is_costly(op: MapOp) -> bool:
    return any(
        (isinstance(inner, ApplyOp) and inner.FUNCTION.costly) or "among" in inner.properties
        for inner in op.block.ops
    )


def _is_inlinable(op: MapOp) -> bool:
    """Whether a kernel is still as `decompose` left it, and only kernels read it, directly."""
    readers, rank = kernels.users(op), len(op.block.args)
    plain = all(isinstance(r, ReadOp) and len(r.at.data) == rank and not r.among for r in readers)
    plain = plain and not (op.is_stage and any(cast(ReadOp, r).inside for r in readers))
    return len(op.outputs) == 1 and op.is_direct(op.writes[0]) and plain and is_movable(op)


def _is_view_or_literal(op: MapOp) -> bool:
    source = op.writes[0].value.owner
    plain = not _is_costly(op) and (not guards.is_choice(op))
    return isinstance(source, ReadOp | LiteralOp | kernel.IndexOp) and plain


def _is_transpose(op: MapOp) -> bool:
    """Whether a kernel is a view that only reorders its source, and moves the innermost axis."""
    read, inner = op.writes[0].value.owner, [loop for loop in op.loops if loop.extent != 1][-1:]
    if not isinstance(read, ReadOp) or memory_of(read.source).elements != product(op.bounds):
        return False
    offset = memory_of(read.source).offset(read.exprs("at"))
    return any(offset.stride(loop) not in (1, None) for loop in inner)


def _feeds_windows(op: MapOp) -> bool:
    """Whether a convolution reads a result that is computed, or that is transposed."""
    if not any(isinstance(user.parent_op(), ContractOp) for user in kernels.users(op)):
        return False
    slow = _is_transpose(op) or not _is_view_or_literal(op)
    return slow and any(site.has_windows for site in _sites(op))


def _is_reused_out_of_order(op: MapOp, constant: set[Operation]) -> bool:
    """Whether a constant is transposed, and a reduction reads it again and again, as it does
    depthwise weights. Folded, it is in the order in which vectors want it."""
    sites = _sites(op) if _is_transpose(op) else []
    reduced = all(s.folds and not s.kernel.contractions and s.kernel not in constant for s in sites)
    return bool(sites) and reduced and _would_recompute(op, sites)


def _would_nest_divisions(op: MapOp) -> bool:
    """Whether inlining would leave too many divisions in a subscript. Each reshape that does not
    simplify doubles them."""
    own = divisions(*(index for read in op.reads for index in read.at.data))
    return own > 0 and any(divisions(*site.at) > MAX_DIVISIONS for site in _sites(op))


def _strands_loaded_index(op: MapOp) -> bool:
    """Whether inlining would put a loaded index where it cannot be: in a kernel whose loops are
    fixed, under the loop of a fold, or outside the block that uses it."""
    readers = cast(list[ReadOp], kernels.users(op))
    if any(isinstance(inner, FoldOp) for inner in op.block.ops):
        if any(_own_loaded_indices(read) for read in readers):
            return True
    loops = {index for load in op.loaded_indices for index in load.index_operands}
    for site in _sites(op) if op.loaded_indices else ():
        pairs = zip(op.block.args, site.at, strict=True)
        used = {var for loop, index in pairs if loop in loops for var in index.variables}
        uniform = all(var.kind == "size" or var in site.kernel.loops for var in used)
        if site.kernel.ordered or site.kernel.is_stage or not uniform:
            return True
    return False


def _own_loaded_indices(read: ReadOp) -> list[Operation]:
    return [op for op in kernel.computing([read.result]) if isinstance(op, LoadIndexOp)]


def _sites(producer: MapOp) -> list[Site]:
    """Returns the places where a kernel's result is read. No read may be a gather."""
    by_block: dict[object, list[SSAValue]] = {}
    for user in kernels.users(producer):
        by_block.setdefault(user.parent, []).append(user.results[0])
    found: dict[object, Site] = {}
    for block, values in by_block.items():
        # None of them is in another's backward slice, so this only puts them in block order.
        for read in (op for op in kernel.computing(values) if isinstance(op, ReadOp)):
            at = read.exprs("at")
            key = block, at, read.exprs("inside"), read.fill
            found.setdefault(key, Site([], at)).reads.append(read)
    return list(found.values())


def _would_recompute(producer: MapOp, sites: list[Site]) -> bool:
    wanted = total(site.evaluations for site in sites)
    return not at_most(wanted, memory_of(producer.outputs[0]).elements)


def _obstacle(producer: MapOp, epilogues: Epilogues, target: Target) -> str | None:
    """Returns why inlining would not pay, in words for `explain`, or None if it would."""
    sites = _sites(producer)
    reduces = any(isinstance(op, ReduceOp) for op in producer.block.ops)
    cheap = not (producer.is_stage or producer in epilogues or reduces or _is_costly(producer))
    elsewhere = [site for site in sites if site.kernel.parent is not producer.parent]
    if elsewhere and (not cheap or guards.is_choice(producer) or any(s.folds for s in elsewhere)):
        return "a loop would repeat it"
    if any(site.kernel.ordered for site in sites) and (reduces or producer.contractions):
        return "its consumer runs in order"
    if guards.is_choice(producer) and (why := _obstacle_to_choice(producer, sites, target)):
        return why
    if reduces and any(site.folds for site in sites):
        return "its reduction would be inside another"
    if producer not in epilogues:
        if reduces and any(_follows_contraction(site.kernel, epilogues) for site in sites):
            return "its reduction could not be vectorized in a contraction's epilogue"
        costly = reduces or _is_costly(producer)
        return (
            _REPEATED
            if (_would_recompute(producer, sites) if costly else len(sites) > MAX_COPIES)
            else None
        )
    if any(site.in_operand for site in sites):
        return "it follows a contraction or a gather, and is an operand of another contraction"
    while _would_recompute(producer, sites) and _merge_two(sites):
        sites = _sites(producer)
    if _would_recompute(producer, sites):
        return _REPEATED
    return _obstacle_to_contraction(producer, target) if producer.contractions else None


def _obstacle_to_choice(producer: MapOp, sites: list[Site], target: Target) -> str | None:
    """A choice between predicated reads is too slow for a contraction's loop, and for that of a
    reduction unless loads have masks."""
    masks = guards.are_cheap(producer, target)
    if any(site.folds and (site.kernel.contractions or not masks) for site in sites):
        return "its predicates would be tested in an inner loop"
    return _REPEATED if _would_recompute(producer, sites) else None


def _obstacle_to_contraction(producer: MapOp, target: Target) -> str | None:
    while any(split_divided_loop(site.kernel, site.at) for site in _sites(producer)):
        pass
    sites = _sites(producer)
    grouped = [site for site in sites if site.folds]
    shared = len({site.folds[0] for site in grouped}) < len(grouped)
    if shared or not all(_makes_groups(producer, site, target) for site in grouped):
        return "its contraction would be inside a reduction, other than over short groups of codes"
    if not _contractions_agree(producer, sites, target):
        return (
            "its consumer has other rows and columns, other operand types, or too many contractions"
        )
    return None


def _follows_contraction(op: MapOp, epilogues: Epilogues) -> bool:
    return bool(op.contractions) or any(_is_among(read.source, epilogues) for read in op.reads)


def _makes_groups(producer: MapOp, site: Site, target: Target) -> bool:
    """Whether the reduction around a site runs over a batch of short integer contractions."""
    contraction, fold = producer.contractions[0], site.folds[0]
    lhs, rhs = sides_of(contraction)
    pairs = zip(producer.block.args, site.at, strict=True)
    moved = {loop for loop, index in pairs if fold.loops[0] in index.variables}
    length = contraction.length.constant
    fits = length is not None and (target.local_memory.cached or length <= MAX_STAGED_GROUP)
    alone = len(site.folds) == 1 and not any(isinstance(op, FoldOp) for op in fold.block.ops)
    return fits and _multiplies_codes(contraction) and alone and moved <= lhs & rhs


def _multiplies_codes(op: ContractOp) -> bool:
    """Whether its operands are integers or narrow floats, as those with scales for groups are."""
    reads = (read for operand in op.inputs for read in kernel.reads_of(operand))
    return dtype_of(op.result) == I32 or all(map(_reads_narrow, reads))


def _reads_narrow(read: ReadOp) -> bool:
    """Looks through the views and casts that are yet to be inlined."""
    while dtype_of(read.result) not in NARROW:
        op = read.source.owner
        if not isinstance(op, MapOp) or len(op.reads) != 1 or not plain_read(op.writes[0].value):
            return False
        read = op.reads[0]
    return True


def _inline(producer: MapOp) -> None:
    for site in _sites(producer):
        indices = dict(zip(producer.block.args, site.at, strict=True))
        value = guards.inlined(site.reads[0], producer.writes[0].value, indices)
        for read in site.reads:
            kernels.replace(read, [value])
    kernels.erase(producer)


def _contractions_agree(producer: MapOp, sites: list[Site], target: Target) -> bool:
    lhs, rhs = sides_of(producer.contractions[0])
    if any(
        len({kind_of(c) for c in producer.contractions + s.kernel.contractions}) > 1 for s in sites
    ):
        return False
    taken = {site.kernel: list(map(sides_of, site.kernel.contractions)) for site in sites}
    for site in sites:
        at = dict(zip(producer.block.args, site.at, strict=True))

        def loops(
            old: frozenset[object], at: LoopValues = at, site: Site = site
        ) -> frozenset[object]:
            variables = (var for loop in old for var in at[loop].variables)
            return frozenset(var.key for var in variables if var in site.kernel.loops)

        # A loop that both operands depend on would leave nothing to reuse.
        if loops(lhs - rhs) & loops(rhs) or loops(rhs - lhs) & loops(lhs):
            return False
        taken[site.kernel].append((loops(lhs), loops(rhs)))
    tiny = agreement.is_tiny(producer, target)
    return all(
        agreement.agree(op, sides, tiny and agreement.is_tiny(op, target))
        for op, sides in taken.items()
    )


def _merge_two(sites: list[Site]) -> bool:
    """Merges two consumers that read the same elements, and returns whether there were two."""
    for early, late in combinations(sites, 2):
        first, second = early.kernel, late.kernel
        if first is second or first.extents != second.extents:
            continue
        renamed = dict(zip(first.loops, map(Expr.of, second.loops), strict=True))
        same = tuple(index.substitute(renamed) for index in early.at) == late.at
        if same and not (first.contractions and second.contractions) and merge(first, second):
            return True
    return False
