"""The tile language, for authors who choose tiles and buffers themselves. Its names follow
Ascend's asc2. docs/tile.md is its manual."""

from qcc.frontend import tile as _language
from qcc.frontend.tile import *  # noqa: F403
from qcc.tile.kernel import Kernel, jit

__all__ = ["Kernel", "jit"]
__all__ += _language.__all__
