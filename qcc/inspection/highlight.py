"""The kinds of token in IR and assembly. The patterns suit both Python and JavaScript."""

import re

TOKENS = {
    "string": (r'"[^"\n]*"', 32),
    "value": (r"[%@][\w.]+", 36),
    "type": (r"![\w.]+|\b(?:u?i|b?f)\d+\b|\b(?:vector|index)\b", 33),
    "op": (r"\b(?:qcc|tile|vec|scf|func|builtin|llvm)\.[\w.]+|^\t[a-z][\w.]*", 35),
    "number": (r"\b\d[\w.]*", 34),
}
"""Each kind of token has a pattern and an ANSI colour."""
_ANY = re.compile("|".join(f"({pattern})" for pattern, _ in TOKENS.values()), re.M)


def coloured(text: str) -> str:
    colours = [colour for _, colour in TOKENS.values()]
    return _ANY.sub(lambda m: f"\x1b[{colours[(m.lastindex or 1) - 1]}m{m[0]}\x1b[0m", text)
