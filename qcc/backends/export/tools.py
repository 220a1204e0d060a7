"""Runs the two external tools that some formats need: a linker, and NVIDIA's assembler."""

import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from qcc.support import files
from qcc.support.errors import Unavailable
from qcc.targets import Target
from qcc.targets.cpu import HOST_TRIPLE


def link(file: Path, chunks: Sequence[files.Bytes], target: Target) -> None:
    prefix = "" if target.triple == HOST_TRIPLE else f"{target.triple.split('-')[0]}-linux-gnu-"
    names = [f"{prefix}ld", "ld.lld", f"{prefix}gcc" if prefix else "cc"]
    if not (linker := next(filter(None, map(shutil.which, names)), None)):
        raise Unavailable(
            f"a .so needs the system's linker, and none of {', '.join(names)} is on the PATH; "
            "install binutils, or export a .o or a .a, which need no tool"
        )
    _run([linker, "-shared"], chunks, ".o", file)


def assemble(file: Path, ptx: str, target: Target) -> None:
    if not (ptxas := _packaged("nvidia-cuda-nvcc", "ptxas") or shutil.which("ptxas")):
        raise Unavailable(
            "a .cubin needs NVIDIA's ptxas: pip install nvidia-cuda-nvcc, or export a .ptx"
        )
    _run([ptxas, f"-arch={target.cpu}"], ptx, ".ptx", file)


def _packaged(distribution: str, name: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        found = (file for file in metadata.files(distribution) or () if file.name == name)
        return next((str(file.locate()) for file in found), None)


def _run(command: list[str], content: files.Content, suffix: str, output: Path) -> None:
    """Runs a tool in the output's temporary folder. It uses fixed file names, so that a name from
    the user is never read as an option."""
    source, result = output.with_name(f"input{suffix}"), output.with_name("output")
    files.fill(source, content)
    command = [str(Path(command[0]).absolute()), *command[1:], source.name, "-o", result.name]
    done = subprocess.run(
        command, cwd=output.parent, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise Unavailable(
            f"{command[0]} failed with status {done.returncode}: {done.stderr.strip()}"
        )
    source.unlink()
    result.replace(output)
