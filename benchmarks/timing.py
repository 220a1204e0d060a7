"""What every report shares."""

import re

from qcc import targets
from qcc.inspection.timing import race

__all__ = ["atom_of", "race", "table"]


def atom_of(program):
    return targets.find(program.target).atom(re.search(r'atom "(.*?)"', program.ir("legalize"))[1])


def table(headings, rows):
    lines = [headings, ["---"] + ["---:"] * (len(headings) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
