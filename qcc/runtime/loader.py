"""Links object files into this process, with ORC."""

import functools
import itertools
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Template
from typing import Any

import llvmlite.binding as binding
import numpy as np

from qcc.core import cache
from qcc.core.container import Container
from qcc.core.errors import Unavailable

_LOCK = threading.Lock()
_NUMBERS = itertools.count()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


@functools.cache
def _jit() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(suppress_errors=True)


def link(image: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> Any:
    """The library, which maps each export to its address and is unloaded when dropped."""
    builder = binding.JITLibraryBuilder().add_object_img(image).add_current_process()
    for symbol, address in imports.items():
        builder.import_symbol(symbol, address)
    for symbol in exports:
        builder.export_symbol(symbol)
    with _LOCK:
        try:
            return builder.link(_jit(), f"qcc{next(_NUMBERS)}")
        except RuntimeError as error:
            raise Unavailable(f"the compiled code cannot be loaded: {error}") from None


def link_source(file: str, blanks: Mapping[str, object], export: str) -> Any:
    """Compile and link one of the runtime's own files of LLVM IR."""
    text = Template((Path(__file__).parent / file).read_text()).substitute(blanks)
    key = cache.key(text, binding.get_process_triple())
    if not (found := cache.find(key)):
        cache.keep(key, found := Container({}, [np.frombuffer(_compile(text), np.uint8)]))
    return link(found.blobs[0].tobytes(), {}, [export])


def _compile(text: str) -> bytes:
    _jit()
    parsed = binding.parse_assembly(text, binding.create_context())
    parsed.verify()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(opt=1, reloc="pic", codemodel="small").emit_object(parsed)
