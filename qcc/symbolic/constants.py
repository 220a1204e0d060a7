"""The data of constants: in memory, or in `.npy` files beside the IR that names them."""

from __future__ import annotations

import hashlib
import io
import re
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from qcc.support import files
from qcc.support.arrays import as_bytes
from qcc.support.errors import Error, InvalidIR, MissingFile
from qcc.symbolic.dtypes import Array, DType

Shape = tuple[int, ...]

FOLDER = "constants"

_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*\.npy", re.IGNORECASE | re.ASCII)


class Constant:
    """A constant's elements, flat and in stored order. A file is read when first needed."""

    def __init__(self, dtype: DType, size: int, source: Array | Path, shape: Shape | None = None):
        self.dtype, self.size, self._source, self._shape = dtype, size, source, shape
        self._name = source.name if isinstance(source, Path) else None

    @staticmethod
    def of(array: Array) -> Constant:
        """Wrap an array that nobody will change."""
        return Constant(array.dtype, array.size, array.reshape(-1))

    @staticmethod
    def beside(
        folder: Path, name: str, dtype: DType, size: int, shape: Shape | None = None
    ) -> Constant:
        """Names a file that is flat, as qcc writes it, or has the tensor's `shape`. A packed tensor
        gives no shape, since its stored order is not that of any array."""
        if not _FILE_NAME.fullmatch(name):
            raise InvalidIR(f"a constant's file must be a plain .npy file name, got {name!r}")
        return Constant(dtype, size, folder / FOLDER / name, shape)

    @property
    def array(self) -> Array:
        if isinstance(self._source, Path):
            self._source = self._load(self._source)
        return self._source

    @property
    def name(self) -> str:
        """A file name made from the content, so that stages and programs can share a folder."""
        if self._name is None:
            digest = hashlib.sha256(self.dtype.name.encode())
            digest.update(as_bytes(self.array).data)
            self._name = f"{digest.hexdigest()[:16]}.npy"
        return self._name

    def supply(self, data: Array) -> None:
        """Take these bytes in place of the file's."""
        self._source = data.view(self.dtype)

    def save(self, folder: Path) -> None:
        content = io.BytesIO()
        np.save(content, self.array)
        files.write(folder / FOLDER / self.name, content.getbuffer())

    def _load(self, path: Path) -> Array:
        if not path.is_file():
            raise MissingFile(
                f"{path}: no such file. IR finds its large constants in the folder '{FOLDER}' "
                "beside it, which Program.dump and `qcc ir -o` write"
            )
        array = load_array(path)
        if array.dtype.kind == self.dtype.kind == "V" and array.itemsize == self.dtype.itemsize:
            array = array.view(self.dtype)  # NumPy saves bfloat16 and int4 as void
        if array.dtype != self.dtype or array.size != self.size:
            raise InvalidIR(
                f"{path}: expected {self.size} elements of {self.dtype}, "
                f"got {array.size} of {array.dtype}"
            )
        if array.shape not in ((self.size,), self._shape):
            declared = f"the declared shape {self._shape}, or " * (self._shape is not None)
            raise InvalidIR(
                f"{path}: its shape is {array.shape}; save it with {declared}the flat shape "
                f"({self.size},) in stored order"
            )
        return array.reshape(-1)


def load_array(path: Path) -> Array:
    with files.accessing(path), path.open("rb") as file, decoding(path, ".npy", InvalidIR):
        return read_array(file)


def read_array(file: IO[bytes]) -> Array:
    """Reads a `.npy` file to its end, which is also where an archive verifies its checksum."""
    array = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):
        raise ValueError(f"it holds more than the {array.shape} elements of its header")
    return array


@contextmanager
def decoding(path: Path, kind: str, refusal: type[Error]) -> Generator[None]:
    """Reports any failure to decode a file. NumPy evaluates a header as Python, and an archive has
    several decompressors, so damage can raise nearly any exception."""
    try:
        yield
    except Exception as error:
        raise refusal(
            f"{path}: not a readable {kind} file ({type(error).__name__}: {error}); "
            "copy it again, or write it anew with NumPy"
        ) from None
