"""How many of ONNX's and PyTorch's own cases pass, for each operator. The tests hold qcc to these
counts, and the manual states their totals. `python -m tests.recount` writes both."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Floors:
    file: Path
    page: Path
    sentence: str
    """The page's words, with a format field for each total."""
    totals: Callable[[list[dict]], tuple[int, ...]]

    def read(self):
        return json.loads(self.file.read_text())

    def write(self, counts):
        lines = (f"{json.dumps(name)}: {json.dumps(counts[name])}" for name in sorted(counts))
        self.file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        self.page.write_text(self.page_with_totals())

    def shortfalls(self, counts):
        """Describes each of these counts that is under its floor."""
        floors = self.read()
        return [
            f"{operator}, {kind}: {count}, down from {floors[operator][kind]}"
            for operator in sorted(counts.keys() & floors.keys())
            for kind, count in counts[operator].items()
            if count < floors[operator][kind]
        ]

    def page_with_totals(self):
        pattern = r"\d+(?:,\d+)*".join(map(re.escape, re.split(r"\{.*?\}", self.sentence)))
        sentence = self.sentence.format(*self.totals(list(self.read().values())))
        text, found = re.subn(pattern, sentence, self.page.read_text())
        assert found == 1, f"{self.page} must say once: {self.sentence}"
        return text


def _node_totals(operators):
    cases, passing, with_constants = (
        sum(counts[kind] for counts in operators)
        for kind in ("cases", "pass", "pass with constants")
    )
    return cases, passing, with_constants - passing


def _opinfo_totals(operators):
    right = [counts["evaluated"] for counts in operators]
    return len(right), sum(count > 0 for count in right), sum(right)


ONNX_NODES = Floors(
    ROOT / "tests/frontend/onnx/node_counts.json",
    ROOT / "docs/onnx.md",
    "the {:,} tests of one node on plain tensors in onnx 1.24, {:,} pass as they are, and {} more",
    _node_totals,
)
OPINFO = Floors(
    ROOT / "tests/torch/opinfo_counts.json",
    ROOT / "docs/pytorch.md",
    "Of the {} operators that have OpInfo samples in PyTorch's wheel, {} run in qcc: {} samples",
    _opinfo_totals,
)
