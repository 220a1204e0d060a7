"""A file of results: JSON that gives each part's machine, date, versions and tables."""

import json
import platform
import re
from datetime import date
from importlib import metadata
from pathlib import Path

import qcc
from benchmarks.tables import MEAN
from qcc import targets
from qcc.targets import host

PUBLISHED = Path(__file__).parent / "results"
PACKAGES = [
    "llvmlite",
    "numpy",
    "torch",
    "torchao",
    "onnxruntime",
    "transformers",
    "triton",
    "openvino",
]


class Results:
    def __init__(self, path):
        self.path = path
        self.parts = json.loads(path.read_text()) if path.exists() else {}

    def rows(self, table):
        """Returns the rows of a table such as `int8.layer`, or none if it was not measured."""
        part, name = table.split(".")
        return self.parts.get(part, {}).get("tables", {}).get(name, [])

    def figures(self, table, *fields, **where):
        """Returns these fields of each row that `where` selects. By default means are left out."""
        rows = [row for row in self.rows(table) if where.items() <= row.items()]
        rows = [row for row in rows if "case" in where or row.get("case") != MEAN]
        return [row[field] for row in rows for field in fields if field in row]

    def record(self, part, tables, **device):
        """Replaces a part's tables by those that were just measured, and saves the file."""
        self.parts[part] = {
            "machine": _machine() | device,
            "date": date.today().isoformat(),
            "versions": _versions(),
            "tables": {name: list(map(_without_nan, rows)) for name, rows in tables.items()},
        }
        self.save()

    def save(self):
        text = json.dumps(self.parts, indent=1, ensure_ascii=False)
        # Each innermost object goes on one line, so that a table's rows can be read and compared.
        text = re.sub(r"\{[^{}\[\]]*\}", lambda found: " ".join(found[0].split()), text)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(text + "\n")


def published():
    return {path.stem: Results(path) for path in sorted(PUBLISHED.glob("*.json"))}


def _without_nan(row):
    """A contender that failed has NaN, which JSON lacks."""
    return {field: value for field, value in row.items() if value == value}


def _machine():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "processor": found[1] if found else platform.machine(),
        "target": targets.find("host").name,
        "cores": host.usable_cores(),
    }


def _versions():
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    packages = {name: installed[name] for name in PACKAGES if name in installed}
    return {"qcc": qcc.__version__, "python": platform.python_version()} | packages
