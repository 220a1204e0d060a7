"""The runtime's two uses of LLVM: linking with ORC, and compiling the runtime's own IR."""

import functools
import itertools
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as binding

from qcc.support.errors import Unavailable

_LOCK = threading.Lock()
_NUMBERS = itertools.count()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


@functools.cache
def _initialize() -> None:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()


@functools.cache
def _jit() -> Any:
    """Returns the process's linker. JITLink keeps an object's sections together, whereas
    RuntimeDyld may put them beyond the 4 GiB that Arm's `adrp` reaches, and then aborts."""
    _initialize()
    return binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def link(image: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> Any:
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


def compile_text(text: str) -> bytes:
    _initialize()
    parsed = binding.parse_assembly(text, binding.create_context())
    parsed.verify()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(opt=1, reloc="pic", codemodel="small")
    passes = binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.run(
        parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    )
    return machine.emit_object(parsed)
