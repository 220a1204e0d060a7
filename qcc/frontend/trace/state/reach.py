"""Finds the state that a function can reach, without running it.

The search starts at the function's closure, defaults and globals, and goes on through containers,
objects, classes, modules and other functions. Of a namespace it takes only the names that some
function on the way mentions, so `self.history` is left out if no method in reach reads a `history`.
"""

from __future__ import annotations

import array
import functools
import gc
import io
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from qcc.frontend.trace.scalars import Scalar
from qcc.frontend.trace.state import variables
from qcc.frontend.trace.state.freezing import owner_of
from qcc.frontend.trace.state.names import names_in
from qcc.frontend.trace.state.values import is_library, package_of
from qcc.frontend.trace.state.variables import MISSING, Variable
from qcc.frontend.trace.tensor import Tensor
from qcc.support.arrays import Array

_PLAIN = (int, float, complex, str, bytes, type(None), CodeType, np.generic, np.dtype)
_SEQUENCES = (list, set, deque, bytearray, array.array)
_REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}
_NOT_CALLED = {"__repr__", "__annotations__", "__dataclass_fields__", "__slotnames__"}
_STATEFUL_MODULES = {
    "numpy": {"random"},
    "numpy.random": None,
    "random": None,
    "os": {"environ", "getenv"},
}
"""The libraries' modules that do lead to state: by these names, or by any."""
_MODULE_INTERNALS = {"__builtins__", "__loader__", "__spec__", "__warningregistry__"}
_CACHED_FUNCTION = type(functools.cache(id))
_WRAPPED: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


@dataclass
class _Namespace:
    """Variables that are followed once their names turn out to be used."""

    variable: Callable[[str], Variable]
    pending: set[str]
    is_reflected: bool = False
    """Whether `getattr` and its kin can reach it."""


@dataclass
class Reach:
    """What some functions and values can reach."""

    variables: list[Variable] = field(default_factory=list[Variable])
    containers: list[Any] = field(default_factory=list[Any])
    instance_dicts: list[Mapping[str, Any]] = field(default_factory=list[Mapping[str, Any]])
    arrays: list[Array] = field(default_factory=list[Array])
    traced: list[Tensor | Scalar] = field(default_factory=list[Tensor | Scalar])
    generators: list[Variable] = field(default_factory=list[Variable])
    """The states of random generators, which matter only to a function that draws."""
    has_cache: bool = False
    """Whether a memoized function is in reach, whose cache a run may add to."""
    has_iterator: bool = False
    """An iterator's state can be neither read nor restored."""
    calls_type: bool = False
    names: set[str] = field(default_factory=set[str])
    """The variables and attributes that its functions read."""

    @property
    def places(self) -> set[Any]:
        """Names the state, so that what two searches have found can be compared."""
        holders = [*self.containers, *map(owner_of, self.arrays)]
        return {
            *(variable.place for variable in (*self.variables, *self.generators)),
            *map(id, holders),
        }


def reach(roots: Iterable[Any], writes: bool = False, reflects: bool = False) -> Reach:
    """`writes` includes the state that is only assigned or added to. `reflects` includes every
    attribute of the objects that are found, as if `getattr` were in use."""
    search = _Search(writes, {"getattr"} if reflects else set())
    search.run(roots)
    return search.found


class _Search:
    def __init__(self, writes: bool, read: set[str]):
        self.read, self.mentioned = {"__wrapped__", *read}, set[str]()
        self.found, self.writes = Reach(names=self.read), writes
        self.subscripted: set[str] = set()
        self.values: list[Any] = []
        self.namespaces: list[_Namespace] = []
        self.seen: dict[int, Any] = {}
        self.classes: set[type] = set()
        self.places: set[tuple[int, str]] = set()

    def run(self, roots: Iterable[Any]) -> None:
        self.values += roots
        while self.values:
            while self.values:
                value = self.values.pop()
                if id(value) not in self.seen and not _is_plain(value):
                    self.seen[id(value)] = value
                    self._visit(value)
            for namespace in self.namespaces:  # which grows meanwhile
                self._follow_used_names(namespace)

    def _follow_used_names(self, namespace: _Namespace) -> None:
        takes_all = namespace.is_reflected and not self.read.isdisjoint(_REFLECTION)
        used = namespace.pending & self.read | namespace.pending & self.mentioned
        for name in list(namespace.pending if takes_all else used):
            variable = namespace.variable(name)
            value, is_read = variable.get(), takes_all or self.writes or name in self.read
            if not is_read and name in self.subscripted and type(value) is dict:
                if self._watch(variable):  # its keys are names like any others
                    self._add_dict(value)
            elif is_read or name in self.subscripted or not _is_tally(value):
                namespace.pending.remove(name)
                self._follow(variable)

    def _watch(self, variable: Variable) -> bool:
        """Returns whether the variable is new."""
        is_new = variable.place not in self.places
        if is_new:
            self.places.add(variable.place)
            self.found.variables.append(variable)
        return is_new

    def _follow(self, variable: Variable) -> None:
        self._watch(variable)
        self.values.append(variable.get())

    def _visit(self, value: Any) -> None:
        if issubclass(type(value), Tensor | Scalar):
            self._visit_traced(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
            constructors = (getattr(value, name, None) for name in _CONSTRUCTORS)
            self.values += [] if is_library(value.__module__) else constructors
        elif package_of(type(value).__module__) == "qcc":
            self.values.append(getattr(value, "__wrapped__", None))  # the others are immutable
        else:
            self._visit_contents(value)
            self._visit_attributes(value)

    def _visit_traced(self, value: Tensor | Scalar) -> None:
        self.found.traced.append(value)
        for name in ("value", "undefined_by") if isinstance(value, Tensor) else ():
            storage = vars(value)["storage"]
            get = functools.partial(getattr, storage, name)
            self.found.variables.append(Variable((id(storage), name), get))

    def _visit_function(self, function: FunctionType) -> None:
        self._add_dict(vars(function))
        if function is os.getenv:
            self.values.append(os.environ)
        if is_library(function.__globals__.get("__name__")):
            return
        names, scope = names_in(function.__code__), function.__globals__
        self.read |= names.read
        self.mentioned |= names.mentioned
        self.subscripted |= names.subscripted
        self.found.calls_type |= names.calls_type
        for name in ("__code__", "__defaults__", "__kwdefaults__"):  # a reloader replaces these
            self._follow(variables.attribute(function, name))
        self.values += [sys.modules.get(name) for name in names.modules]
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self.namespaces.append(_Namespace(lambda name: variables.cell(cells[name]), set(cells)))
        own = {name for name in names.mentioned if name in scope or name in names.assigned}
        if not names.read.isdisjoint(("globals", "eval")):
            own = {name for name in scope if not name.startswith("__")}
            self.read |= own
        self.namespaces.append(_Namespace(functools.partial(variables.entry, scope), own))

    def _visit_module(self, module: ModuleType) -> None:
        if not is_library(module.__name__):
            self._add_dict(vars(module), is_reflected=True)
        elif module.__name__ in _STATEFUL_MODULES:
            names = set(_STATEFUL_MODULES[module.__name__] or vars(module))
            self.values += [getattr(module, n) for n in names & self.read]  # which may import it
            self.namespaces.append(
                _Namespace(functools.partial(variables.entry, vars(module)), names)
            )

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base in self.classes or is_library(base.__module__):
                continue
            self.classes.add(base)
            names = set(vars(base)) - _CONSTRUCTORS - _NOT_CALLED
            special = {name for name in names if name.startswith("__") and name.endswith("__")}
            for name in special:  # operators call these
                if callable(vars(base)[name]):
                    self._follow(variables.class_attribute(base, name))
            self.found.instance_dicts.append(vars(base))
            variable = functools.partial(variables.class_attribute, base)
            self.namespaces.append(_Namespace(variable, names - special, is_reflected=True))

    def _visit_contents(self, value: Any) -> None:
        """Follows what a built-in type holds, apart from attributes."""
        if isinstance(value, np.ndarray):
            self.found.arrays.append(value)
            self.values += list(value.flat) if value.dtype == object else []
            buffer = owner_of(value).base
            self.values += [buffer] if _is_torch_tensor(buffer) else []
        elif isinstance(value, np.void):  # an element of a structured array is a view
            self.values.append(value.base)
        elif _is_torch_tensor(value):
            self._visit_torch_tensor(value)
        elif isinstance(value, _CACHED_FUNCTION):
            self.found.has_cache = True
            for held in gc.get_referents(value):
                self.values += held.values() if isinstance(held, dict) else [held]
        elif isinstance(value, tuple | frozenset):
            self.values += value
        elif isinstance(value, (dict, MappingProxyType, *_SEQUENCES)):
            self.found.containers.append(value)
            self.values += value.values() if isinstance(value, Mapping) else value
        elif isinstance(value, weakref.ref):
            self.values.append(value())
        elif isinstance(value, ContextVar):
            self._follow(Variable((id(value), ""), functools.partial(value.get, MISSING)))
        elif state := variables.generator_state(value):
            self.found.generators.append(state)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.found.has_iterator |= is_library(type(value).__module__)
        for kind, names in _WRAPPED.items():
            self.values += [getattr(value, name) for name in names if isinstance(value, kind)]

    def _visit_torch_tensor(self, tensor: Any) -> None:
        if not tensor.is_inference():
            self._follow(Variable((id(tensor), ""), lambda: (tensor._version, tensor.data_ptr())))
        if tensor.is_cpu:  # a write through `.data` is not counted
            data = tensor.new_empty(0, dtype=sys.modules["torch"].uint8)
            self.found.arrays.append(np.from_dlpack(data.set_(tensor.untyped_storage())))

    def _visit_attributes(self, value: Any) -> None:
        kind = type(value)
        if package_of(kind.__module__) == "logging":
            return
        self._visit_class(kind)
        slots = {
            name
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        }
        if slots:
            self.namespaces.append(
                _Namespace(functools.partial(variables.attribute, value), slots, True)
            )
        if kind.__dictoffset__ or isinstance(value, threading.local):
            self.found.variables.append(variables.attribute(value, "__dict__"))
            namespace = self._add_dict(vars(value), is_reflected=True)
            # A library's code is not searched, and may read any attribute of its own objects.
            is_opaque = is_library(kind.__module__) and callable(value)
            if is_opaque or isinstance(value, Mapping) or hasattr(kind, "__getattr__"):
                self.read |= namespace.pending

    def _add_dict(self, entries: dict[str, Any], is_reflected: bool = False) -> _Namespace:
        self.found.instance_dicts.append(entries)
        names = set(entries) - _MODULE_INTERNALS
        self.namespaces.append(
            _Namespace(functools.partial(variables.entry, entries), names, is_reflected)
        )
        return self.namespaces[-1]


def _is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.layout is torch.strided


def _is_plain(value: Any) -> bool:
    kind = type(value)
    return value is MISSING or (
        issubclass(kind, _PLAIN) and kind is not np.void and not kind.__dictoffset__
    )


def _is_tally(value: Any) -> bool:
    """Whether adding to a value runs none of the user's code, which might read it."""
    if isinstance(value, list | dict):
        return all(map(_is_tally, value.values() if isinstance(value, dict) else value))
    kind = type(value)
    is_bare = is_library(kind.__module__) and not kind.__dictoffset__
    return is_bare or issubclass(kind, Tensor | Scalar)
