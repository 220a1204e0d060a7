"""Writes object files and archives that contain their weights. LLVM is slow on large data, and
would copy it several times, so it emits only a stub section, and the real bytes are appended."""

import struct
from collections.abc import Mapping, Sequence

from qcc.backends.llvm import codegen, ir
from qcc.support.arrays import ALIGNMENT, laid_out
from qcc.support.files import Bytes
from qcc.symbolic.constants import Constant
from qcc.targets import Target

_STUB = b"the weights go here"
_EXPORTS = ("run", "workspace_size", "target", "missing_feature")


def with_constants_as_text(module: ir.Module, constants: Mapping[str, Constant]) -> str:
    for symbol, constant in constants.items():
        data = ir.string(constant.array.tobytes())
        module.parts[symbol] = f"@{symbol} = internal constant {data}, align {ALIGNMENT}"
    return str(module)


def object_file(
    module: ir.Module, name: str, constants: Mapping[str, Constant], target: Target
) -> list[Bytes]:
    if "linux" not in target.triple or not constants:
        return [codegen.object_file(with_constants_as_text(module, constants), target)]
    offsets, data = laid_out([constant.array for constant in constants.values()])
    base = f"@{name}.weights"
    module.parts[base] = (
        f'{base} = internal constant {ir.string(_STUB)}, section ".rodata.{name}.weights", '
        f"align {ALIGNMENT}"
    )
    for symbol, offset in zip(constants, offsets, strict=True):
        place = f"getelementptr (i8, ptr {base}, i64 {offset})"
        module.parts[symbol] = f"@{symbol} = internal alias i8, {place}"
    image = bytearray(codegen.object_file(str(module), target))
    image += bytes(-len(image) % ALIGNMENT)
    _move_stub(image, len(image), sum(map(len, data)))
    return [image, *data]


def _move_stub(image: bytearray, offset: int, size: int) -> None:
    """Point the stub's ELF section header at other bytes."""
    (table,) = struct.unpack_from("<Q", image, 40)
    step, count = struct.unpack_from("<HH", image, 58)
    for field in range(table + 24, table + step * count, step):  # sh_offset, then sh_size
        start, length = struct.unpack_from("<QQ", image, field)
        if length == len(_STUB) and image.startswith(_STUB, start):
            return struct.pack_into("<QQ", image, field, offset, size)
    raise AssertionError("LLVM dropped the section of the weights")


def archive(name: str, member: Sequence[Bytes]) -> list[Bytes]:
    """Returns a System V `ar` file of one object, with the symbol index that linkers need."""

    def head(title: str, size: int) -> bytes:
        return f"{title:16}{0:<12}{0:<6}{0:<6}{644:<8}{size:<10}`\n".encode()

    names = b"".join(f"{name}_{role}\0".encode() for role in _EXPORTS)
    names += bytes(len(names) % 2)
    length, size = 4 * (1 + len(_EXPORTS)) + len(names), sum(map(len, member))
    start = b"!<arch>\n" + head("/", length)
    numbers = len(_EXPORTS), *[len(start) + length] * len(_EXPORTS)
    index = struct.pack(f">{len(numbers)}I", *numbers) + names
    return [start, index, head(f"{name[:13]}.o/", size), *member, b"\n" * (size % 2)]
