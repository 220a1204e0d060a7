"""Jinja, set up as transformers has it, with every operation that makes a string traced."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import partial, wraps
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from .provenance import add, apply, as_text, concatenate

_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
"""A tag that marks the answers, for training. Here it is only a scope."""


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset("+*%")
    concat = staticmethod(concatenate)  # pyright: ignore[reportAssignmentType]

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for the Python attribute {attribute!r}, which is unsafe")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return (
            add(left, right) if operator == "+" else apply(self.binop_table[operator], left, right)
        )

    def wrap_str_format(self, value: Any) -> Callable[..., Any] | None:
        """Jinja passes each attribute through this, so it can wrap all methods of strings. What
        it wraps skips the check for private names."""
        owner, safe_format = getattr(value, "__self__", None), super().wrap_str_format
        if not isinstance(owner, str | bytes) or value.__name__.startswith("_"):
            return safe_format(value)

        def call(text: str, /, *args: Any, **kwargs: Any) -> Any:
            method = getattr(text, value.__name__)
            return (safe_format(method) or method)(*args, **kwargs)

        return lambda *args, **kwargs: apply(call, owner, *args, **kwargs)


class _TraceTildes(NodeTransformer):
    """The sandbox cannot intercept `a ~ b`, so that becomes `[a, b] | concatenate`."""

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        operands = nodes.List([self.visit(operand) for operand in node.nodes])
        return nodes.Filter(operands, "concatenate", [], [], None, None).set_lineno(node.lineno)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None,
    sort_keys: bool = False,
) -> str:  # fmt: skip
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def compile_template(source: str) -> Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"],
        finalize=as_text,
    )  # fmt: skip
    filters = {**sandbox.filters, "tojson": _to_json, "concatenate": concatenate}
    sandbox.filters = {name: wraps(run)(partial(apply, run)) for name, run in filters.items()}
    tree = _TraceTildes().visit(sandbox.parse(_GENERATION.sub(r"\1with\2", source)))
    functions = {
        "raise_exception": _raise,
        "strftime_now": lambda pattern: apply(datetime.now().strftime, pattern),
    }
    return sandbox.from_string(tree.set_environment(sandbox), functions)
