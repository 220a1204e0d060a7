"""Finds whether the body of a `with` is left by `return`, `break` or `continue`.

Python does not tell a context manager that. But each way out has a call of `__exit__` of its own,
and after an exception that `__exit__` swallows, the code goes on as after the body's end. So a body
has jumped if the code that follows its call is not the code that follows that one.
"""

import dis
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, cast

_TIDYING = ("NOP", "POP_TOP", "POP_EXCEPT", "NOT_TAKEN", "EXTENDED_ARG", "PRECALL", "CALL")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


def has_jumped(frame: FrameType, entered_at: int) -> bool:
    """Call it from `__exit__`, with what the frame's `f_lasti` was in `__enter__`."""
    code = _disassembled(frame.f_code)
    handler = code.handler(code.after(entered_at)[0].offset)
    swallowed = next(step for step in code.after(handler) if step.opname.endswith("_IF_TRUE"))
    return code.landing(frame.f_lasti + 1) != code.landing(swallowed.argval)


class _Code:
    def __init__(self, code: CodeType):
        bytecode = dis.Bytecode(code)
        self._steps, self._table = list(bytecode), cast(Any, bytecode).exception_entries

    def after(self, offset: int) -> list[dis.Instruction]:
        return [step for step in self._steps if step.offset > offset]

    def handler(self, offset: int) -> int:
        return next(entry.target for entry in self._table if entry.start <= offset < entry.end)

    def landing(self, offset: int) -> object:
        """Returns the place in the source of the first real work from an offset on, or None for a
        bare return. The compiler copies short blocks, so the work's offset would not do."""
        has_none = False
        for step in self.after(offset - 1):
            if step.opname in _JUMPS:
                return self.landing(step.argval)
            if step.opname == "RETURN_VALUE" and has_none:
                return None
            has_none = step.opname in ("LOAD_CONST", "RETURN_CONST") and step.argval is None
            if has_none and step.opname == "RETURN_CONST":
                return None
            if not has_none and step.opname not in _TIDYING:
                return step.positions
        return None


_disassembled = lru_cache(maxsize=8)(_Code)
