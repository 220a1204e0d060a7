"""Records a schedule on each kernel: the user's options, completed by the cost model."""

from xdsl.dialects.builtin import ModuleOp

from qcc.core.errors import InvalidValue
from qcc.core.schedule import EVERY_KERNEL, VARIANTS, Options
from qcc.dialects.fields import Variants
from qcc.passes import cost_model, kernels
from qcc.passes.problem import Problem
from qcc.passes.schedule_rules import check
from qcc.passes.settings import Settings


def schedule(program: ModuleOp, settings: Settings) -> None:
    ops, constant = kernels.running(program), kernels.constants(program)
    names = [op.label.data for op in ops]
    for name in settings.schedule.kernels.keys() - {EVERY_KERNEL, *names}:
        raise InvalidValue(f"schedule: there is no kernel {name!r}; kernels are {', '.join(names)}")
    for op in ops:
        problem = Problem.of(op, settings.target, constant)
        op.properties["schedule"] = Variants(_variants(problem, settings))


def _variants(problem: Problem, settings: Settings) -> tuple[tuple[str, Options], ...]:
    contracts = problem.atom is not None
    given = {v: settings.schedule.options(problem.name, v, contracts) for v in VARIANTS}
    if given["small"] and not contracts:
        raise InvalidValue(
            f"schedule of {problem.name}: without a contraction it has no small variant"
        )
    chosen: dict[str, Options] = {}
    for variant in VARIANTS if contracts else ("wide",):
        try:
            chosen[variant] = cost_model.complete(problem, variant, given[variant])
            check(problem, variant, chosen[variant])
        except InvalidValue as error:
            raise InvalidValue(f"schedule of {problem.name}, {variant}: {error}") from None
    if contracts and (rows := problem.rows.constant) is not None:
        # One variant will do. If the user spoke of only one, it is that one.
        asked = [variant for variant in VARIANTS if given[variant]]
        fitting = "small" if rows <= (chosen["small"].max_rows or 0) else "wide"
        variant = asked[0] if len(asked) == 1 and "max_rows" not in given["small"] else fitting
        return ((variant, chosen[variant]),)
    return tuple(chosen.items())
