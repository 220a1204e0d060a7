"""A damaged `.npy` or `.npz` file is refused by name, however it is damaged."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc.cli import arrays

pytestmark = pytest.mark.usefixtures("here")

X = np.arange(3000, dtype=np.float32).reshape(30, 100) % 7


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def npz(member, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", member)
    return content.getvalue()


@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA"])
def test_any_damaged_byte_of_an_archive_is_refused_or_harmless(method):
    whole = npz(npy(X), getattr(zipfile, f"ZIP_{method}"))
    for at in {*range(min(170, len(whole))), *range(len(whole) - 80, len(whole))}:
        for flip in (0x01, 0x40, 0xFF):
            Path("x.npz").write_bytes(whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :])
            try:
                found = arrays.read(["x=x.npz"])["x"]
            except qcc.Error as error:
                assert "x.npz" in str(error)
            else:
                assert np.array_equal(found, X)


@pytest.mark.parametrize("suffix", ["npy", "npz"])
@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (20, 100)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (40, 100)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (99999999999999999999999,)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (1099511627776, 1048576)}",
        "{'descr': (), 'fortran_order': False, 'shape': (30, 100)}",
        "{'descr': '|O', 'fortran_order': False, 'shape': (30, 100)}",
        "{'descr': '<f4', 1: False, 'shape': (30, 100)}",
        "{[]: 1}",
        "{'descr': (",
    ],
)
def test_a_damaged_header(header, suffix):
    content = npy(X)[:10] + header.ljust(117).encode() + npy(X)[127:]
    Path(f"x.{suffix}").write_bytes(content if suffix == "npy" else npz(content))
    with pytest.raises(qcc.Error, match=rf"x\.{suffix}: not a readable"):
        arrays.read([f"x=x.{suffix}"])
