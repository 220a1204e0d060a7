"""The commands' options, and their help."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import qcc
from qcc.symbolic.precision import LEVELS

_MODEL = "a .gguf file, a checkpoint's folder, or its name on Hugging Face"
_SOURCE = (
    "file.py:name (a qcc.Program, or a function with --input); a .onnx, .pt2, .mlir or .qcc file; "
    f"or a language model: {_MODEL}"
)
_LAYER = "layer.py:layer --input 'x:int8[m,768]'"
_COMMANDS = {
    "chat": (
        "talk to a language model",
        [
            "model.gguf",
            "HuggingFaceTB/SmolLM2-135M-Instruct --weights Q8_0 -p 'Name three rivers.'",
        ],
    ),
    "serve": (
        "answer OpenAI's API with a language model",
        ["model.gguf", "HuggingFaceTB/SmolLM2-135M-Instruct --weights Q8_0 --port 8080"],
    ),
    "compile": (
        "write an object with its C header, a saved program, or assembly",
        [f"{_LAYER} -o layer.o", "model.onnx -o model.so --target avx2,avx512-vnni"],
    ),
    "run": ("run on arrays from .npy and .npz files", ["model.qcc ids=ids.npy -o out.npz"]),
    "ir": (
        "print the IR, or write a page that steps through it",
        [f"{_LAYER} --after fuse", "model.onnx --html model.html"],
    ),
    "opt": ("run some passes on IR, and print the result", ["graph.mlir -p decompose,fuse"]),
    "explain": (
        "say what each kernel holds, why fusion stopped, and how it is tiled",
        [f"{_LAYER} --size m=128", "model.onnx"],
    ),
    "verify": (
        "check the compiled code against NumPy, and name the first kernel that diverges",
        [f"{_LAYER} --size m=37", "model.onnx inputs.npz"],
    ),
    "bench": (
        "say where the time goes, and time each kernel against this machine's limits",
        [f"{_LAYER} --size m=128 --roofline layer.svg", "model.onnx inputs.npz --json"],
    ),
    "tune": ("search for a faster schedule", [f"{_LAYER} --size m=128 -o layer.json --budget 60"]),
    "targets": ("list the targets, and which of them run here", [""]),
    "cache": ("show or empty the cache of compiled code", ["", "clear"]),
}


def _size(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*", text)):
        raise argparse.ArgumentTypeError(f"expected a form such as m=128, got {text!r}")
    return match[1], int(match[2])


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qcc",
        description="Compile, run and inspect op graphs.",
        epilog="`qcc COMMAND --help` gives examples.",
    )
    parser.add_argument("--version", action="version", version=f"qcc {qcc.__version__}")
    group = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {
        name: group.add_parser(
            name,
            help=summary,
            description=summary,
            epilog="examples:" + "".join(f"\n  qcc {name} {line}".rstrip() for line in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for name, (summary, examples) in _COMMANDS.items()
    }

    def option(names: str, *flags: str, **settings: Any) -> None:
        for name in names.split():
            commands[name].add_argument(*flags, **settings)

    compiling = "compile run ir explain verify bench tune"
    option(compiling, "source", metavar="SOURCE", help=_SOURCE)
    option("opt", "source", metavar="FILE", help="a .mlir file, or -")
    option(
        "run verify bench tune",
        "arrays",
        nargs="*",
        metavar="NAME=FILE",
        help="or a .npz file of inputs",
    )
    option("cache", "action", nargs="?", choices=["clear"])

    output = {"dest": "output", "type": Path, "metavar": "OUT"}
    option(
        "compile", "-o", **output, required=True, help=".o, .a, .so, .qcc, .s, .ll, .ptx or .cubin"
    )
    option("run", "-o", **output, required=True, help=".npz or .npy")
    option("ir opt", "-o", **output, help="write it, with its constants, instead")
    option("tune", "-o", **output, help="the schedule's file; default: standard output")

    option(f"{compiling} opt", "--target", help="see `qcc targets`; `compile` takes several: A,B")
    option(f"{compiling} opt", "--schedule", metavar="FILE", help="a saved qcc.Schedule")
    option(
        compiling, "--input", action="append", default=[], metavar="'x:int8[m,768]'",
        help="one for each argument of a function; 'past:size' for an integer",
    )  # fmt: skip
    option(compiling, "--blocks", type=int, default=1, help="for a tile kernel")
    option(compiling, "--activation-scales", choices=["per_token"], help="for an ONNX model")
    option(
        f"{compiling} chat serve", "--precision", choices=LEVELS,
        help="high allows faster float32 products, with TF32's accuracy; fast also rounds the "
        "activations of quantized weights, and is the default for a language model",
    )  # fmt: skip
    option(
        compiling, "--weights", metavar="[PATTERN=]FORMAT", action="append", default=[],
        help="rounds the weights, or those whose names match: int8, int4, bfloat16, Q4_K, ...; "
        "PATTERN=none leaves some as they are",
    )  # fmt: skip
    option(
        "verify", "--against", choices=["exact"],
        help="reports what --precision and --weights cost in accuracy, and gain in speed",
    )  # fmt: skip
    option(
        "explain verify bench tune", "--size", type=_size, action="append", default=[],
        metavar="m=128", help="a run-time size; generated inputs default to 64",
    )  # fmt: skip
    option(
        "compile run ir", "--size", dest="fixed", type=_size, action="append", default=[],
        metavar="batch=1", help="fixes a run-time size",
    )  # fmt: skip
    option("run verify tune chat serve", "--threads", type=int, help="default: all cores")
    option("bench", "--threads", type=int, help="default: 1")
    option(
        "run verify chat serve",
        "--simulate",
        action="store_true",
        help="run a GPU target in the simulator",
    )

    option("compile", "--name", help="prefix of the exported functions; default: the file's stem")
    option("compile", "--fortran", action="store_true", help="also write a Fortran module")
    option("compile", "--dump", metavar="FOLDER", help="also write the IR of every stage")
    option("ir", "--after", metavar="PASS", help="default: the input graph")
    option("ir", "--html", type=Path, metavar="FILE", help="write every stage as one page instead")
    option("opt", "-p", "--passes", default="", metavar="PASS,PASS", help="none only verifies")
    option("bench", "--all", action="store_true", help="list every kernel, and not the slowest")
    option("bench", "--json", action="store_true", help="in place of the table")
    option("bench", "--roofline", type=Path, metavar="FILE.svg", help="also draw the roofline")
    option("tune", "--budget", type=float, default=30.0, metavar="SECONDS", help="default: 30")
    _add_chat_options(commands["chat"])
    _add_server_options(commands["serve"])
    for name in "chat", "serve":
        _add_model_options(commands[name])
    return parser


def _add_chat_options(chat: argparse.ArgumentParser) -> None:
    add = chat.add_argument
    add("-p", "--prompt", help="answer this, followed by any piped input, and end")
    add("--system", metavar="TEXT", help="a system message")
    switches = """the chat template's switches, as in '{"enable_thinking": false}'"""
    add("--template", type=json.loads, default={}, metavar="JSON", help=switches)
    add("--raw", action="store_true", help="continue the text, with no chat template")
    add("--max-tokens", type=int, metavar="N", help="for each answer")
    add("--temperature", type=float, metavar="T", help="0 is greedy; default: the model's, or 0")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="leave out tokens under P times the likeliest")
    add("--repetition-penalty", type=float, metavar="R", help="over 1, earlier tokens are rarer")
    add("--presence-penalty", type=float, metavar="P", help="taken from an answer's own tokens")
    add("--frequency-penalty", type=float, metavar="F", help="the same, for each time they came")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--stop", action="append", metavar="TEXT", help="ends an answer; may be repeated")
    add("--no-guess", dest="guess", action="store_false", help="one token in each step")


def _add_server_options(serve: argparse.ArgumentParser) -> None:
    add, names = serve.add_argument, {"action": "append", "default": []}
    add("--host", default="127.0.0.1", help="default: 127.0.0.1; a network's address needs a key")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help="what clients must send; default: $QCC_API_KEY")
    add("--no-api-key", action="store_true", help="serve a network with no key")
    add("--allow-host", **names, metavar="NAME", help="a name by which clients reach it")
    add("--allow-origin", **names, metavar="URL", help="the origin of web pages that may ask")
    add("--name", help="the model's id; default: SOURCE's name")
    add("--max-sequences", type=int, default=32, metavar="N", help="in one step; default: 32")
    add("--max-queue", type=int, default=128, metavar="N", help="further requests; default: 128")
    add("--cache-mb", type=int, metavar="N", help="for all sequences; default: 1/4 of the memory")


def _add_model_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("source", metavar="SOURCE", help=_MODEL)
    add("--weights", action="append", default=[], metavar="FORMAT", help="such as Q4_K_M or Q8_0")
    add("--context", type=int, metavar="N", help="tokens held; default: the model's limit")
    add("--cache", metavar="TYPE", help="of keys and values: float32, float16, int16 or int8")
    add("--draft", metavar="SOURCE", help="a smaller model with the same tokens, which guesses")
    add("--target", default="host", help="see `qcc targets`")
