"""The reasons to keep a kernel apart. Each function returns one, in words for `explain`, or None.

To remove an obstacle, some of them split or merge the kernel's consumers.
"""

from itertools import combinations

from qcc.dialects import kernel
from qcc.dialects.kernel import ContractOp, MapOp
from qcc.dialects.loaded_index import LoadIndexOp
from qcc.dialects.pointwise import ApplyOp, LookupOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.kernel import guards
from qcc.passes.kernel.inlining import contractions
from qcc.passes.kernel.inlining.dataflow import (
    Dataflow,
    has_fold,
    is_costly,
    is_transpose,
    is_view_or_literal,
    reduces,
)
from qcc.passes.kernel.inlining.sites import Site, sites_of, would_recompute
from qcc.passes.kernel.merging import merge
from qcc.passes.kernel.splitting import split_divided_loop, unroll
from qcc.symbolic.dtypes import FLOATS, I32
from qcc.symbolic.expr import Expr
from qcc.symbolic.indexing import divisions
from qcc.targets import Target

MAX_COPIES = 4
MAX_DIVISIONS = 8

_REPEATED = "its elements are needed more than once, and would be computed each time"
_FOLDED = "it is computed while compiling"


def to_constant(producer: MapOp, flow: Dataflow) -> str | None:
    """A constant is left to be folded, unless it is a view, or weights that must stay narrow."""
    sites = sites_of(producer)
    obstacle = _to_addressing(producer, sites)
    if obstacle or not sites:
        return obstacle
    if _is_kept(producer) or _is_reread_out_of_order(producer, sites, flow):
        return _FOLDED
    if is_view_or_literal(producer) or _is_one_step_of_a_fold(producer, sites, flow):
        return None
    if producer in flow.expanding and all(_is_weight(producer, site, flow) for site in sites):
        return None
    return _FOLDED


def _is_one_step_of_a_fold(producer: MapOp, sites: list[Site], flow: Dataflow) -> bool:
    """Whether it only shifts or masks bytes for one other constant. Apart, each such step would be
    a pass over all of a model's weights."""
    (site, *others), result = sites, memory_of(producer.outputs[0])
    if others or site.kernel not in flow.constants or site.folds or result.dtype.itemsize > 1:
        return False
    is_pointwise = not any(op.regions for op in producer.block.ops)
    return is_pointwise and site.kernel.bounds == producer.bounds


def to_kernel(producer: MapOp, flow: Dataflow, target: Target) -> str | None:
    if not guards.prepare(producer, producer in flow.epilogues):
        return "its consumer reads it only where a predicate holds"
    sites = sites_of(producer)
    obstacle = _to_addressing(producer, sites)
    if obstacle or not sites:  # splitting may have shown that none of it is read
        return obstacle
    if _is_kept(producer):
        return _REPEATED
    is_view = is_view_or_literal(producer)
    if any(site.in_windows for site in sites) and (not is_view or is_transpose(producer)):
        return _REPEATED
    if is_view:
        return None
    if producer in flow.statistics and any(site.scales_groups for site in sites):
        if would_recompute(producer, sites):  # for every column
            return _REPEATED
    obstacle = _to_nesting(producer, sites, flow, target)
    if obstacle:
        return obstacle
    if producer in flow.epilogues:
        return _to_epilogue(producer, sites, flow, target)
    return _to_prologue(producer, sites, flow)


def _is_kept(producer: MapOp) -> bool:
    op = producer.writes[0].value.owner
    return isinstance(op, ApplyOp) and op.FUNCTION.name == "keep"


def _to_addressing(producer: MapOp, sites: list[Site]) -> str | None:
    # Each reshape that does not simplify doubles the divisions.
    divides = divisions(*(index for read in producer.reads for index in read.at.data)) > 0
    if divides and any(divisions(*site.at) > MAX_DIVISIONS for site in sites):
        return "its consumers' subscripts would have too many divisions"
    if any(_misplaces_loaded_index(producer, site) for site in sites):
        return "an index that is loaded from data would not be the same for a whole task"
    return None


def _misplaces_loaded_index(producer: MapOp, site: Site) -> bool:
    """A loaded index is used only in its own block, and depends only on loops that `collapse` can
    make the batch."""
    if has_fold(producer):
        if any(isinstance(op, LoadIndexOp) for op in kernel.computing([site.reads[0].result])):
            return True
    loads = producer.loaded_indices
    if not loads:
        return False
    if site.kernel.ordered or site.kernel.is_stage:
        return True
    loops = {index for load in loads for index in load.index_operands}
    pairs = zip(producer.block.args, site.at, strict=True)
    used = {var for loop, index in pairs if loop in loops for var in index.variables}
    return any(var.kind != "size" and var not in site.kernel.loops for var in used)


def _is_reread_out_of_order(producer: MapOp, sites: list[Site], flow: Dataflow) -> bool:
    """Whether a constant is transposed, and a reduction reads it again and again, as it does
    depthwise weights, or the scales of groups. Folded, it is in the order that vectors want."""

    def is_reduced(site: Site) -> bool:
        return bool(site.folds) and not site.in_operand and site.kernel not in flow.constants

    return (
        is_transpose(producer) and all(map(is_reduced, sites)) and would_recompute(producer, sites)
    )


def _is_weight(producer: MapOp, site: Site, flow: Dataflow) -> bool:
    """Whether a site feeds only the right operand of a contraction that runs at run time, or is a
    scale for each of its groups. For integers, only a lookup in a table is left until then."""
    read = site.reads[0]
    contraction = read.parent_op()
    if site.kernel in flow.constants:
        return False
    if not isinstance(contraction, ContractOp):
        return dtype_of(read.result) in FLOATS and site.scales_groups
    if read in kernel.reads_of(contraction.inputs[0]):
        return False
    return dtype_of(contraction.result) != I32 or isinstance(
        producer.writes[0].value.owner, LookupOp
    )


def _to_nesting(producer: MapOp, sites: list[Site], flow: Dataflow, target: Target) -> str | None:
    """Finds what keeps a kernel out of the loops that enclose its reads."""
    is_choice, is_reduction = guards.is_choice(producer), reduces(producer)
    in_tasks = [site for site in sites if site.kernel.parent is not producer.parent]
    if in_tasks:
        is_heavy = producer in flow.epilogues or is_reduction or is_costly(producer)
        if is_heavy or producer.is_stage or is_choice or any(site.folds for site in in_tasks):
            return "a loop would repeat it"
    if any(site.kernel.ordered for site in sites):
        if has_fold(producer) or producer in flow.products:
            return "its consumer runs in order"
    if is_choice:
        # A choice is too slow for a contraction's loop, and for a reduction's without masked loads.
        has_masks = guards.are_cheap(producer, target)
        if any(site.folds and (site.kernel.contractions or not has_masks) for site in sites):
            return "its predicates would be tested in an inner loop"
        if would_recompute(producer, sites):
            return _REPEATED
    if is_reduction and any(site.folds for site in sites):
        return "its reduction would be inside another"
    return None


def _to_prologue(producer: MapOp, sites: list[Site], flow: Dataflow) -> str | None:
    """A kernel that follows no contraction may be duplicated a few times, if it is cheap."""
    if reduces(producer) and any(flow.follows_contraction(site.kernel) for site in sites):
        return "its reduction could not be vectorized in a contraction's epilogue"
    if reduces(producer) or is_costly(producer):
        return _REPEATED if would_recompute(producer, sites) else None
    return _REPEATED if len(sites) > MAX_COPIES else None


def _to_epilogue(producer: MapOp, sites: list[Site], flow: Dataflow, target: Target) -> str | None:
    """A contraction, and whatever follows it, is computed only once."""
    if any(site.in_operand for site in sites):
        return "it follows a contraction or a gather, and is an operand of another contraction"
    while would_recompute(producer, sites):
        if not (_merge_two_consumers(sites) or _unroll_pairs(producer, sites, flow, target)):
            return _REPEATED
        sites = sites_of(producer)
    return contractions.obstacle(producer, target) if producer.contractions else None


def _unroll_pairs(producer: MapOp, sites: list[Site], flow: Dataflow, target: Target) -> bool:
    """Unrolls a consumer's loop over pairs whose members need each other, as in RoPE, and returns
    whether there was one. The halves of the weights then make two products with one epilogue, which
    spares a GPU a launch."""
    if not target.is_gpu or len(sites) != 2 or sites[0].kernel is not sites[1].kernel:
        return False
    op, (first, second) = sites[0].kernel, sites
    if op.is_stage or op.ordered or op.loaded_indices or has_fold(op):
        return False
    if not _has_constant_weights(producer, flow):
        return False
    if split_divided_loop(op, [*first.at, *second.at]):  # which may bring that loop to light
        return True
    for var in (var for var in op.loops if var.extent == 2):
        if tuple(index.substitute({var: 1 - Expr.of(var)}) for index in first.at) == second.at:
            return bool(unroll(op, op.loops.index(var)))
    return False


def _has_constant_weights(op: MapOp, flow: Dataflow) -> bool:
    """Whether an epilogue follows only products whose weights can be reordered for nothing."""
    if op.contractions:
        reads = (read for c in op.contractions for read in kernel.reads_of(c.inputs[1]))
        return all(kernels.is_constant(read.source, flow.constants) for read in reads)
    before = [read.source.owner for read in op.reads if read.source.owner in flow.epilogues]
    return bool(before) and all(
        isinstance(o, MapOp) and _has_constant_weights(o, flow) for o in before
    )


def _merge_two_consumers(sites: list[Site]) -> bool:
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
