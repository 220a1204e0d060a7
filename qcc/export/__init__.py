"""Writes compiled code for programs that have no Python: objects, headers and modules."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qcc.backends import codegen, dispatch, ptx
from qcc.code import MachineCode
from qcc.core import files
from qcc.core.arrays import laid_out
from qcc.core.errors import InvalidValue
from qcc.dialects import module
from qcc.export import c_header, cuda_header, fortran_module, objects, tools
from qcc.targets import TARGETS, Target

_CPU_FORMATS = (".o", ".a", ".so", ".s", ".ll")
_GPU_FORMATS = (".ptx", ".cubin", ".s", ".ll")


def check(file: Path, name: str | None, targets: Sequence[Target], fortran: bool) -> str:
    """Refuse what can be refused before compiling, and return the name to use."""
    first = targets[0]
    if file.suffix not in (formats := _GPU_FORMATS if first.device else _CPU_FORMATS):
        endings = ", ".join(formats)
        raise InvalidValue(f"{file}: for {first.name}, the name must end in one of {endings}")
    if targets[1:] and (first.device or any(other.triple != first.triple for other in targets)):
        names = ", ".join(target.name for target in targets)
        raise InvalidValue(f"one object holds CPU targets of one architecture, not {names}")
    name = module.identifier(file.stem) if name is None else name
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise InvalidValue(f"name must be a C identifier that starts with a letter, got {name!r}")
    if fortran and first.device:
        raise InvalidValue(f"a Fortran module needs a CPU target, not {first.name}")
    if fortran and len(name) > fortran_module.LONGEST_NAME:
        raise InvalidValue(f"for Fortran, a name has at most {fortran_module.LONGEST_NAME} letters")
    return name


def write(file: Path, name: str, versions: Sequence[MachineCode], fortran: bool) -> None:
    """All of the files, or none."""
    with files.replacing(file) as drafts:
        draft = drafts / file.name
        if versions[0].target.device:
            return _write_for_gpu(draft, name, versions[0])
        ranks = {target: number for number, target in enumerate(TARGETS)}
        _write_for_cpu(draft, name, sorted(versions, key=lambda v: -ranks.get(v.target.name, 0)))
        if fortran:
            text = fortran_module.text(name, module.signature(versions[0].lowered))
            files.fill(draft.with_suffix(".f90"), text)


def _write_for_cpu(file: Path, name: str, versions: Sequence[MachineCode]) -> None:
    code, constants = dispatch.translate([(v.lowered, v.target) for v in versions], name)
    target = dispatch.baseline(versions[0].target)
    if file.suffix in (".s", ".ll"):
        text = objects.with_constants_as_text(code, constants)
        return files.fill(file, text if file.suffix == ".ll" else codegen.assembly(text, target))
    pieces = objects.object_file(code, name, constants, target)
    if file.suffix == ".so":
        tools.link(file, pieces, target)
    else:
        files.fill(file, objects.archive(name, pieces) if file.suffix == ".a" else pieces)
    signature, targets = module.signature(versions[0].lowered), [v.target for v in versions]
    files.fill(file.with_suffix(".h"), c_header.text(name, signature, targets))


def _write_for_gpu(file: Path, name: str, code: MachineCode) -> None:
    text = str(ptx.translate(code.lowered, code.target, name))
    if file.suffix == ".ll":
        return files.fill(file, text)
    text = codegen.assembly(text, code.target)
    if file.suffix == ".cubin":
        tools.assemble(file, text, code.target)
    else:
        files.fill(file, text)
    if file.suffix != ".s":
        executable = replace(
            code.executable(), name=name, launches=ptx.launches(code.lowered, name)
        )
        offsets, weights = laid_out(executable.constants)
        files.fill(file.with_suffix(".weights"), weights)
        header = cuda_header.text(executable, offsets, sum(map(len, weights)))
        files.fill(file.with_suffix(".h"), header)
