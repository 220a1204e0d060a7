"""An executable holds all that running a compiled program needs, as data that can be stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, fields, is_dataclass, replace
from typing import Any, cast, get_args

import numpy as np

from qcc.runtime import plan as steps
from qcc.runtime.container import Container
from qcc.runtime.nesting import Nesting
from qcc.runtime.plan import Buffer, Failure, Steps, TensorMap
from qcc.runtime.signature import Parameter, Signature, SizeArgument, SizeElement
from qcc.support.errors import InvalidFile
from qcc.symbolic.dtypes import U8, Array, as_dtype
from qcc.symbolic.expr import OPERATIONS, Expr, Factor, Var, product, size, total
from qcc.symbolic.solver import Requirement

ROUTINE = "routine"


@dataclass(frozen=True)
class Executable:
    name: str
    target: str
    triple: str
    features: tuple[str, ...]
    signature: Signature
    image: bytes
    """The code: an object file that imports `constant_symbol`s, or PTX."""
    constants: Sequence[Array]
    workspace: Expr
    """The workspace's size in bytes, in terms of the run-time sizes and `abi.THREADS`."""
    plan: Steps = ()
    """What a GPU's host does. A CPU's plan is compiled into its image."""
    failures: Mapping[int, Failure] = field(default_factory=dict[int, Failure])
    """What each status of a CPU's image means."""
    routines: Sequence[bytes] = ()
    """Object files that each export `ROUTINE`, which the image imports as a `routine_symbol`."""
    compiled_as: str = ""
    """The name that the image's symbols start with, if the program has another."""

    @property
    def prefix(self) -> str:
        return self.compiled_as or self.name

    @property
    def blob_count(self) -> int:
        return 1 + len(self.constants) + len(self.routines)

    def renamed(self, name: str) -> Executable:
        return replace(self, name=name, compiled_as=self.prefix)

    @property
    def on_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    @property
    def wait(self) -> steps.Read | steps.Check | None:
        """The first step at which the host must wait for a GPU."""
        return steps.first_wait(self.plan)

    @property
    def needs_host(self) -> bool:
        """Whether the host reads or allocates between a GPU's launches."""
        return bool(self.wait or self.signature.allocates)

    @property
    def late_checks(self) -> list[steps.Check]:
        """The checks whose flags are left to test after a GPU's call."""
        checks = (step for step in self.plan if isinstance(step, steps.Check))
        return [] if self.needs_host else list(dict.fromkeys(checks))

    def stored(self) -> Container:
        """Serializes the executable. The image is the first blob, and the constants and the
        routines follow it."""
        signature = self.signature
        table = {
            "name": self.name,
            "target": self.target,
            "triple": self.triple,
            "features": self.features,
            "inputs": list(map(_store_parameter, signature.inputs)),
            "results": list(map(_store_parameter, signature.results)),
            "requirements": [[store_expr(r.margin), r.message] for r in signature.requirements],
            "updated": signature.updated,
            "contiguous": signature.contiguous,
            "bound": signature.bound,
            "allocates": signature.allocates,
            "size_arguments": list(map(astuple, signature.size_arguments)),
            "size_elements": list(map(astuple, signature.size_elements)),
            "nesting": signature.nesting and signature.nesting.text,
            "constants": len(self.constants),
            "routines": len(self.routines),
            "prefix": self.prefix,
            "workspace": store_expr(self.workspace),
            "plan": _store(self.plan),
            "failures": _store(tuple(self.failures.items())),
        }
        image, *routines = (np.frombuffer(code, U8) for code in (self.image, *self.routines))
        return Container(table, [image, *self.constants, *routines])

    @staticmethod
    def restored(container: Container) -> Executable:
        table, blobs = container.table, container.blobs
        try:
            signature = Signature(
                tuple(map(_parameter, table["inputs"])),
                tuple(map(_parameter, table["results"])),
                tuple(Requirement(load_expr(terms), text) for terms, text in table["requirements"]),
                tuple(table["updated"]),
                tuple(SizeArgument(*item) for item in table["size_arguments"]),
                Nesting(table["nesting"]) if table["nesting"] else None,
                tuple(SizeElement(*item) for item in table["size_elements"]),
                tuple(table["contiguous"]),
                tuple(table["bound"]),
                table["allocates"],
            )
            routines = blobs[1 + table["constants"] :][: table["routines"]]
            return Executable(
                *(table[key] for key in ("name", "target", "triple")),
                features=tuple(table["features"]),
                signature=signature,
                image=blobs[0].tobytes(),
                constants=blobs[1 : 1 + table["constants"]],
                workspace=load_expr(table["workspace"]),
                plan=_load(table["plan"]),
                failures=dict(_load(table["failures"])),
                routines=[blob.tobytes() for blob in routines],
                compiled_as=table["prefix"],
            )
        except (LookupError, TypeError, ValueError) as error:
            raise InvalidFile(f"its table describes no program: {error!r}") from None


def constant_symbol(name: str, number: int) -> str:
    return f"{name}.constant{number}"


def routine_symbol(name: str, number: int) -> str:
    return f"{name}.routine{number}"


def store_expr(value: Expr) -> list[Any]:
    """Serializes an expression as a list of terms, each a coefficient and then its factors. Any
    `definitions` go before them, each as `["define", terms]`, and are then factors by number."""
    definitions, body = value.definitions()
    return [*(["define", _store_terms(item)] for item in definitions), *_store_terms(body)]


def _store_terms(value: Expr) -> list[Any]:
    return [[c, *map(_store_factor, monomial)] for monomial, c in value.terms.items()]


def _store_factor(factor: Factor) -> Any:
    if isinstance(factor, Var):
        return factor.key
    return [factor.op, _store_terms(factor.left), _store_terms(factor.right)]


def load_expr(stored: Any) -> Expr:
    definitions: list[Expr] = []

    def load_terms(terms: Any) -> Expr:
        return total(product(map(load_factor, factors)) * int(c) for c, *factors in terms)

    def load_factor(item: Any) -> Expr:
        if isinstance(item, int):
            return definitions[item]
        if isinstance(item, str):
            return size(item)
        return OPERATIONS[item[0]](*map(load_terms, item[1:]))

    for _, terms in (item for item in stored if item[0] == "define"):
        definitions.append(load_terms(terms))
    return load_terms(stored[len(definitions) :])


def _store_parameter(parameter: Parameter) -> list[Any]:
    return [parameter.name, parameter.dtype_name, list(map(store_expr, parameter.shape))]


def _parameter(item: Any) -> Parameter:
    name, dtype, shape = item
    return Parameter(name, as_dtype(dtype), tuple(map(load_expr, shape)))


_PARTS = {kind.__name__: kind for kind in (*get_args(steps.Step), Buffer, TensorMap, Failure)}


def _store(part: Any) -> Any:
    """Serializes a plan: a step is `{"Loop": fields}`, and an expression `{"Expr": terms}`."""
    if isinstance(part, Expr):
        return {"Expr": store_expr(part)}
    if is_dataclass(part):
        return {type(part).__name__: [_store(getattr(part, item.name)) for item in fields(part)]}
    if isinstance(part, tuple):
        items = list(map(_store, cast(tuple[Any, ...], part)))
        return {"Buffer": items} if isinstance(part, Buffer) else items
    return part


def _load(stored: Any) -> Any:
    if isinstance(stored, dict):
        ((kind, content),) = cast(dict[str, Any], stored).items()
        return load_expr(content) if kind == "Expr" else _PARTS[kind](*map(_load, content))
    return tuple(map(_load, cast(list[Any], stored))) if isinstance(stored, list) else stored
