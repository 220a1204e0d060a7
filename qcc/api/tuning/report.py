"""Writes what `qcc tune` tried, and what came of it."""

from collections import Counter
from collections.abc import Sequence

from qcc.api.tuning.search import MIN_SPEED_UP, Outcome, Trial


def report(outcome: Outcome) -> str:
    if not outcome.trials and not outcome.untried:
        return "nothing to tune: only products of matrices have options, and this program has none"
    by_kernel: dict[str, list[Trial]] = {}
    for trial in outcome.trials:
        by_kernel.setdefault(trial.kernel, []).append(trial)
    lines = [line for kernel, own in by_kernel.items() for line in (kernel, *_summary(own))]
    if lines:
        lines.insert(0, "Each change, with its speed as a multiple of the best before it:")
    wrong = f", {len(outcome.wrong)} of them rejected as wrong" * bool(outcome.wrong)
    if outcome.speed_up > 1:
        verdict = f"the best is {outcome.speed_up:.2f} times as fast"
    else:
        verdict = f"none is reliably {MIN_SPEED_UP - 1:.1%} faster, so the schedule is unchanged"
    lines.append(f"{outcome.tried} tried{wrong}; {verdict}")
    if outcome.untried:
        lines.append(f"the budget ended with {outcome.untried} more to try: raise --budget")
    return "\n".join(lines)


def _summary(trials: Sequence[Trial]) -> list[str]:
    """Lists each option's values, fastest first."""
    timed: dict[str, list[str]] = {}
    for trial in sorted(trials, key=lambda trial: -trial.speed_up):
        if not trial.failure:
            option, value = _changed_option(trial)
            timed.setdefault(option, []).append(f"{value} ({trial.speed_up:.2f})")
    lines = [f"  {option:11}{', '.join(values)}" for option, values in timed.items()]
    failures = Counter(trial.failure for trial in trials if trial.failure)
    return lines + [f"  {count} {failure}" for failure, count in failures.items()]


def _changed_option(trial: Trial) -> tuple[str, str]:
    """A change may first pin the tile, and may leave other options to the cost model."""
    option, value = [item for item in trial.change.items() if item[1] is not None][-1]
    if not isinstance(value, tuple | list):
        return option, str(value)
    separator = "+" if value and isinstance(value[0], str) else "x"
    return option, separator.join(map(str, value)) or "none"
