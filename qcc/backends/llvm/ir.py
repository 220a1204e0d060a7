"""A small builder of LLVM IR text. `llvmlite.ir` lacks bfloat and string attributes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np


@dataclass(slots=True, unsafe_hash=True)  # a frozen one takes three times as long to make
class Value:
    type: str
    text: str

    depth: int = 0
    """The nesting depth of the region that defines the value."""

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def i64(number: int) -> Value:
    return Value("i64", str(number))


def i32(number: int) -> Value:
    return Value("i32", str(number))


def vector(lanes: int, element: str) -> str:
    return f"<{lanes} x {element}>"


def split(type_: str) -> tuple[int, str]:
    """Returns a vector type's length and element type."""
    lanes, element = type_[1:-1].split(" x ")
    return int(lanes), element


def bits(element: str) -> int:
    return {"half": 16, "bfloat": 16, "float": 32, "double": 64}.get(element) or int(element[1:])


def suffix(type_: str) -> str:
    """Returns a type as it is mangled in an intrinsic's name."""
    if type_.startswith("<"):
        return f"v{split(type_)[0]}{suffix(split(type_)[1])}"
    return {"float": "f32", "double": "f64"}.get(type_, type_)


def splat(type_: str, text: object) -> Value:
    return Value(type_, f"splat ({split(type_)[1]} {text})")


def numbers(element: str, items: Sequence[object]) -> Value:
    return Value(vector(len(items), element), f"<{', '.join(f'{element} {n}' for n in items)}>")


def string(data: bytes) -> Value:
    escapes = np.array([f"\\{byte:02X}".encode() for byte in range(256)], "S3")
    text = escapes[np.frombuffer(data, np.uint8)].tobytes().decode()
    return Value(f"[{len(data)} x i8]", f'c"{text}"')


class Module:
    def __init__(self, triple: str, attributes: str):
        self.attributes = attributes
        """The attributes that functions get if they are defined from now on."""
        self.parts: dict[str, str] = {"triple": f'target triple = "{triple}"'}
        """The text of the globals, declarations and functions, by name."""

    def __str__(self) -> str:
        return "\n\n".join(self.parts.values()) + "\n"


@dataclass
class Region:
    is_loop: bool = False
    lines: list[str] = field(default_factory=list[str])
    known: dict[Hashable, Value] = field(default_factory=dict[Hashable, Value])


Values = Sequence[Value]


class Function:
    """Builds one LLVM function. A region's text joins its parent's only once it is complete, so
    code can still be hoisted into an enclosing region, before the loop or branch being built."""

    def __init__(self, module: Module, name: str, prefix: str, suffix: str = ""):
        self.module, self.name, self._prefix, self._suffix = module, name, prefix, suffix
        self._parameters: list[str] = []
        self._regions = [Region()]
        self._numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self._regions) - 1

    def fresh(self, hint: str | None = None) -> str:
        return f"{hint or 'v'}.{next(self._numbers)}"

    def parameter(self, type_: str, hint: str | None, attributes: str = "") -> Value:
        name = f"%{self.fresh(hint)}"
        self._parameters.append(" ".join(filter(None, (type_, attributes, name))))
        return Value(type_, name)

    def finish(self, result: Value | None = None) -> None:
        self.do(f"ret {result or 'void'}")
        head = f"define {self._prefix} @{self.name}({', '.join(self._parameters)})"
        head += f"{self._suffix} {self.module.attributes}"
        self.module.parts[self.name] = "\n".join([f"{head} {{", *self._regions[0].lines, "}"])

    def do(self, instruction: str, depth: int = -1) -> None:
        self._regions[depth].lines.append(f"  {instruction}")

    def emit(self, type_: str, instruction: str, depth: int | None = None) -> Value:
        result = Value(type_, f"%{self.fresh()}", self.depth if depth is None else depth)
        self.do(f"{result.text} = {instruction}", result.depth)
        return result

    def stack(self, type_: str) -> Value:
        """Returns a stack slot. It is allocated in the entry block, so that the frame is static."""
        slot = Value("ptr", f"%{self.fresh('slot')}")
        self._regions[0].lines.insert(0, f"  {slot.text} = alloca {type_}, align 64")
        return slot

    def invariant(self, type_: str, instruction: str, *operands: Value) -> Value:
        """Emits an instruction that is safe to speculate. An equal earlier one is reused, and a new
        one is hoisted out of the innermost loop if its operands allow."""
        for region in self._regions:
            if instruction in region.known:
                return region.known[instruction]
        loops = [depth for depth, region in enumerate(self._regions) if region.is_loop]
        depth = max(loops[-1] - 1 if loops else self.depth, *(v.depth for v in operands))
        result = self._regions[depth].known[instruction] = self.emit(type_, instruction, depth)
        return result

    def binary(self, op: str, left: Value, right: Value) -> Value:
        return self.emit(left.type, f"{op} {left}, {right.text}")

    def compare(self, op: str, left: Value, right: Value) -> Value:
        type_ = vector(split(left.type)[0], "i1") if left.type.startswith("<") else "i1"
        return self.emit(type_, f"{op} {left}, {right.text}")

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        return self.emit(chosen.type, f"select {condition}, {chosen}, {otherwise}")

    def convert(self, op: str, value: Value, type_: str) -> Value:
        return value if value.type == type_ else self.emit(type_, f"{op} {value} to {type_}")

    def load(self, type_: str, pointer: Value, align: int = 8) -> Value:
        return self.emit(type_, f"load {type_}, {pointer}, align {align}")

    def store(self, value: Value, pointer: Value, align: int = 8) -> None:
        self.do(f"store {value}, {pointer}, align {align}")

    def advance(self, pointer: Value, count: Value, element: str = "i8") -> Value:
        instruction = f"getelementptr {element}, {pointer}, {count}"
        return self.invariant(pointer.type, instruction, pointer, count)

    def shuffle(self, first: Value, second: Value | None, lanes: Sequence[int | None]) -> Value:
        mask = numbers("i32", ["poison" if lane is None else lane for lane in lanes])
        other = second or Value(first.type, "poison")
        if not first.text.startswith("%"):  # LLVM aborts on storing an interleaving of constants
            first = self.emit(first.type, f"freeze {first}")
        type_ = vector(len(lanes), split(first.type)[1])
        return self.emit(type_, f"shufflevector {first}, {other}, {mask}")

    def broadcast(self, scalar: Value, lanes: int) -> Value:
        return self.shuffle(
            self.convert("bitcast", scalar, vector(1, scalar.type)), None, [0] * lanes
        )

    def elements(self, value: Value) -> list[Value]:
        lanes, item = split(value.type)
        return [self.emit(item, f"extractelement {value}, i32 {lane}") for lane in range(lanes)]

    def vector(self, elements: Values) -> Value:
        result = Value(vector(len(elements), elements[0].type), "poison")
        for lane, element in enumerate(elements):
            result = self.emit(result.type, f"insertelement {result}, {element}, i32 {lane}")
        return result

    def words(self, value: Value) -> list[Value]:
        lanes, item = split(value.type)
        return self.elements(
            self.convert("bitcast", value, vector(lanes * bits(item) // 32, "i32"))
        )

    def call_for_vector(self, name: str, wanted: str, *arguments: Value) -> Value:
        """Calls a warp-wide intrinsic whose result is a struct, and returns that as a vector."""
        count, item = split(wanted)
        type_ = f"{{{', '.join([item] * count)}}}" if count > 1 else item
        result = self.call(type_, name, *arguments, attributes="convergent")
        fields = (self.emit(item, f"extractvalue {result}, {n}") for n in range(count))
        return self.vector(list(fields) if count > 1 else [result])

    def declare(self, type_: str, name: str, arguments: Values, attributes: str = "") -> str:
        """Declares a function, and returns the text of a call of it."""
        types = ", ".join(value.type for value in arguments)
        self.module.parts.setdefault(name, f"declare {type_} @{name}({types}) {attributes}".strip())
        return f"call {type_} @{name}({', '.join(map(str, arguments))})"

    def call(self, type_: str, name: str, *arguments: Value, attributes: str = "") -> Value:
        instruction = self.declare(type_, name, arguments, attributes)
        if type_ != "void":
            return self.emit(type_, instruction)
        self.do(instruction)
        return Value("void", "")

    def label(self, name: str) -> None:
        self._regions[-1].lines.append(f"{name}:")

    def enter(self, name: str) -> None:
        self.do(f"br label %{name}")
        self.label(name)

    @contextmanager
    def _region(self, is_loop: bool = False) -> Generator[list[str]]:
        self._regions.append(Region(is_loop))
        yield self._regions[-1].lines
        self._regions.pop()

    def _phi(self, *sources: tuple[Value, str]) -> str:
        return f"phi {sources[0][0].type} " + ", ".join(f"[{v.text}, %{b}]" for v, b in sources)

    def loop(
        self,
        hint: str | None,
        count: Value,
        start: Values,
        body: Callable[[Value, Values], Values],
        always: bool = False,
    ) -> Values:
        """`always` says that it has a trip. Given a way around it, LLVM may spill its values."""
        name = self.fresh(hint)
        before, top, latch, after = (f"{name}.{part}" for part in ("pre", "body", "next", "end"))
        with self._region(is_loop=True) as lines:
            step = Value(count.type, f"%{name}", self.depth)
            carried = [Value(value.type, f"%{self.fresh('acc')}", self.depth) for value in start]
            results = body(step, carried)
            self.enter(latch)
            following = self.binary("add nuw nsw", step, Value(count.type, "1"))
            self.do(f"br {self.compare('icmp ne', following, count)}, label %{top}, label %{after}")
        zero = Value(count.type, "0")
        self.enter(before)
        always = always or (count.text.isdigit() and count != zero)
        runs = f"{self.compare('icmp sgt', count, zero)}, label %{top}, label %{after}"
        self.do(f"br label %{top}" if always else f"br {runs}")
        self.label(top)
        for value, first, later in zip(
            (step, *carried), (zero, *start), (following, *results), strict=True
        ):
            self.do(f"{value.text} = {self._phi((first, before), (later, latch))}")
        self._regions[-1].lines += lines
        self.label(after)
        if always:
            return [Value(value.type, value.text, self.depth) for value in results]
        pairs = zip(start, results, strict=True)
        return [self.emit(a.type, self._phi((a, before), (b, latch))) for a, b in pairs]

    def branch(
        self,
        condition: Value,
        then: Callable[[], Values | None],
        otherwise: Callable[[], Values | None],
        likely: bool = False,
    ) -> Values:
        name, text = self.fresh("if"), list[str]()
        arms: list[list[tuple[Value, str]]] = []
        for arm, build in ((f"{name}.then", then), (f"{name}.else", otherwise)):
            with self._region() as lines:
                self.label(arm)
                arms.append([(value, f"{arm}.end") for value in build() or ()])
                self.enter(f"{arm}.end")
                self.do(f"br label %{name}.end")
            text += lines
        weights = ', !prof !{!"branch_weights", i32 2000, i32 1}' if likely else ""
        self.do(f"br {condition}, label %{name}.then, label %{name}.else{weights}")
        self._regions[-1].lines += text
        self.label(f"{name}.end")
        return [self.emit(a[0].type, self._phi(a, b)) for a, b in zip(*arms, strict=True)]

    def while_loop(self, condition: Callable[[], Value], body: Callable[[], None]) -> None:
        """Emits a loop whose state is in memory."""
        name = self.fresh("while")
        self.enter(f"{name}.test")
        with self._region() as lines:
            self.do(f"br {condition()}, label %{name}.body, label %{name}.end")
            self.label(f"{name}.body")
            body()
            self.do(f"br label %{name}.test")
        self._regions[-1].lines += lines
        self.label(f"{name}.end")

    def negated(self, condition: Value) -> Value:
        return self.binary("xor", condition, Value("i1", "true"))

    def jump_if(self, condition: Value, label: str) -> None:
        name = self.fresh("pass")
        self.do(f"br {condition}, label %{label}, label %{name}")
        self.label(name)

    def return_if(self, condition: Value, result: Value | None = None) -> None:
        name = self.fresh("check")
        self.do(f"br {condition}, label %{name}.leave, label %{name}.pass")
        self.label(f"{name}.leave")
        self.do(f"ret {result or 'void'}")
        self.label(f"{name}.pass")
