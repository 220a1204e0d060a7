"""The on-disk cache of compiled code and packed weights. Any failure here is only a cache miss.

Entries hold machine code, so one is used only if this user owns it, nobody else can write to it,
and it names its own key. They appear whole, by renaming, so processes need no lock.

An entry's access time says when it was last used. Its modification time is set back to a value that
its table records, which seals it: while the two agree, nothing has written to it, so a large entry
need not be read for its checksum.
"""

import hashlib
import math
import os
import re
import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import llvmlite
import numpy as np

from qcc.runtime.container import Container
from qcc.support import files, stamps
from qcc.support.errors import Error, InvalidValue

_DEFAULT_MEGABYTES = 2048
CODE, KERNEL, WEIGHTS = "entry", "kernel", "weights"
"""The kinds of entry, as the endings of their files."""
_ENTRY = re.compile(rf"[0-9a-f]{{64}}\.({CODE}|{KERNEL}|{WEIGHTS})")
_SMALLEST_MAPPED = 2**20
_SMALLEST_SEALED = 2**26
"""A smaller entry's checksum is always verified."""
_SMALLEST_MODEL = 2**28
_SPARED_MODELS = 4
"""So many entries of weights of a model's size do not count against the default limit."""
_TABLE_BYTES = 2**18
"""An allowance for the table and the padding of an entry that is not yet written."""
_MOST_RESERVED = 2**32
"""Weights leave a tenth of the disk free, or this much if that is less."""
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    if chosen := os.environ.get("QCC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qcc")


def capacity() -> int:
    """Returns the cache's size limit in bytes. 0 turns the cache off."""
    text = os.environ.get("QCC_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]{1,12}", text):
        raise InvalidValue(f"QCC_CACHE_MB must be a whole number of megabytes, got {text!r}")
    return int(text) * 2**20


def spared_models() -> int:
    """Returns how many large entries of weights are kept beyond `capacity`."""
    return 0 if os.environ.get("QCC_CACHE_MB") else _SPARED_MODELS


def key(*parts: object) -> str:
    """Returns the cache key for these parts and this compiler. Each needs a stable `repr`."""
    return hashlib.sha256(repr((_compiler(), _float_mode(), parts)).encode()).hexdigest()


def _float_mode() -> bytes:
    """Returns sums that tell this thread's rounding and flushing, under which constants fold."""
    bits = np.array([[0x3F800000, 0xBF800000, 1], [0x33C00000, 0xB3C00000, 1]], np.uint32)
    with np.errstate(all="ignore"):  # 1 and -1, each plus 0.75 ulp, and two subnormals
        return np.add(*bits.view(np.float32)).tobytes()


@cache
def _compiler() -> str:
    """Returns a digest of qcc's source, so that an edit in a checkout counts as a new version. It
    covers llvmlite's version, which fixes LLVM's, and NumPy's, which folds the constants."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {np.__version__}".encode())
    for parent, folders, names in os.walk(Path(__file__).parent.parent):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".pyc", ".ll"))):
            with suppress(OSError), open(os.path.join(parent, name), "rb") as file:
                digest.update(name.encode() + file.read())
    return digest.hexdigest()


def find(key: str, kind: str = CODE) -> Container | None:
    """Large weights are mapped, so that processes share their pages."""
    if not capacity():
        return None
    path = folder() / f"{key}.{kind}"
    with suppress(OSError, Error, MemoryError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            shared = kind == WEIGHTS and status.st_size >= _SMALLEST_MAPPED
            found = _mapped(file, status) if shared else Container.read(file)
            if found.table.get("key") == key:
                with suppress(OSError):
                    _mark_used(file, found.table["seal"])
                return found
    return None


def _mapped(file: BinaryIO, status: os.stat_result) -> Container:
    if status.st_size >= _SMALLEST_SEALED and stamps.times_follow_writes(file):
        found = Container.mapped(file, verifying=False)
        if found.table.get("seal") == status.st_mtime_ns:
            return found
        stamps.flush(file)  # since it is sealed again if it proves whole
    return Container.mapped(file)


def _mark_used(file: BinaryIO, seal: int) -> None:
    os.utime(file.fileno(), ns=(time.time_ns(), seal))


def keep(key: str, content: Container, kind: str = CODE, trimming: bool = True) -> None:
    """Of several entries in a row, only the last needs `trimming`, which lists the folder."""
    if not (limit := capacity()):
        return
    path, size = folder() / f"{key}.{kind}", sum(blob.nbytes for blob in content.blobs)
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # or the new entry would take its permissions
        is_large = kind == WEIGHTS and size >= _SMALLEST_MAPPED
        if _make_room(size) if is_large else size < limit:
            _write(
                path, Container(content.table | {"key": key, "seal": _new_seal()}, content.blobs)
            )
        if trimming:
            trim(limit, spared_models())


def _new_seal() -> int:
    """Returns a time that any file system can hold, and that no later write can give."""
    tick = stamps.COARSE_TICK_SECONDS * 10**9
    return (time.time_ns() // tick - 1) * tick


def _write(path: Path, content: Container) -> None:
    with files.replacing(path) as drafts:
        (draft := drafts / path.name).touch(0o600)
        files.fill(draft, content.pieces())
        with draft.open("rb") as file:
            if draft.stat().st_size >= _SMALLEST_SEALED:
                os.fsync(file.fileno())  # or a crash could leave the seal without the data
            _mark_used(file, content.table["seal"])


def obstacle(size: int) -> str | None:
    """Returns why weights of so many bytes would not fit, even if all others were evicted."""
    stored, size = entries(), size + _TABLE_BYTES
    weights = sum(length for path, length in stored if _holds_weights(path))
    needed = size + sum(length for _, length in stored) - weights
    if not spared_models() and needed > capacity():
        megabytes = math.ceil(needed / 2**20)
        return (
            f"QCC_CACHE_MB is {capacity() // 2**20}; unset it, or raise it to {megabytes} or more"
        )
    try:
        lacking = size - weights - _disk_room()
    except OSError:
        return None
    if lacking > 0:
        advice = f"free {math.ceil(lacking / 2**20)} MB, or set QCC_CACHE_DIR"
        return f"the disk of {folder()} has too little room; {advice}"
    return None


def _disk_room() -> int:
    disk = shutil.disk_usage(folder())
    return disk.free - min(disk.total // 10, _MOST_RESERVED)


def _make_room(size: int) -> bool:
    """Evicts what new weights displace, before they are written. Returns whether they fit."""
    if obstacle(size):
        return False
    if not spared_models():
        trim(capacity() - size)
    evictable = [path for path, _ in entries() if _holds_weights(path)]
    while evictable and _disk_room() < size:
        evictable.pop().unlink(missing_ok=True)
    return _disk_room() >= size  # an entry that a process has mapped still takes its room


def _holds_weights(path: Path) -> bool:
    return path.suffix == f".{WEIGHTS}"


def entries() -> list[tuple[Path, int]]:
    """Returns each entry's path and size, most recently used first."""
    found: list[tuple[int, Path, int]] = []
    with suppress(OSError), os.scandir(folder()) as listing:
        for item in (item for item in listing if _ENTRY.fullmatch(item.name)):
            with suppress(OSError):  # another process may have just removed it
                found.append((item.stat().st_atime_ns, Path(item.path), item.stat().st_size))
    return [(path, size) for _, path, size in sorted(found, reverse=True)]


def trim(limit: int, spared: int = 0) -> None:
    """Drops the least recently used entries, and the temporary folders of killed processes. Weights
    get only the room that code leaves, since they are larger and quicker to make again. The weights
    of the last `spared` models do not count."""
    for path, size in sorted(entries(), key=lambda entry: _holds_weights(entry[0])):
        if spared and _holds_weights(path) and size >= _SMALLEST_MODEL:
            spared -= 1
        elif size > limit:
            path.unlink(missing_ok=True)
        else:
            limit -= size
    for path in folder().glob(f"{files.DRAFTS}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(path)
