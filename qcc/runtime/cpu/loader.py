"""Links object files into this process. LLVM is loaded only where it has to be."""

import platform
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from qcc.runtime import cache
from qcc.runtime.container import Container
from qcc.runtime.cpu import elf
from qcc.support import pages


def link(image: bytes, imports: Mapping[str, int], exports: Sequence[str]) -> Any:
    """Returns a loaded library, which maps exports to addresses and is unloaded when dropped."""
    if pages.IS_X86_LINUX:
        with suppress(elf.Unsupported):
            return elf.Library(image, imports, exports)
    from qcc.runtime.cpu import orc

    return orc.link(image, imports, exports)


def link_source(file: str, blanks: Mapping[str, object], export: str) -> Any:
    """Compile and link one of the runtime's own files of LLVM IR."""
    text = Template((Path(__file__).parent / file).read_text()).substitute(blanks)
    key = cache.key(text, platform.machine(), sys.platform)
    if not (found := cache.find(key)):
        from qcc.runtime.cpu import orc

        cache.keep(key, found := Container({}, [np.frombuffer(orc.compile_text(text), np.uint8)]))
    return link(found.blobs[0].tobytes(), {}, [export])
