"""Links object files into this process, with ORC."""

import itertools
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

import llvmlite.binding as binding

from qcc.core.errors import Unavailable

_LOCK = threading.Lock()
_NUMBERS = itertools.count()


@cache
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
    _jit()
    text = Template((Path(__file__).parent / file).read_text()).substitute(blanks)
    parsed = binding.parse_assembly(text, binding.create_context())
    parsed.verify()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(opt=1, reloc="pic", codemodel="small")
    return link(machine.emit_object(parsed), {}, [export])
