import argparse
import os
from importlib import import_module
from pathlib import Path

from benchmarks.results import Results
from benchmarks.tables import show

PARTS = {
    "peaks": "peaks", "int8": "int8_layer", "sweep": "sweep", "quantized": "quantized",
    "floats": "floats", "spectral": "spectral", "models": "models", "older": "older_cpus",
    "shipping": "shipping", "amx": "matrix_units", "compile": "compiling", "conv": "convolutions",
    "attention": "attention", "exports": "exports", "formats": "formats",
    "llm": "language_models", "torch": "pytorch", "gpu-calls": "gpu_calls", "sums": "sums",
    "experts": "experts", "recurrences": "recurrences", "precision": "precision",
    "bfloat16": "bfloat16", "batches": "many_tokens", "files": "published_files",
    "serve": "serving", "primitives": "primitives",
    "torch-costs": "pytorch_costs",
}  # fmt: skip
"""Each one's module, whose `report` yields the name and the rows of each table."""


def measure(part, *arguments):
    """Returns a part's tables, and prints each as it comes."""
    tables = {}
    for name, rows in import_module(f"benchmarks.{PARTS[part]}").report(*arguments):
        show(part, name, rows)
        tables[name] = rows
    return tables


def main(words=None):
    parser = argparse.ArgumentParser(description="Race qcc against its peers.")
    parser.add_argument(
        "shapes", nargs="*", metavar="M,K,N", help="only print the int8 layer on these"
    )
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument(
        "--json",
        type=Path,
        default="build/benchmarks.json",
        help="the file in which the measured parts are replaced (default: %(default)s)",
    )
    options = parser.parse_args(words)
    os.environ["QCC_CACHE_MB"] = "0"  # compile times are for a miss
    if options.shapes:
        measure("int8", [tuple(map(int, text.split(","))) for text in options.shapes])
        return
    results = Results(options.json)
    for part in [options.only] if options.only else PARTS:
        if tables := measure(part):
            results.record(part, tables)


if __name__ == "__main__":
    main()
