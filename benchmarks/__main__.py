import argparse
import os
import platform
import re
from pathlib import Path

from benchmarks import floats, int8_layer, older_cpus, quantized, shipping, spectral
from qcc import targets


def processor():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def main():
    parser = argparse.ArgumentParser(description="Race qcc against its peers, in Markdown.")
    parser.add_argument("shapes", nargs="*", metavar="M,K,N", help="default: the documented ones")
    parser.add_argument(
        "--only", choices=["int8", "quantized", "floats", "spectral", "shipping", "older"]
    )
    options = parser.parse_args()
    shapes = [tuple(map(int, text.split(","))) for text in options.shapes]
    os.environ["QCC_CACHE_MB"] = "0"  # compile times are for a miss
    reports = {
        "int8": int8_layer.report(shapes or int8_layer.SHAPES),
        "quantized": quantized.report(),
        "floats": floats.report(),
        "spectral": spectral.report(),
        "shipping": shipping.report(),
        "older": older_cpus.report(),
    }
    print(f"{processor()}, target {targets.find('host').name}.")
    for name in [options.only] if options.only else ["int8"] if shapes else reports:
        for section in reports[name]:
            print(f"\n{section}", flush=True)


main()
