"""Generates code that asks the CPU and the operating system which features it may use."""

from collections.abc import Sequence
from functools import cache, reduce

from qcc.backends.llvm.ir import Function, Module, Value, i32, i64, string
from qcc.targets.cpu import AMX_PERMISSION, CPUID, HWCAP, OSXSAVE, X86_ROUTINES
from qcc.targets.host import SYSCTL


def define(module: Module, name: str, triple: str, features: Sequence[str]) -> None:
    """Define `i64 NAME()`, whose bit n says whether `features[n]` is there."""
    f = Function(module, name, "internal i64")
    on_arm = _from_sysctl if "darwin" in triple else _from_hwcaps
    found = (_on_x86 if triple.startswith("x86") else on_arm)(f, features) if features else []
    bits = (f.select(present, i64(1 << n), i64(0)) for n, present in enumerate(found))
    f.finish(reduce(lambda a, b: f.binary("or", a, b), bits, i64(0)))


def has_all(f: Function, word: Value, mask: int) -> Value:
    wanted = Value(word.type, str(mask))
    return f.compare("icmp eq", f.binary("and", word, wanted), wanted)


def request_tiles(f: Function) -> Value:
    """Asks Linux for permission to use AMX, and returns whether it was granted."""
    return f.compare("icmp eq", _routine(f, "arch_prctl", *map(i64, AMX_PERMISSION)), i32(0))


def _from_sysctl(f: Function, features: Sequence[str]) -> list[Value]:
    def has(feature: str) -> Value:
        symbol, key = f"{f.name}.{feature}", string(SYSCTL[feature].encode() + b"\0")
        f.module.parts[symbol] = f"@{symbol} = private constant {key}"
        f.store(i32(0), answer := f.stack("i32"))
        f.store(i64(4), size := f.stack("i64"))
        unchanged = Value("ptr", "null"), i64(0)
        f.call("i32", "sysctlbyname", Value("ptr", f"@{symbol}"), answer, size, *unchanged)
        return f.compare("icmp ne", f.load("i32", answer), i32(0))

    return [has(feature) if feature in SYSCTL else Value("i1", "true") for feature in features]


def _from_hwcaps(f: Function, features: Sequence[str]) -> list[Value]:
    places = (HWCAP[feature] for feature in features)
    return [has_all(f, f.call("i64", "getauxval", i64(word)), 1 << bit) for word, bit in places]


def _routine(f: Function, routine: str, *arguments: Value) -> Value:
    name, code = f"{f.name}.{routine}", string(bytes.fromhex(X86_ROUTINES[routine]))
    head = f"define internal i32 @{name}({', '.join(value.type for value in arguments)})"
    f.module.parts[name] = f"{head} naked noinline nounwind prologue {code} {{ unreachable }}"
    return f.call("i32", name, *arguments)


def _on_x86(f: Function, features: Sequence[str]) -> list[Value]:
    words = f.emit("ptr", "alloca [4 x i32]")

    @cache
    def cpuid(leaf: int, subleaf: int) -> list[Value]:
        _routine(f, "cpuid", i32(leaf), i32(subleaf), words)
        return f.elements(f.load("<4 x i32>", words, 4))

    def has(feature: str) -> Value:
        leaf, subleaf, register, bit, state = CPUID[feature]
        present = f.binary(
            "and",
            f.compare("icmp uge", cpuid(0, 0)[0], i32(leaf)),
            has_all(f, cpuid(leaf, subleaf)["abcd".index(register)], 1 << bit),
        )
        return f.binary("and", present, has_all(f, saved, state))

    readable = has_all(f, cpuid(1, 0)[2], 1 << OSXSAVE)
    (saved,) = f.branch(readable, lambda: [_routine(f, "xgetbv")], lambda: [i32(0)])
    return list(map(has, features))
