"""Builds an exported object: a version of the program for each target, and entry points that
dispatch on the CPU's features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from qcc.backends.cpu import entry, features, kernels
from qcc.backends.llvm.ir import Function, Module, Value, i32, i64, string
from qcc.dialects import module
from qcc.runtime import abi
from qcc.support.names import identifier
from qcc.symbolic.constants import Constant
from qcc.targets import Target

Version = tuple[ModuleOp, Target]
_NULL = Value("ptr", "null")
_DENIED = "permission to use AMX, which the system denied"


def baseline(target: Target) -> Target:
    """Returns the target without optional features, which every CPU of its architecture runs."""
    return replace(target, features=(), vector_bytes=16)


def translate(versions: Sequence[Version], name: str) -> tuple[Module, dict[str, Constant]]:
    """Returns the LLVM module and the data of its constants, which the module only declares.
    `versions` must be ordered best first."""
    targets = [target for _, target in versions]
    result, constants = kernels.new_module(targets[0]), dict[str, Constant]()
    prefixes = [f"{name}.{identifier(target.name)}" for target in targets]
    for (program, target), prefix in zip(versions, prefixes, strict=True):
        result.attributes = kernels.attributes(target)
        entry.Entry(program, target, prefix, is_exported=True).define(result)
        constants |= entry.constants(program, prefix)

    result.attributes = kernels.attributes(baseline(targets[0]))
    names = list(dict.fromkeys(item for target in reversed(targets) for item in target.features))
    features.define(result, f"{name}.features", targets[0].triple, names)
    _define_choice(result, name, targets, names)
    _define_queries(result, name, targets, names)
    signature = module.signature(versions[0][0])
    arrays = ["ptr"] * len(signature.inputs + signature.results)
    sizes = ["i64"] * len(signature.sizes)
    _define_entry(result, name, prefixes, "workspace_size", [*sizes, "ptr"], i64(0))
    types = [*arrays, *sizes, "ptr", "i64", "ptr", *["ptr"] * signature.allocates]
    _define_entry(result, name, prefixes, "run", types, i32(abi.UNSUPPORTED_CPU))
    return result, constants


def _define_choice(result: Module, name: str, targets: Sequence[Target], names: list[str]) -> None:
    """Defines `NAME.choice`, which returns the index of the first version that can run. Permission
    for AMX changes the whole process, so a call asks for it, and only for a version that has it."""
    versions = dict(enumerate(targets))
    plain = {n: target for n, target in versions.items() if "amx-tile" not in target.features}
    f = Function(result, f"{name}.choice", "internal i32")
    _define_best(result, name, "best", targets, versions, names)
    best = f.call("i32", f"{name}.best")
    if plain != versions:
        _define_best(result, name, "without_tiles", targets, plain, names)
        for number in (*plain, len(targets)):
            f.return_if(f.compare("icmp eq", best, i32(number)), best)
        f.return_if(features.request_tiles(f), best)
        best = f.call("i32", f"{name}.without_tiles")
    f.finish(best)


def _define_best(
    result: Module,
    name: str,
    role: str,
    targets: Sequence[Target],
    candidates: Mapping[int, Target],
    names: list[str],
) -> None:
    """Defines `NAME.ROLE`, which returns the index of the first candidate whose features the CPU
    has, or else the number of targets."""
    # Under a hypervisor `cpuid` takes microseconds. The loader runs an ifunc's resolver just once.
    once = bool(names) and targets[0].triple.startswith("x86_64-unknown-linux")
    symbol, answers = f"{name}.{role}", [i32(number) for number in range(len(targets) + 1)]
    if once:
        for number in answers:
            Function(result, f"{name}.choice{number.text}", "internal i32").finish(number)
        answers = [Value("ptr", f"@{name}.choice{number.text}") for number in answers]
        result.parts[symbol] = f"@{symbol} = internal ifunc i32 (), ptr @{symbol}.resolver"
    f = Function(result, symbol + ".resolver" * once, f"internal {answers[0].type}")
    present = f.call("i64", f"{name}.features")
    for number, target in candidates.items():
        needed = sum(1 << names.index(item) for item in target.features)
        f.return_if(features.has_all(f, present, needed), answers[number])
    f.finish(answers[-1])


def _define_queries(result: Module, name: str, targets: Sequence[Target], names: list[str]) -> None:
    """Defines `NAME_target` and `NAME_missing_feature`."""
    f = Function(result, f"{name}_target", "ptr")
    choice = f.call("i32", f"{name}.choice")
    for number, target in enumerate(targets):
        f.return_if(f.compare("icmp eq", choice, i32(number)), _text(f, target.name))
    f.finish(_NULL)

    f = Function(result, f"{name}_missing_feature", "ptr")
    f.return_if(f.compare("icmp ne", f.call("i32", f"{name}.choice"), i32(len(targets))), _NULL)
    absent = f.binary("xor", f.call("i64", f"{name}.features"), i64(-1))
    for item in targets[-1].features:
        f.return_if(features.has_all(f, absent, 1 << names.index(item)), _text(f, item))
    f.finish(_text(f, _DENIED) if "amx-tile" in targets[-1].features else _NULL)


def _text(f: Function, text: str) -> Value:
    symbol, data = f"{f.name}.{identifier(text)}", string(text.encode() + b"\0")
    f.module.parts[symbol] = f"@{symbol} = private constant {data}"
    return Value("ptr", f"@{symbol}")


def _define_entry(
    result: Module, name: str, prefixes: Sequence[str], role: str, types: list[str], refusal: Value
) -> None:
    f = Function(result, f"{name}_{role}", refusal.type)
    arguments = [f.parameter(type_, None) for type_ in types]
    choice, status = f.call("i32", f"{name}.choice"), refusal
    for number, prefix in enumerate(prefixes):
        (status,) = f.branch(
            f.compare("icmp eq", choice, i32(number)),
            lambda prefix=prefix: [f.call(refusal.type, f"{prefix}_{role}", *arguments)],
            lambda status=status: [status],
        )
    f.finish(status)
