import argparse
import platform
import re
from pathlib import Path

from benchmarks import int8_layer
from qcc import targets


def processor():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def main():
    parser = argparse.ArgumentParser(description="Race qcc against its peers, in Markdown.")
    parser.add_argument("shapes", nargs="*", metavar="M,K,N", help="default: the documented ones")
    shapes = [tuple(map(int, text.split(","))) for text in parser.parse_args().shapes]
    print(f"{processor()}, target {targets.find('host').name}.")
    for section in int8_layer.report(shapes or int8_layer.SHAPES):
        print(f"\n{section}", flush=True)


main()
