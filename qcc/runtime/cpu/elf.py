"""Links the x86-64 ELF objects that qcc's back end makes: code, constants and few relocations."""

import ctypes
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from qcc.support.pages import CodePages

_START = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_HEADER, _SECTION = struct.Struct("<16xHH20xQ12xH2x"), struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL, _RELOCATION = struct.Struct("<I2xHQ8x"), struct.Struct("<QIIq")
_RELOCATABLE, _X86_64 = 1, 62
_PROGBITS, _SYMTAB, _RELA, _UNWIND = 1, 2, 4, 0x70000001
_WRITE, _ALLOC = 1, 2
_PC32, _PLT32, _GOTPCREL = 2, 4, (9, 41, 42)

_STUB = struct.Struct("<8sQ")
_JUMP = bytes.fromhex("ff2502000000 cccc")
"""This is `jmp [rip + 2]`. With an address after it, it is a symbol's PLT and GOT entry."""


class Unsupported(Exception):
    """The object needs a full linker."""


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class _Symbol(NamedTuple):
    name: str
    section: int
    value: int


class Library:
    """Maps each export to its address, and is unloaded when dropped."""

    def __init__(self, image: bytes, imports: Mapping[str, int], exports: Iterable[str]):
        try:
            parsed = _Object(image)
            self._pages = CodePages(parsed.size, lambda base: parsed.linked(base, imports))
            defined = {s.name: s for s in parsed.symbols if s.section}
            self._exports = {n: self._pages.address + parsed.place(defined[n]) for n in exports}
        except (struct.error, LookupError, ValueError, AttributeError) as error:
            raise Unsupported(repr(error)) from None

    def __getitem__(self, name: str) -> int:
        return self._exports[name]

    def detach(self) -> None:
        """Keep it loaded until the process ends."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


class _Object:
    """A parsed ELF object. Once loaded, it has a stub for each symbol and then the sections."""

    def __init__(self, image: bytes):
        kind, machine, table, count = _HEADER.unpack_from(image)
        if not image.startswith(_START) or (kind, machine) != (_RELOCATABLE, _X86_64):
            raise Unsupported("it is not an x86-64 ELF object")
        self.image = image
        headers = image[table:][: count * _SECTION.size]
        self.sections = list(map(_Section._make, _SECTION.iter_unpack(headers)))
        (symbols,) = (section for section in self.sections if section.kind == _SYMTAB)
        names = self._bytes(self.sections[symbols.link])
        self.symbols = [
            _Symbol(names[name : names.index(0, name)].decode(), section, value)
            for name, section, value in _SYMBOL.iter_unpack(self._bytes(symbols))
        ]
        self.starts: dict[int, int] = {}
        self.size = len(self.symbols) * _STUB.size
        for number, section in enumerate(self.sections):
            if section.flags & _ALLOC and section.kind != _UNWIND:
                if section.flags & _WRITE or section.kind != _PROGBITS:
                    raise Unsupported("it has variables")
                self.starts[number] = self.size + -self.size % max(section.alignment, 1)
                self.size = self.starts[number] + len(self._bytes(section))

    def _bytes(self, section: _Section) -> bytes:
        return self.image[section.offset : section.offset + section.size]

    def place(self, symbol: _Symbol) -> int:
        return self.starts[symbol.section] + symbol.value

    def linked(self, base: int, imports: Mapping[str, int]) -> bytearray:
        memory, process = bytearray(self.size), ctypes.CDLL(None)
        for number, start in self.starts.items():
            content = self._bytes(self.sections[number])
            memory[start : start + len(content)] = content
        for number, symbol in enumerate(self.symbols):
            if symbol.section in self.starts:
                address = base + self.place(symbol)
            elif symbol.name and not symbol.section:
                found = imports.get(symbol.name) or process[symbol.name]
                address = ctypes.cast(found, ctypes.c_void_p).value
            else:
                continue
            _STUB.pack_into(memory, number * _STUB.size, _JUMP, address)
        for section in self.sections:
            if section.kind == _RELA and section.info in self.starts:
                for offset, kind, number, addend in _RELOCATION.iter_unpack(self._bytes(section)):
                    at = self.starts[section.info] + offset
                    struct.pack_into("<i", memory, at, self._target(kind, number) + addend - at)
        return memory

    def _target(self, kind: int, number: int) -> int:
        """Returns the offset that a relocation refers to. Only PC-relative ones are supported."""
        symbol, stub = self.symbols[number], number * _STUB.size
        if kind in _GOTPCREL:
            return stub + len(_JUMP)
        if kind in (_PC32, _PLT32) and symbol.section:
            return self.place(symbol)
        if kind == _PLT32:
            return stub
        raise Unsupported(f"it has a relocation of type {kind}")
