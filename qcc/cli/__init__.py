"""The `qcc` command. Exit status: 0, 1 for a refusal, 2 for a wrong call."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import qcc

_SOURCE = "file.py:name (a qcc.Program, or a function with --input), or a .mlir or .qcc file"


def main(arguments: Sequence[str] | None = None) -> int:
    options, rest = (parser := _parser()).parse_known_args(arguments)
    if rest and (options.command != "run" or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse stops collecting them at the first option
        options.arrays += rest
    from qcc.cli import commands  # after parsing, so that --help is quick

    try:
        getattr(commands, options.command)(options)
        sys.stdout.flush()
    except qcc.Error as error:
        print(f"qcc: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `qcc ir ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="qcc", description="Compile, run and inspect op graphs.")
    parser.add_argument("--version", action="version", version=f"qcc {qcc.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, source: str | None = _SOURCE) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        if source:
            sub.add_argument("source", metavar="SOURCE", help=source)
            sub.add_argument("--target", help="see `qcc targets`; default: host, or the IR's own")
            sub.add_argument("--schedule", metavar="FILE", help="a saved qcc.Schedule")
        if source == _SOURCE:
            sub.add_argument(
                "--input", action="append", default=[], metavar="'x:int8[m,768]'",
                help="one for each argument of a function",
            )  # fmt: skip
            sub.add_argument("--blocks", type=int, default=1, help="for a tile kernel")
        return sub

    sub = command("compile", "write an object with its C header, a saved program, or assembly")
    sub.add_argument(
        "-o",
        dest="output",
        type=Path,
        required=True,
        help="NAME.o, .a, .so, .qcc, .s, .ll, .ptx or .cubin",
    )
    sub.add_argument("--fortran", action="store_true", help="also write a Fortran module")
    sub.add_argument("--name", help="prefix of the exported functions; default: the file's stem")
    sub.add_argument("--dump", metavar="FOLDER", help="also write the IR of every stage")

    sub = command("run", "run on arrays from .npy and .npz files")
    sub.add_argument("arrays", nargs="*", metavar="NAME=FILE", help="or a .npz file of inputs")
    sub.add_argument("-o", dest="output", type=Path, required=True, help="NAME.npz or .npy")
    sub.add_argument("--threads", type=int)
    sub.add_argument("--simulate", action="store_true", help="run a GPU target in the simulator")

    sub = command("ir", "print the IR")
    sub.add_argument("--after", metavar="PASS", help="default: the input graph")
    sub.add_argument("-o", dest="output", type=Path, help="write it, with its constants, instead")

    sub = command("opt", "run some passes on IR, and print the result", "a .mlir file, or -")
    sub.add_argument("-p", "--passes", default="", metavar="PASS,PASS", help="none only verifies")
    sub.add_argument("-o", dest="output", type=Path, help="write it, with its constants, instead")

    command("targets", "list the targets, and which of them run here", None)
    sub = command("cache", "show or empty the cache of compiled code", None)
    sub.add_argument("action", nargs="?", choices=["clear"])
    return parser
