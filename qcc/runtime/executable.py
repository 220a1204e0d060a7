"""An executable holds all that running a compiled program needs, as data that can be stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from qcc.runtime.container import Container
from qcc.runtime.launches import Launch, TensorMap
from qcc.runtime.nesting import Nesting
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
    launches: Sequence[Launch] = ()
    checks: Sequence[tuple[Expr, str]] = ()
    """The arena offset and message of each flag that a call sets if an index is out of range."""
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
            "size_arguments": list(map(astuple, signature.size_arguments)),
            "size_elements": list(map(astuple, signature.size_elements)),
            "nesting": signature.nesting and signature.nesting.text,
            "constants": len(self.constants),
            "routines": len(self.routines),
            "prefix": self.prefix,
            "workspace": store_expr(self.workspace),
            "launches": list(map(_store_launch, self.launches)),
            "checks": [[store_expr(offset), message] for offset, message in self.checks],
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
            )
            routines = blobs[1 + table["constants"] :][: table["routines"]]
            return Executable(
                *(table[key] for key in ("name", "target", "triple")),
                features=tuple(table["features"]),
                signature=signature,
                image=blobs[0].tobytes(),
                constants=blobs[1 : 1 + table["constants"]],
                workspace=load_expr(table["workspace"]),
                launches=list(map(_launch, table["launches"])),
                checks=[(load_expr(offset), message) for offset, message in table["checks"]],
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


def _store_launch(launch: Launch) -> list[Any]:
    return [
        launch.kernel,
        store_expr(launch.blocks),
        launch.threads,
        launch.shared_bytes,
        [[base, store_expr(offset)] for base, offset in launch.buffers],
        [[list(map(store_expr, predicates)), holds] for predicates, holds in launch.conditions],
        *(astuple(view.converted(store_expr)) for view in launch.maps),
    ]


def _launch(item: Any) -> Launch:
    kernel, blocks, threads, shared_bytes, buffers, conditions, *maps = item
    return Launch(
        kernel,
        load_expr(blocks),
        threads,
        shared_bytes,
        tuple((base, load_expr(offset)) for base, offset in buffers),
        tuple((tuple(map(load_expr, predicates)), holds) for predicates, holds in conditions),
        tuple(
            TensorMap(buffer, item, sizes, strides, tuple(box)).converted(load_expr)
            for buffer, item, sizes, strides, box in maps
        ),
    )
