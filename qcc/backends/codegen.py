"""LLVM IR text to assembly or an object file. No middle-end pass runs: the IR is already final."""

import hashlib
from collections.abc import Mapping
from functools import cache

import llvmlite.binding as binding
import numpy as np

from qcc.backends.llvm import Module
from qcc.core.arrays import ALIGNMENT
from qcc.core.constants import Constant
from qcc.core.errors import InvalidIR
from qcc.targets import Target

_ESCAPES = np.array([f"\\{byte:02X}".encode() for byte in range(256)], "S3")


@cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()


def _prepare(text: str, target: Target) -> tuple[binding.TargetMachine, binding.ModuleRef]:
    _initialize()
    features = ",".join(f"+{feature}" for feature in target.features)
    machine = binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )
    try:
        parsed = binding.parse_assembly(text, binding.create_context())
        parsed.verify()
    except RuntimeError as error:
        raise InvalidIR(f"LLVM refuses the generated code: {error}") from None
    parsed.data_layout = str(machine.target_data)
    return machine, parsed


def assembly(text: str, target: Target) -> str:
    machine, parsed = _prepare(text, target)
    return machine.emit_assembly(parsed)


def object_file(text: str, target: Target) -> bytes:
    machine, parsed = _prepare(text, target)
    return machine.emit_object(parsed)


def _define(module: Module, symbol: str, start: bytes, size: int) -> None:
    """Define a constant as some bytes and then zeros."""
    text = _ESCAPES[np.frombuffer(start, np.uint8)].tobytes().decode()
    head, rest = f"[{len(start)} x i8]", f"[{max(size - len(start), 0)} x i8]"
    value = f'<{{{head}, {rest}}}> <{{{head} c"{text}", {rest} zeroinitializer}}>'
    module.parts[symbol] = f"@{symbol} = internal constant {value}, align {ALIGNMENT}"


def embed(module: Module, constants: Mapping[str, Constant]) -> str:
    """The module's text, with the constants' data in it."""
    for symbol, constant in constants.items():
        _define(module, symbol, constant.array.tobytes(), 0)
    return str(module)


def object_with_constants(
    module: Module, constants: Mapping[str, Constant], target: Target
) -> bytes:
    """LLVM is slow on large data, so it gets a marker for each constant, to be overwritten."""
    markers = {symbol: hashlib.sha256(symbol.encode()).digest() for symbol in constants}
    for symbol, constant in constants.items():
        _define(module, symbol, markers[symbol], constant.array.nbytes)
    image = bytearray(object_file(str(module), target))
    starts = {symbol: image.index(marker) for symbol, marker in markers.items()}
    for symbol, constant in constants.items():
        image[starts[symbol] : starts[symbol] + constant.array.nbytes] = constant.array.tobytes()
    return bytes(image)
