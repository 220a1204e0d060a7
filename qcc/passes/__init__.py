"""The passes, in the order in which they run. Each changes a module in place."""

from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp

from qcc.passes.assign_layouts import assign_layouts
from qcc.passes.chaining import chain
from qcc.passes.cleanup import cleanup
from qcc.passes.collapse import collapse
from qcc.passes.decompose import decompose
from qcc.passes.fold_constants import fold_constants
from qcc.passes.fuse import fuse
from qcc.passes.hoist_operands import hoist_operands
from qcc.passes.insert_barriers import insert_barriers
from qcc.passes.legalize import legalize
from qcc.passes.math import expand_math
from qcc.passes.outline import outline
from qcc.passes.pack import pack
from qcc.passes.pipeline import pipeline
from qcc.passes.place_buffers import place_buffers
from qcc.passes.scheduling import schedule
from qcc.passes.settings import Settings
from qcc.passes.split_edges import split_edges
from qcc.passes.tiling import tile
from qcc.passes.vectorize import vectorize

__all__ = ["PASSES", "Settings"]

PASSES: dict[str, Callable[[ModuleOp, Settings], None]] = {
    # Tensors
    "decompose": decompose,
    "fuse": fuse,
    "chain": chain,
    "collapse": collapse,
    "legalize": legalize,
    "hoist-operands": hoist_operands,
    "schedule": schedule,
    "pack": pack,
    "fold-constants": fold_constants,
    # Tiles
    "tile": tile,
    "pipeline": pipeline,
    "split-edges": split_edges,
    "expand-math": expand_math,
    "assign-layouts": assign_layouts,
    "place-buffers": place_buffers,
    "insert-barriers": insert_barriers,
    # Vectors
    "vectorize": vectorize,
    "cleanup": cleanup,
    "outline": outline,
}
