"""The on-disk cache of compiled code and packed weights. Any failure here is only a cache miss.

Entries hold machine code, so one is used only if this user owns it, nobody else can write to it,
and it names its own key. They appear whole, by renaming, so processes need no lock.
"""

import hashlib
import os
import re
import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import numpy as np

from qcc.runtime.container import Container
from qcc.support import files
from qcc.support.errors import Error, InvalidValue

_DEFAULT_MEGABYTES = 2048
CODE, KERNEL, WEIGHTS = "entry", "kernel", "weights"
"""The kinds of entry, as the endings of their files."""
_ENTRY = re.compile(rf"[0-9a-f]{{64}}\.({CODE}|{KERNEL}|{WEIGHTS})")
_SMALLEST_MAPPED = 2**20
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
            found = Container.mapped(file) if shared else Container.read(file)
            if found.table.get("key") == key:
                with suppress(OSError):
                    os.utime(path)
                return found
    return None


def keep(key: str, content: Container, kind: str = CODE, trimming: bool = True) -> None:
    """Of several entries in a row, only the last needs `trimming`, which lists the folder."""
    path, limit = folder() / f"{key}.{kind}", capacity()
    with suppress(OSError):
        if sum(blob.nbytes for blob in content.blobs) < limit:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # or the new entry would take its permissions
            with files.replacing(path) as drafts:
                (draft := drafts / path.name).touch(0o600)
                files.fill(draft, Container(content.table | {"key": key}, content.blobs).pieces())
        if trimming and limit:
            trim(limit)


def entries() -> list[tuple[Path, int]]:
    """Returns each entry's path and size, most recently used first."""
    found: list[tuple[float, Path, int]] = []
    with suppress(OSError), os.scandir(folder()) as listing:
        for item in (item for item in listing if _ENTRY.fullmatch(item.name)):
            with suppress(OSError):  # another process may have just removed it
                found.append((item.stat().st_mtime, Path(item.path), item.stat().st_size))
    return [(path, size) for _, path, size in sorted(found, reverse=True)]


def trim(limit: int) -> None:
    """Drops the least recently used entries, and the temporary folders of killed processes. Weights
    get only the room that code leaves, since they are larger and quicker to make again."""
    for path, size in sorted(entries(), key=lambda entry: entry[0].suffix == f".{WEIGHTS}"):
        if size > limit:
            path.unlink(missing_ok=True)
        else:
            limit -= size
    for path in folder().glob(f"{files.DRAFTS}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(path)
