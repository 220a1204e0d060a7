"""On a machine with an NVIDIA GPU: check everything against NumPy, and race the peers.

python -m benchmarks.gpu              needs the `gpu-bench` extra, and PyTorch with CUDA
python -m benchmarks.gpu --simulate   the same code on tiny shapes, with no GPU and no figures

Each part is a process with a time limit, so a kernel that faults or hangs costs only its own part.
A race checks each result before it times it, and one of wgmma is skipped if its own check failed.
The figures go to build/gpu-benchmarks.json. A run stops starting parts after `--seconds`.
"""

import argparse
import os
import subprocess
import sys
import time
import traceback
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.results import Results
from benchmarks.tables import show
from qcc import targets

SECONDS = 560
RESULTS = Path("build/gpu-benchmarks.json")


class Part(NamedTuple):
    function: str
    seconds: int
    needs: tuple[str, ...] = ()
    target: str = "sm_80"


PARTS = {
    "operators": Part("gpu_checks.operator_checks", 120),
    "decoding": Part("gpu_checks.decoding_checks", 60),
    "rows": Part("gpu_checks.row_checks", 40),
    "attention": Part("gpu_checks.attention_checks", 40),
    "fp8": Part("gpu_checks.fp8_checks", 20, target="sm_89"),
    "wgmma": Part("gpu_checks.wgmma_checks", 45, target="sm_90a"),
    "wgmma-attention": Part("gpu_checks.wgmma_attention_checks", 20, target="sm_90a"),
    "calls": Part("gpu_models.call_checks", 30),
    "race-llm": Part("gpu_models.language_model", 150),
    "race-int4": Part("gpu_race.int4", 60),
    "race-attention": Part("gpu_rows.attention", 40),
    "race-wgmma-attention": Part("gpu_rows.attention_by_wgmma", 30, ("wgmma-attention",), "sm_90a"),
    "race-hopper": Part("gpu_race.hopper", 100, ("wgmma",), "sm_90a"),
    "race-reductions": Part("gpu_rows.reductions", 80),
    "race-layer": Part("gpu_race.int8_layer", 100),
    "race-torch": Part("gpu_models.torch_compile", 60),
}


def run_race(part, measured, options):
    """Saves after each row, since the process may be stopped."""
    from benchmarks.gpu_timing import Gpu

    gpu, results, tables = Gpu(options), Results(RESULTS), defaultdict(list)
    for name, row in measured:
        tables[name].append(row)
        if gpu.is_real:
            results.record(part, tables, gpu=str(gpu))
    for name, rows in tables.items():
        show(part, name, rows)


def run_part(name, simulate):
    """Returns how many checks failed."""
    module, _, function = PARTS[name].function.partition(".")
    options, failures = {"target": "cuda", "simulate": simulate}, 0
    generate = getattr(import_module(f"benchmarks.{module}"), function)
    if name.startswith("race"):
        run_race(name, generate(options), options)
        return 0
    for label, test in generate(options, 100 if simulate else 4096):
        try:
            with np.errstate(all="ignore"):
                test()
            print(f"ok      {label}", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED  {label}: {traceback.format_exc(-1)[-600:]}", flush=True)
    return failures


def outcome(command, seconds, **options):
    try:
        return (
            "failed" if subprocess.run(command, timeout=seconds, **options).returncode else "passed"
        )
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s"


def run_parts(names, simulate, seconds=SECONDS):
    """Returns each part's outcome."""
    outcomes, deadline = {}, time.monotonic() + seconds
    environment = os.environ | {"TRITON_INTERPRET": str(int(simulate))}
    for name in names:
        part, left = PARTS[name], deadline - time.monotonic()
        if not simulate and (lacking := targets.host.missing(targets.find(part.target))):
            outcomes[name] = f"not for this machine, which lacks {lacking[0]}"
        elif unmet := [need for need in part.needs if outcomes.get(need, "passed") != "passed"]:
            outcomes[name] = f"skipped, since {unmet[0]} did not pass"
        elif left < 5 and not simulate:
            outcomes[name] = "skipped, for lack of time"
        else:
            print(f"\n## {name}\n", flush=True)
            command = [sys.executable, "-m", "benchmarks.gpu", "--part", name]
            limit = None if simulate else min(part.seconds, left)
            outcomes[name] = outcome(command + ["--simulate"] * simulate, limit, env=environment)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--part", choices=PARTS, help="run one part in this process")
    parser.add_argument("--seconds", type=int, default=SECONDS)
    given = parser.parse_args()
    if given.part:
        sys.exit(bool(run_part(given.part, given.simulate)))
    if not given.simulate and targets.host.missing(targets.find("cuda")):
        sys.exit("there is no GPU; --simulate needs none")
    outcomes = run_parts(given.only, given.simulate, given.seconds)
    print("", *(f"{name:20} {result}" for name, result in outcomes.items()), sep="\n")
    sys.exit(not all(result.startswith(("passed", "not for")) for result in outcomes.values()))


if __name__ == "__main__":
    main()
