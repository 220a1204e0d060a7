import runpy
from pathlib import Path

program = runpy.run_path(str(Path(__file__).resolve().parents[1] / "poisson.py"))["compiled"](lx=3)
