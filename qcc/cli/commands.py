"""One function for each command."""

import sys
from argparse import Namespace
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from qcc import driver, pipeline, self_check
from qcc.cli import arrays, sources
from qcc.core import cache as disk_cache
from qcc.core import files
from qcc.core.errors import InvalidValue
from qcc.dialects import text
from qcc.pipeline import Pipeline
from qcc.runtime import arguments
from qcc.targets import DISTRUSTED, TARGETS, UNSPECIFIED, find, host


def compile(options: Namespace) -> None:
    names = [name.strip() for name in (options.target or "").split(",")]
    options.target = names[0] or None
    recipe = sources.load(options)
    if options.output.suffix != ".qcc":
        recipe.export(options.output, options.name, options.fortran, names if names[1:] else ())
    elif options.name or options.fortran or names[1:]:
        raise InvalidValue("a .qcc file takes no --name, no --fortran and one target")
    else:
        driver.build(recipe).save(options.output)
    if options.dump:
        recipe.code.dump(Path(options.dump))


def run(options: Namespace) -> None:
    given = arrays.read(options.arrays)
    program = sources.program(options, given)
    signature = program._signature  # pyright: ignore[reportPrivateUsage]
    arrays.check_name(options.output, len(signature.results) + len(signature.updated))
    dtypes = {parameter.name: parameter.dtype for parameter in signature.inputs}
    given = {name: arrays.declared(array, dtypes.get(name)) for name, array in given.items()}
    inputs = arguments.in_order(signature, (), given)
    results = program(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    written = {r.name: array for r, array in zip(signature.results, results, strict=False)}
    written |= {signature.inputs[number].name: inputs[number] for number in signature.updated}
    arrays.write(options.output, written)


def ir(options: Namespace) -> None:
    prepared = sources.load(options).pipeline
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
        source, options.target or UNSPECIFIED, driver.as_schedule(options.schedule)
    )
    _output([source, *prepared.stages(names, verifying=True)][-1], options.output)


def targets(options: Namespace) -> None:
    self_check.settle_host()
    for name, target in TARGETS.items():
        status = "host" if name == find("host").name else "runs here"
        status = "wrong here" if name in DISTRUSTED else status
        lacking = host.missing(target)
        needs = f" (missing: {', '.join(lacking)})" if lacking else ""
        print(f"{name:12} {'' if lacking else status:10} {target.description}{needs}")


def cache(options: Namespace) -> None:
    if options.action == "clear":
        with files.accessing(disk_cache.folder()):
            disk_cache.trim(0)
    sizes, limit = [size for _, size in disk_cache.entries()], disk_cache.capacity() // 2**20
    print(f"{disk_cache.folder()}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {limit} MB")


def _output(program: ModuleOp, path: Path | None) -> None:
    if path is None:
        sys.stdout.write(text.show(program))
    else:
        text.save(program, path)
