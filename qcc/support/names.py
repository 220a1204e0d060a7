"""Names that are valid in IR, in LLVM and in C."""

import re


def identifier(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return name if name[:1].isalpha() else f"graph{name}"
