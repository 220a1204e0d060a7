"""The container format of a `.qcc` file: a checksummed JSON table and some aligned blobs.

docs/deploying.md gives the format.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from qcc.support import migrations, pages
from qcc.support.arrays import ALIGNMENT, laid_out, long_lived_empty
from qcc.support.errors import InvalidFile
from qcc.support.files import Bytes
from qcc.symbolic.dtypes import U8, Array

VERSION = 3
_MAGIC = b"\x89QCC\r\n\x1a\n"
_HEAD = struct.Struct("<8sII")  # magic, version, CRC-32 of all that follows
_LENGTHS = struct.Struct("<QQ")  # of the file, and of the table
_TABLE = _HEAD.size + _LENGTHS.size


@dataclass(frozen=True)
class Container:
    table: dict[str, Any]
    blobs: Sequence[Array]

    def pieces(self) -> list[Bytes]:
        """Returns the file's bytes as a list of buffers, so that no blob is copied."""
        offsets, data = laid_out(self.blobs)
        places = [[at, blob.nbytes] for at, blob in zip(offsets, self.blobs, strict=True)]
        text = json.dumps(self.table | {"blobs": places}).encode()
        text += b" " * (-(_TABLE + len(text)) % ALIGNMENT)
        body = [_LENGTHS.pack(_TABLE + len(text) + sum(map(len, data)), len(text)), text, *data]
        return [_HEAD.pack(_MAGIC, VERSION, _checksum(body)), *body]

    @staticmethod
    def mapped(file: BinaryIO, verifying: bool = True) -> "Container":
        """Maps a file. The checksum is taken by reading it, so unused blobs take no memory."""
        file.seek(0)
        wanted = _check_start(file.read(_TABLE), os.fstat(file.fileno()).st_size)
        if verifying:
            file.seek(_HEAD.size)
            _verify_checksum(wanted, iter(lambda: file.read(2**18), b""))
        return _parse(np.frombuffer(pages.mapped(file), U8))

    @staticmethod
    def read(file: Any) -> "Container":
        """Reads a file into memory, so that later changes to the file do not matter."""
        data = long_lived_empty([os.fstat(file.fileno()).st_size], U8)
        return Container.of(data[: file.readinto(data)])

    @staticmethod
    def of(data: Array) -> "Container":
        _verify_checksum(
            _check_start(data[:_TABLE].tobytes(), data.size), [data[_HEAD.size :].data]
        )
        return _parse(data)


def _checksum(chunks: Iterable[Bytes]) -> int:
    value = 0
    for chunk in chunks:
        value = zlib.crc32(chunk, value)
    return value


def _check_start(start: bytes, size: int) -> int:
    if not start or not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise InvalidFile(f"not a saved qcc program: {'wrong signature' if start else 'empty'}")
    if len(start) < _TABLE:
        raise InvalidFile(f"truncated: it has only {size} bytes")
    _, version, checksum = _HEAD.unpack_from(start)
    length, _ = _LENGTHS.unpack(start[_HEAD.size :])
    if not 1 <= version <= VERSION:
        advice = "it is from a newer qcc, so upgrade" if version > VERSION else "it is damaged"
        raise InvalidFile(f"format version {version}, and this qcc reads up to {VERSION}; {advice}")
    if size != length:
        problem = "truncated" if size < length else "altered"
        raise InvalidFile(f"{problem}: it has {size} bytes, and should have {length}")
    return checksum


def _verify_checksum(wanted: int, chunks: Iterable[Bytes]) -> None:
    if _checksum(chunks) != wanted:
        raise InvalidFile("damaged or altered: its checksum does not match")


def _parse(data: Array) -> Container:
    end = _TABLE + _LENGTHS.unpack(data[_HEAD.size : _TABLE].tobytes())[1]
    try:
        version = _HEAD.unpack(data[: _HEAD.size].tobytes())[1]
        table = migrations.program_table(json.loads(data[_TABLE:end].tobytes()), version)
        return Container(table, [data[end + at :][:size] for at, size in table.pop("blobs")])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidFile(f"its table cannot be read: {error!r}") from None
