"""Tells whether a file has changed, without reading all of it.

A file's inode, size and times do that, but for three gaps:

- A write through a map moves the times only if its page was clean. So the file is flushed first.
- A write in the same tick of the clock as the last one leaves them too. So that tick is waited out.
- A file system in memory has no clean pages, and never sees such writes. There the file is read.
"""

import ctypes
import os
import sys
import time
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from qcc.support import files, pages
from qcc.support.errors import InvalidFile

_IN_MEMORY = {0x01021994, 0x858458F6, 0x958458F6}
"""What `statfs` calls tmpfs, ramfs and hugetlbfs."""
_TICK_SECONDS = 0.02
COARSE_TICK_SECONDS = 2
"""FAT's, and the longest among the file systems that keep whole seconds."""
_SAMPLES, _SAMPLE_BYTES = 16, 2**10
_CHUNK_BYTES = 2**24


def times_follow_writes(file: BinaryIO) -> bool:
    """Whether every write to a file, once it has been flushed, moves its times."""
    if sys.platform != "linux":
        return True
    status = (ctypes.c_ulong * 32)()  # a `struct statfs`, which starts with the type
    ctypes.CDLL(None).fstatfs(file.fileno(), status)
    return status[0] not in _IN_MEMORY


def flush(file: BinaryIO) -> None:
    with suppress(OSError):  # a read-only file system may have no such call
        os.fsync(file.fileno())


def _wait_out_tick(changed_ns: int) -> None:
    tick = _TICK_SECONDS if changed_ns % 10**9 else COARSE_TICK_SECONDS
    age = (time.time_ns() - changed_ns) / 1e9
    if abs(age) < tick:
        time.sleep(tick - age)


class Watch:
    """Notices, for the price of one `stat`, that a file was written into, as `cp` does. A file that
    was removed or replaced by renaming is still mapped, and whole."""

    def __init__(self, path: Path, status: os.stat_result):
        self._path, self._status = os.fspath(path.absolute()), status

    def wait_out_tick(self) -> None:
        _wait_out_tick(self._status.st_ctime_ns)

    def check(self) -> None:
        try:
            then, now = self._status, os.stat(self._path)
        except OSError:
            return
        is_changed = then.st_mtime_ns != now.st_mtime_ns or then.st_size != now.st_size
        if is_changed and os.path.samestat(then, now):
            raise self.refusal()

    def refusal(self) -> InvalidFile:
        return InvalidFile(f"{self._path}: it has changed since it was loaded; load it again")


class MappedFile:
    """A file's bytes, mapped for reading, and what identifies them."""

    def __init__(self, path: Path):
        self._path = path.absolute()
        with files.accessing(path), path.open("rb") as file:
            self._status, self._has_times = os.fstat(file.fileno()), times_follow_writes(file)
            self.data = np.frombuffer(pages.mapped(file), np.uint8)

    @cached_property
    def stamp(self) -> tuple[int, ...]:
        """Differs after any change that follows it, so take it before reading the data."""
        status = self._status
        known = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if not self._has_times:
            return *known, *self._checksums
        _wait_out_tick(status.st_ctime_ns)
        with files.accessing(self._path), self._path.open("rb") as file:
            flush(file)
            return *known, _sample_checksum(file, status.st_size)

    @cached_property
    def _checksums(self) -> list[int]:
        return self._read_checksums()

    def _read_checksums(self) -> list[int]:
        found: list[int] = []
        for start in range(0, self.data.size, _CHUNK_BYTES):
            chunk = self.data[start : start + _CHUNK_BYTES]
            found.append(zlib.crc32(chunk.data))
            pages.release(chunk)
        return found

    def check_unchanged(self) -> None:
        watch = Watch(self._path, self._status)
        if not pages.is_readable(self.data):
            raise watch.refusal()
        if self._has_times:
            watch.check()
        elif self._checksums != self._read_checksums():
            raise watch.refusal()


def _sample_checksum(file: BinaryIO, size: int) -> int:
    """Tells apart the files of two read-only images, whose inodes and times may be alike."""
    starts = (size * number // _SAMPLES for number in range(_SAMPLES))
    return zlib.crc32(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in starts))
