"""Reads and writes the command's arrays, as `.npy` and `.npz` files."""

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from qcc.runtime import arguments
from qcc.runtime.signature import Signature
from qcc.support import files
from qcc.support.errors import InvalidValue
from qcc.symbolic.constants import decoding, load_array, read_array
from qcc.symbolic.dtypes import Array, DType, savable


def read(words: Sequence[str]) -> dict[str, Array]:
    """Loads the inputs. Each argument is NAME=FILE, NAME=NUMBER for a size, or a `.npz` file of
    arrays named as inputs."""
    arrays: dict[str, Array] = {}
    for argument in words:
        name, equals, file = argument.partition("=")
        if not equals and files.suffix(argument) != ".npz":
            raise InvalidValue(f"expected NAME=FILE or a .npz file, got {argument!r}")
        found = {name: _one(Path(file), name)} if equals else _archive(Path(argument))
        for repeated in arrays.keys() & found.keys():
            raise InvalidValue(f"input {repeated!r} is given twice")
        arrays |= found
    return arrays


def _one(path: Path, name: str) -> Array:
    if re.fullmatch("-?[0-9]{1,18}", str(path)):
        return np.array(int(str(path)))
    if files.suffix(path) != ".npz":
        return load_array(path)
    arrays = _archive(path)
    if name not in arrays and len(arrays) != 1:
        raise InvalidValue(f"{path} has no array {name!r}; it has {', '.join(arrays)}")
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def _archive(path: Path) -> dict[str, Array]:
    with files.accessing(path), path.open("rb") as file, decoding(path, ".npz", InvalidValue):
        with zipfile.ZipFile(file) as archive:
            return {
                re.sub(r"(?i)\.npy$", "", name): read_array(archive.open(name))
                for name in archive.namelist()
            }


def in_order(signature: Signature, given: Mapping[str, Array]) -> list[Array]:
    dtypes = {parameter.name: parameter.dtype for parameter in signature.inputs}
    named = {name: _declared(array, dtypes.get(name)) for name, array in given.items()}
    return arguments.by_position([item.name for item in signature.arguments], (), named)


def _declared(array: Array, dtype: DType | None) -> Array:
    """Restores an array's declared dtype, since NumPy saves the types of ml_dtypes as void."""
    raw = dtype is not None and array.dtype.type is np.void and not array.dtype.names
    return array.view(dtype) if raw and dtype and dtype.itemsize == array.itemsize else array


def check_name(path: Path, count: int) -> None:
    if files.suffix(path) != ".npz" and (files.suffix(path) != ".npy" or count > 1):
        raise InvalidValue(f"{path}: the name must end in .npz, or in .npy for a single result")


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    content = io.BytesIO()
    if files.suffix(path) == ".npy":
        np.save(content, savable(next(iter(arrays.values()))))
    else:
        with zipfile.ZipFile(content, "w") as archive:  # `np.savez` reserves some names
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, savable(array))
    files.write(path, content.getbuffer())
