"""Applies a schedule that is not strict: its entries count wherever they fit a kernel."""

from collections.abc import Callable

from qcc.passes.kernel.naming import KernelNames
from qcc.support import notices
from qcc.support.errors import InvalidSchedule
from qcc.symbolic.schedule import EVERY_KERNEL, Schedule


def fit(schedule: Schedule, names: KernelNames, attempt: Callable[[Schedule], None]) -> Schedule:
    """Returns the entries that fit, and reports the others in one warning. `attempt` runs the
    passes that read a schedule, since only they know what is legal."""
    entries = {name: entry for name, entry in schedule.kernels.items() if names.is_known(name)}
    problems = [f"{name} (no such kernel)" for name in schedule.kernels if name not in entries]
    while entries:
        try:
            attempt(Schedule(entries))
            break
        except InvalidSchedule as error:
            blamed = [name for name in entries if error.kernel in names.labels(name)]
            name = blamed[-1] if blamed else EVERY_KERNEL
            if entries.pop(name, None) is None:
                raise
            problems.append(f"{name} ({error})")
    if problems:
        notices.warn(
            "these entries of the schedule fit no kernel, and are left out: "
            f"{'; '.join(problems)}. `qcc tune` writes a new schedule"
        )
    return Schedule(entries)
