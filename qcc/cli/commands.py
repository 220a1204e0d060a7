"""Implements the subcommands, each as the function of its name."""

import json
import os
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from qcc.api import driver
from qcc.api.tuning.report import report as tuning_report
from qcc.api.tuning.search import search
from qcc.cli import arrays, sources
from qcc.compiler import pass_manager, self_check
from qcc.compiler.pass_manager import Pipeline
from qcc.dialects import module, text
from qcc.inspection import bench as benchmark
from qcc.inspection import bench_table, drawings, highlight, page, timing
from qcc.inspection import explain as explanation
from qcc.inspection.accuracy import Comparison
from qcc.inspection.verify import Checker
from qcc.runtime import arguments
from qcc.runtime import cache as disk_cache
from qcc.runtime.signature import Signature
from qcc.support import files
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import Array
from qcc.symbolic.precision import EXACT
from qcc.targets import DENIED, DISTRUSTED, TARGETS, UNSPECIFIED, find, host


def compile(options: Namespace) -> None:
    names = [name.strip() for name in (options.target or "").split(",")]
    options.target = names[0] or None
    recipe = sources.load(options)
    if files.suffix(options.output) != ".qcc":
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
    signature = program.signature
    arrays.check_name(options.output, len(signature.results) + len(signature.updated))
    inputs = arrays.in_order(signature, given)
    results = program.call_flat(inputs)
    results = results if isinstance(results, tuple) else (results,)
    written = {r.name: array for r, array in zip(signature.results, results, strict=False)}
    names = (signature.inputs[number].name for number in signature.updated)
    written |= zip(names, signature.updated_among(inputs), strict=True)
    arrays.write(options.output, written)


def ir(options: Namespace) -> None:
    if options.html and (options.after or options.output):
        raise InvalidValue("--html writes every stage, so it takes no --after and no -o")
    recipe = sources.load(options)
    if options.html:
        return files.write(options.html, page.page(recipe))
    prepared = recipe.pipeline
    after = prepared.source if options.after is None else prepared.after(options.after, True)
    _output(after, options.output)


def opt(options: Namespace) -> None:
    names = [name.strip() for name in options.passes.split(",") if name.strip()]
    for name in names:
        if pass_manager.position(name) == 0:
            raise InvalidValue(f"{name!r} is a stage, not a pass")
    piped = options.source == "-"
    source = (
        text.parse(sys.stdin.read().removeprefix("\ufeff"), "<stdin>")
        if piped
        else text.load(Path(options.source))
    )
    prepared = Pipeline.of(
        source, options.target or UNSPECIFIED, driver.as_schedule(options.schedule)
    )
    _output([source, *prepared.stages(names, verifying=True)][-1], options.output)


def explain(options: Namespace) -> None:
    prepared, sizes = sources.load(options).pipeline, dict(options.size)
    sizes = sizes and module.signature(prepared.source).checked_sizes(sizes)
    sys.stdout.write(explanation.explain(prepared, sizes))


def _inputs(
    options: Namespace, signature: Signature, given: dict[str, Array], source: object = None
) -> list[Array]:
    if not given:
        sizes = timing.sizes_for(signature, dict(options.size), source)
        return timing.generated(signature, sizes, source=source)
    if options.size:
        raise InvalidValue("the arrays give the sizes, so --size cannot")
    return arguments.checked_arguments(signature, arrays.in_order(signature, given))


def verify(options: Namespace) -> None:
    given = arrays.read(options.arrays)
    program = sources.program(options, given or None)
    content = program._content  # pyright: ignore[reportPrivateUsage]
    inputs = _inputs(options, program.signature, given, content.recipe.source)
    if options.against:
        plain = Namespace(**vars(options) | {"precision": EXACT, "weights": [], "schedule": None})
        recipes = content.recipe, sources.load(plain, given or None)
        comparison = Comparison(*recipes, inputs, program.threads, content.simulate)
        for line in comparison.report(content.executable):
            print(line, flush=True)
        return
    checker = Checker(content.recipe.pipeline, inputs, program.threads, content.simulate)
    print(f"ok: {checker.check(content.executable)}")


def bench(options: Namespace) -> None:
    given = arrays.read(options.arrays)
    if options.roofline and files.suffix(options.roofline) != ".svg":
        raise InvalidValue(f"{options.roofline}: the name must end in .svg")
    recipe = sources.load(options, given or None).with_permitted_target()
    if options.roofline and recipe.pipeline.target.is_gpu:
        raise InvalidValue(
            "--roofline needs the instructions' limits, which only a CPU's bench has"
        )
    default_threads = None if recipe.pipeline.target.is_gpu else 1
    program = driver.build(recipe, default_threads if options.threads is None else options.threads)
    inputs = _inputs(options, program.signature, given, recipe.source)
    report = benchmark.bench(recipe, inputs, program.threads)
    if options.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print(bench_table.table(report, options.all).rstrip())
    if options.roofline:
        files.write(options.roofline, drawings.roofline(report))


def tune(options: Namespace) -> None:
    given = arrays.read(options.arrays)
    recipe = sources.load(options, given or None).with_permitted_target()
    inputs = _inputs(options, module.signature(recipe.pipeline.source), given) if given else None
    found = search(recipe, dict(options.size), options.budget, options.threads, inputs)
    print(tuning_report(found), file=sys.stderr)
    if options.output:
        found.schedule.save(options.output)
    else:
        sys.stdout.write(found.schedule.text())


def targets(options: Namespace) -> None:
    self_check.settle_host()
    if denial := host.request_permission(find("host").features):
        DENIED.add(find("host").name)
    for name, target in TARGETS.items():
        status = "host" if name == find("host").name else "runs here"
        status = "wrong here" if name in DISTRUSTED else status
        lacking = host.missing(target)
        needs = f" (missing: {', '.join(lacking)})" if lacking else ""
        if name in DENIED:
            status, needs = "denied", f" ({denial})"
        print(f"{name:12} {'' if lacking else status:10} {target.description}{needs}")


def cache(options: Namespace) -> None:
    if options.action == "clear":
        with files.accessing(disk_cache.folder()):
            disk_cache.trim(0)
    sizes, limit = [size for _, size in disk_cache.entries()], disk_cache.capacity() // 2**20
    used, spared = f"{sum(sizes) / 2**20:.1f} of {limit} MB", disk_cache.spared_models()
    beyond = f", which the last {spared} large models may exceed" if spared else ""
    print(f"{disk_cache.folder()}: {len(sizes)} entries, {used}{beyond}")


def _output(program: ModuleOp, path: Path | None) -> None:
    if path is None:
        colours = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        sys.stdout.write((highlight.coloured if colours else str)(text.show(program)))
    else:
        text.save(program, path)
