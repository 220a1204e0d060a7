"""Decides whether a kernel's contraction can move into the kernels that read its result."""

from qcc.dialects import kernel
from qcc.dialects.composites import ScaledMatmulOp
from qcc.dialects.kernel import ContractOp, MapOp, ReadOp
from qcc.dialects.types import dtype_of
from qcc.passes.analysis import agreement
from qcc.passes.analysis.agreement import kind_of, sides_of
from qcc.passes.analysis.operands import plain_read
from qcc.passes.kernel.inlining.dataflow import has_fold
from qcc.passes.kernel.inlining.sites import Site, sites_of
from qcc.passes.kernel.splitting import split_divided_loop
from qcc.symbolic.dtypes import I32, NARROW
from qcc.targets import Target


def obstacle(producer: MapOp, target: Target) -> str | None:
    """Returns why it cannot, in words for `explain`, or None."""
    while any(split_divided_loop(site.kernel, site.at) for site in sites_of(producer)):
        pass
    sites = sites_of(producer)
    reduced = [site for site in sites if site.folds]
    share_a_reduction = len({site.folds[0] for site in reduced}) < len(reduced)
    if share_a_reduction or not all(_makes_groups(producer, site, target) for site in reduced):
        return "its contraction would be inside a reduction, other than over short groups of codes"
    if not _agrees_with_consumers(producer, sites, target):
        return (
            "its consumer has other rows and columns, other operand types, or too many contractions"
        )
    return None


def _makes_groups(producer: MapOp, site: Site, target: Target) -> bool:
    """Whether the reduction around a site runs over a batch of short contractions of codes, as in a
    block-scaled product that is spelled out."""
    contraction, reduction = producer.contractions[0], site.folds[0]
    if len(site.folds) > 1 or has_fold(reduction) or not _multiplies_codes(contraction):
        return False
    length = contraction.length.constant
    if length is None or (length > ScaledMatmulOp.LONGEST_GROUP and target.is_gpu):
        return False
    lhs, rhs = sides_of(contraction)
    pairs = zip(producer.block.args, site.at, strict=True)
    reduced_loops = {loop for loop, index in pairs if reduction.loops[0] in index.variables}
    return reduced_loops <= lhs & rhs


def _multiplies_codes(op: ContractOp) -> bool:
    """Whether its operands are integers or narrow floats."""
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


def _agrees_with_consumers(producer: MapOp, sites: list[Site], target: Target) -> bool:
    """Whether each consumer's contractions would have one atom, and the same rows and columns."""
    lhs, rhs = sides_of(producer.contractions[0])
    sides = {site.kernel: list(map(sides_of, site.kernel.contractions)) for site in sites}
    for site in sites:
        if len(set(map(kind_of, producer.contractions + site.kernel.contractions))) > 1:
            return False
        left, right = _consumer_loops(producer, lhs, site), _consumer_loops(producer, rhs, site)
        rows = _consumer_loops(producer, lhs - rhs, site)
        columns = _consumer_loops(producer, rhs - lhs, site)
        if rows & right or columns & left:  # such a loop would leave nothing to reuse
            return False
        sides[site.kernel].append((left, right))
    is_tiny = agreement.is_tiny(producer, target)
    return all(
        agreement.agree(op, own, is_tiny and agreement.is_tiny(op, target))
        for op, own in sides.items()
    )


def _consumer_loops(producer: MapOp, loops: frozenset[object], site: Site) -> frozenset[object]:
    """Returns the loops of a site's kernel that some of the producer's loops become."""
    pairs = zip(producer.block.args, site.at, strict=True)
    variables = (var for loop, index in pairs if loop in loops for var in index.variables)
    return frozenset(var.key for var in variables if var in site.kernel.loops)
