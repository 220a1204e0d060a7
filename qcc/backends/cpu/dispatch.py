"""Builds an exported object: a version of the program for each target, and entry points that
dispatch on the CPU's features."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from qcc.backends.cpu import entry, features, kernels
from qcc.backends.llvm.ir import Function, Module, Value, i32, i64, string
from qcc.dialects import module
from qcc.runtime import abi
from qcc.symbolic.constants import Constant
from qcc.targets import Target

Version = tuple[ModuleOp, Target]
_NULL = Value("ptr", "null")


def baseline(target: Target) -> Target:
    """Returns the target without optional features, which every CPU of its architecture runs."""
    return replace(target, features=(), vector_bytes=16)


def translate(versions: Sequence[Version], name: str) -> tuple[Module, dict[str, Constant]]:
    """Returns the LLVM module and the data of its constants, which the module only declares.
    `versions` must be ordered best first."""
    targets = [target for _, target in versions]
    result, constants = kernels.new_module(targets[0]), dict[str, Constant]()
    prefixes = [f"{name}.{module.identifier(target.name)}" for target in targets]
    for (program, target), prefix in zip(versions, prefixes, strict=True):
        result.attributes = kernels.attributes(target)
        entry.define(result, program, target, prefix, linkage="internal ")
        constants |= entry.constants(program, prefix)

    result.attributes = kernels.attributes(baseline(targets[0]))
    _define_choice(result, name, targets)
    signature = module.signature(versions[0][0])
    arrays = ["ptr"] * len(signature.inputs + signature.results)
    sizes = ["i64"] * len(signature.sizes)
    _define_entry(result, name, prefixes, "workspace_size", [*sizes, "ptr"], i64(0))
    types = [*arrays, *sizes, "ptr", "i64", "ptr"]
    _define_entry(result, name, prefixes, "run", types, i32(abi.UNSUPPORTED_CPU))
    return result, constants


def _define_choice(result: Module, name: str, targets: Sequence[Target]) -> None:
    """Defines `NAME.choice`, which returns the index of the first version that can run."""
    names = list(dict.fromkeys(item for target in reversed(targets) for item in target.features))
    features.define(result, f"{name}.features", targets[0].triple, names)

    # Under a hypervisor `cpuid` takes microseconds. The loader runs an ifunc's resolver just once.
    once = bool(names) and targets[0].triple.startswith("x86_64-unknown-linux")
    numbers = answers = [i32(number) for number in range(len(targets) + 1)]
    if once:
        for number in numbers:
            Function(result, f"{name}.choice{number.text}", "internal i32").finish(number)
        answers = [Value("ptr", f"@{name}.choice{number.text}") for number in numbers]
        result.parts[f"{name}.choice"] = (
            f"@{name}.choice = internal ifunc i32 (), ptr @{name}.choose"
        )
    f = Function(result, f"{name}.{'choose' if once else 'choice'}", f"internal {answers[0].type}")
    present = f.call("i64", f"{name}.features")
    for target, answer in zip(targets, answers, strict=False):
        needed = sum(1 << names.index(item) for item in target.features)
        f.return_if(features.has_all(f, present, needed), answer)
    f.finish(answers[-1])

    f = Function(result, f"{name}_target", "ptr")
    choice = f.call("i32", f"{name}.choice")
    for target, number in zip(targets, numbers, strict=False):
        f.return_if(f.compare("icmp eq", choice, number), _text(f, target.name))
    f.finish(_NULL)

    f = Function(result, f"{name}_missing_feature", "ptr")
    f.return_if(f.compare("icmp ne", f.call("i32", f"{name}.choice"), numbers[-1]), _NULL)
    absent = f.binary("xor", f.call("i64", f"{name}.features"), i64(-1))
    for item in targets[-1].features:
        f.return_if(features.has_all(f, absent, 1 << names.index(item)), _text(f, item))
    f.finish(_NULL)


def _text(f: Function, text: str) -> Value:
    symbol, data = f"{f.name}.{module.identifier(text)}", string(text.encode() + b"\0")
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
