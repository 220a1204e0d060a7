"""A program's IR and assembly, for no more of a compile than each takes."""

from qcc.api import driver
from qcc.dialects import text
from qcc.dialects.verify import verify
from qcc.dialects.verify.levels import Level


class Lowering:
    """Stands in for a `Program` that is only read: it makes no object file, and runs the passes
    only as far as it is asked to."""

    def __init__(self, function, *inputs, target="host", schedule=None):
        self._recipe = driver.recipe(function, inputs, target, schedule)

    def ir(self, after):
        return text.show(self._recipe.pipeline.after(after, verifying=True))

    @property
    def assembly(self):
        return self._recipe.code.assembly


def final_ir(program):
    """The last stage's IR as it was compiled, where `program.ir` would run every pass again."""
    code = program._recipe.code
    verify(code.lowered, code.target, Level.OUTLINE)
    return text.show(code.lowered)


def dumped(program, folder, *stages):
    """The files of these stages alone, by name. `program.dump` would print every stage."""
    pipeline, saved = program._recipe.pipeline, set()
    paths = {stage: folder / f"{stage}.mlir" for stage in stages}
    names = pipeline.passes[: max(map(pipeline.passes.index, stages)) + 1]
    for name, ir in zip(names, pipeline.stages(names, verifying=True), strict=True):
        if name in paths:
            text.save(ir, paths[name], saved)
    return paths


def kernel_count(program):
    """Unlike `launches`, this counts a kernel's variants as one."""
    return int(program.explain().partition(" kernel")[0].split()[-1])


def launches(program):
    return final_ir(program).count("vec.launch")
