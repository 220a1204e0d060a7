"""Counts the ONNX node tests and the OpInfo samples that pass, makes those counts the floors of the
tests, and puts their totals into the manual:

python -m tests.recount {onnx,opinfo} [OPERATOR ...]
"""

import argparse
import logging
import warnings

from tests.support.floors import ONNX_NODES, OPINFO


def count_onnx(operators):
    from tests.frontend.onnx import test_onnx_nodes

    return test_onnx_nodes.count(operators or list(test_onnx_nodes.cases()))


def count_opinfo(operators):
    from tests.torch.test_opinfo import count_compiled, count_evaluated, samples

    names = operators or samples.OPERATORS
    return {name: count_evaluated(name) | count_compiled(name) for name in names}


SUITES = {"onnx": (ONNX_NODES, count_onnx), "opinfo": (OPINFO, count_opinfo)}


def main():
    parser = argparse.ArgumentParser(description="Set the floors to what passes now.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("operators", nargs="*", help="default: all")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    floors, count = SUITES[options.suite]
    counts = count(options.operators)
    for shortfall in floors.shortfalls(counts):
        print(shortfall)
    floors.write(floors.read() | counts if options.operators else counts)


if __name__ == "__main__":
    main()
