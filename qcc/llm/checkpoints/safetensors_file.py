"""Reads a safetensors file. The library checks it, but its arrays would be copies."""

import json
from pathlib import Path
from typing import Any

import safetensors

from qcc.support.errors import InvalidFile, InvalidValue
from qcc.symbolic.dtypes import Array

_DTYPES = {
    "F64": "f8", "F32": "f4", "F16": "f2", "BF16": "bfloat16", "I64": "i8", "I32": "i4",
    "I16": "i2", "I8": "i1", "U64": "u8", "U32": "u4", "U16": "u2", "U8": "u1", "BOOL": "?",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip


def parse(path: Path, data: Array) -> dict[str, Array]:
    """Returns the tensors of a mapped file, as views of its data."""
    start = 8 + int.from_bytes(data[:8], "little")
    try:
        safetensors.safe_open(path, "numpy")
        header = json.loads(data[8:start].tobytes(), object_pairs_hook=_without_repeats)
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise InvalidFile(f"{path}: truncated or damaged, or not safetensors: {error}") from None
    header.pop("__metadata__", None)
    found: dict[str, Array] = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise InvalidValue(f"{path}: {name} is {entry['dtype']}, which is not supported")
        content = data[start:][slice(*entry["data_offsets"])]
        found[name] = content.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("two entries of its header have one name")
    return found
