"""Writes fixtures of the current formats: `python -m tests.formats.make`. Never replace one."""

import pickle
from pathlib import Path

import numpy as np

import qcc
from qcc.cli import main
from qcc.runtime.container import VERSION
from qcc.support.errors import InvalidValue

W = (np.arange(120) % 251 - 60).astype(np.int8).reshape(12, 10)
SOURCE = "def layer(x, shift): return qcc.relu(x @ W + shift[:, None])"

if __name__ == "__main__":
    exec(compile(SOURCE, "layer.py", "exec"), names := {"qcc": qcc, "W": W})
    specs = qcc.Spec(("m", 12), "int8"), qcc.Spec(("m",), "int32")
    for target in ("generic", "sm_80"):
        path = Path(__file__).with_name(f"{VERSION}-{target}.qcc")
        assert not path.exists()
        (program := qcc.compile(names["layer"], *specs, target=target)).save(path)
    main(["ir", str(path), "-o", str(path.with_name(f"{VERSION}-graph") / "layer.mlir")])
    qcc.Schedule({"matmul(i8[?, 12], const i8[12, 10])": {"wide": {"group": 2}}}).save(
        path.with_name(f"{VERSION}-schedule.json")
    )
    objects = {
        "program": qcc.compile(names["layer"], *specs, target="generic"),
        "specs": specs,
        "schedule": qcc.Schedule({"kernel0": {"wide": {"group": 2}}}),
        "error": InvalidValue("a refusal"),
    }
    path.with_name(f"{VERSION}-objects.pickle").write_bytes(pickle.dumps(objects))
