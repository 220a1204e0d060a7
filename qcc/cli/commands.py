"""One function for each command."""

import sys
from argparse import Namespace
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from qcc import code, driver, pipeline
from qcc.cli import arrays, sources
from qcc.core.errors import InvalidValue
from qcc.dialects import module, text
from qcc.pipeline import Pipeline
from qcc.program import Program
from qcc.runtime import arguments
from qcc.targets import TARGETS, find, host


def compile(options: Namespace) -> None:
    prepared = sources.load(options)
    code.check_format(options.output, prepared.target)
    program = Program(prepared, threads=1)
    program.export(options.output, options.name)
    if options.dump:
        program.dump(options.dump)


def run(options: Namespace) -> None:
    given = arrays.read(options.arrays)
    prepared = sources.load(options, given)
    signature = module.signature(prepared.source)
    arrays.check_name(options.output, len(signature.results) + len(signature.updated))
    dtypes = {parameter.name: parameter.dtype for parameter in signature.inputs}
    given = {name: arrays.declared(array, dtypes.get(name)) for name, array in given.items()}
    program = Program(prepared, driver.thread_count(options.threads), options.simulate)
    inputs = arguments.in_order(signature, (), given)
    results = program(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    written = {r.name: array for r, array in zip(signature.results, results, strict=False)}
    written |= {signature.inputs[number].name: inputs[number] for number in signature.updated}
    arrays.write(options.output, written)


def ir(options: Namespace) -> None:
    prepared = sources.load(options)
    after = prepared.source if options.after is None else prepared.after(options.after, True)
    _output(after, options.output)


def opt(options: Namespace) -> None:
    names = [name.strip() for name in options.passes.split(",") if name.strip()]
    for name in names:
        if pipeline.position(name) == 0:
            raise InvalidValue(f"{name!r} is a stage, not a pass")
    piped = options.source == "-"
    source = text.parse(sys.stdin.read(), "<stdin>") if piped else text.load(Path(options.source))
    prepared = Pipeline.of(
        source, options.target or pipeline.UNSPECIFIED, driver.as_schedule(options.schedule)
    )
    _output([source, *prepared.stages(names, verifying=True)][-1], options.output)


def targets(options: Namespace) -> None:
    for name, target in TARGETS.items():
        status = (
            "host" if name == find("host").name else "" if host.missing(target) else "runs here"
        )
        print(f"{name:12} {status:10} {target.description}")


def _output(program: ModuleOp, path: Path | None) -> None:
    if path is None:
        sys.stdout.write(text.show(program))
    else:
        text.save(program, path)
