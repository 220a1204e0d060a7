"""The passes, in the order in which they run. Each changes a module in place."""

from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp

from qcc.passes.gpu.insert_barriers import insert_barriers
from qcc.passes.gpu.merge_launches import merge_launches
from qcc.passes.gpu.overlap_launches import overlap_launches
from qcc.passes.gpu.pipeline import pipeline
from qcc.passes.gpu.specialize_warps import specialize_warps
from qcc.passes.gpu.split_scans import split_scans
from qcc.passes.gpu.stage_shared import stage_shared
from qcc.passes.gpu.swizzle_buffers import swizzle_buffers
from qcc.passes.graph.approximation import approximate
from qcc.passes.graph.canonicalize import canonicalize
from qcc.passes.graph.clip_weights import clip_weights
from qcc.passes.graph.decompose import decompose
from qcc.passes.graph.outline_layers import outline_layers
from qcc.passes.kernel.chaining import chain
from qcc.passes.kernel.collapse import collapse
from qcc.passes.kernel.fold_constants import fold_constants
from qcc.passes.kernel.fuse import fuse
from qcc.passes.kernel.hoist_operands import hoist_operands
from qcc.passes.kernel.legalize import legalize
from qcc.passes.kernel.merge_rows import merge_rows
from qcc.passes.kernel.pack import pack
from qcc.passes.kernel.reuse_buffers import reuse_buffers
from qcc.passes.kernel.scheduling import schedule
from qcc.passes.kernel.split_reductions import split_reductions
from qcc.passes.settings import Settings
from qcc.passes.tile.assign_layouts import assign_layouts
from qcc.passes.tile.bufferize import bufferize
from qcc.passes.tile.deduplicate import deduplicate
from qcc.passes.tile.math import expand_math
from qcc.passes.tile.place_buffers import place_buffers
from qcc.passes.tile.prefetch import prefetch
from qcc.passes.tile.split_edges import split_edges
from qcc.passes.tile.stage_operands import stage_operands
from qcc.passes.tile.tiling import tile
from qcc.passes.vector.cleanup import cleanup
from qcc.passes.vector.outline import outline
from qcc.passes.vector.vectorize import vectorize

__all__ = ["PASSES", "Settings"]

PASSES: dict[str, Callable[[ModuleOp, Settings], None]] = {
    # Tensors
    "canonicalize": canonicalize,
    "approximate": approximate,
    "outline-layers": outline_layers,
    "clip-weights": clip_weights,
    "decompose": decompose,
    "fuse": fuse,
    "chain": chain,
    "reuse-buffers": reuse_buffers,
    "collapse": collapse,
    "legalize": legalize,
    "hoist-operands": hoist_operands,
    "split-reductions": split_reductions,
    "split-scans": split_scans,
    "merge-rows": merge_rows,
    "schedule": schedule,
    "pack": pack,
    "fold-constants": fold_constants,
    # Tiles
    "bufferize": bufferize,
    "deduplicate": deduplicate,
    "prefetch": prefetch,
    "tile": tile,
    "specialize-warps": specialize_warps,
    "stage-shared": stage_shared,
    "stage-operands": stage_operands,
    "merge-launches": merge_launches,
    "pipeline": pipeline,
    "split-edges": split_edges,
    "expand-math": expand_math,
    "assign-layouts": assign_layouts,
    "place-buffers": place_buffers,
    "insert-barriers": insert_barriers,
    "swizzle-buffers": swizzle_buffers,
    # Vectors
    "vectorize": vectorize,
    "cleanup": cleanup,
    "overlap-launches": overlap_launches,
    "outline": outline,
}
