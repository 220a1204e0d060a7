"""The `qcc` command. It exits with 0 on success, 1 on a `qcc.Error`, and 2 on a usage error."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

import qcc
from qcc.cli.parser import build_parser


def main(arguments: Sequence[str] | None = None) -> int:
    options, rest = (parser := build_parser()).parse_known_args(arguments)
    if rest and (not hasattr(options, "arrays") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse stops collecting them at the first option
        options.arrays += rest
    try:
        # Imported after parsing, so that --help is quick. A cached chat needs no compiler.
        has_own = options.command in ("chat", "serve")
        module = import_module(f"qcc.cli.{options.command if has_own else 'commands'}")
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            getattr(module, options.command)(options)
        sys.stdout.flush()
    except qcc.Error as error:
        print(f"qcc: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `qcc ir ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"qcc: warning: {message}", file=sys.stderr)
