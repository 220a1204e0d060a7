"""Inline PTX, across which LLVM moves no access to memory."""

from qcc.backends.llvm.ir import Function, Value


def inline_asm(
    f: Function, text: str, constraints: str, *arguments: Value, type_: str = "void"
) -> Value:
    listed = ", ".join(map(str, arguments))
    clobbers = ",".join(filter(None, (constraints, "~{memory}")))
    call = f'call {type_} asm sideeffect "{text}", "{clobbers}"({listed}) convergent'
    if type_ != "void":
        return f.emit(type_, call)
    f.do(call)
    return Value("void", "")
