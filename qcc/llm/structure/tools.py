"""The tools that a caller offers, in OpenAI's form, and which of them an answer may call."""

import json
import re
import secrets
import string
from collections.abc import Mapping
from typing import Any

from qcc.llm.structure.notations import as_json
from qcc.llm.structure.schemas import Schema, checked_schema
from qcc.llm.structure.syntax import NAME, Call
from qcc.support.errors import InvalidType, InvalidValue

MOST_TOOLS = 128
_MODES = "none", "auto", "required"
_OFTEN_BESIDE = "description", "parameters", "strict"
"""A function's fields, which some clients put one level up."""


class Tools:
    def __init__(self, given: Any, choice: Any, parallel: Any):
        if not isinstance(given, list | tuple | None):
            raise InvalidType(f"tools must be a list, got {given!r:.60}")
        if len(given or ()) > MOST_TOOLS:
            raise InvalidValue(
                f"tools has {len(given or ())} entries, and the limit is {MOST_TOOLS}"
            )
        if not isinstance(parallel, bool):
            raise InvalidType(f"parallel_tool_calls must be True or False, got {parallel!r:.60}")
        functions = [_function(tool, f"tools[{n}]") for n, tool in enumerate(given or ())]
        offered = {own["name"]: own for own in functions}
        if len(offered) < len(functions):
            raise InvalidValue("tools has two of one name")
        mode, names, is_named = _chosen(choice, list(offered))
        self.shown = [{"type": "function", "function": own} for own in functions if names]
        """For the prompt."""
        self.schemas = {name: _parameters(offered[name]) for name in names}
        """Of those that may be called."""
        self.is_required, self.several = mode == "required", parallel and not is_named
        self._strict = {name for name in names if self.is_required or offered[name].get("strict")}
        self.needs_grammar = bool(self._strict) or 0 < len(names) < len(offered)

    def held_to(self, is_json: bool) -> dict[str, Schema]:
        """In JSON, the arguments of a tool that is not strict may be any object."""
        free = Schema(anything := {"type": "object"}, anything)
        return {
            name: free if is_json and name not in self._strict else schema
            for name, schema in self.schemas.items()
        }


def _function(tool: Any, where: str) -> dict[str, Any]:
    if not isinstance(tool, Mapping):
        raise InvalidType(f"{where} must be a dict, got {tool!r:.60}")
    if tool.get("type", "function") != "function":
        raise InvalidValue(f"{where}: only functions are supported, not {tool['type']!r:.40}")
    function = tool.get("function", tool)
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise InvalidValue(f"{where} needs a name of letters, digits, `_`, `-` and `.`")
    function = {
        key: value for key, value in function.items() if value is not None and key != "type"
    }
    for key in (key for key in _OFTEN_BESIDE if tool.get(key) is not None):
        if function.setdefault(key, tool[key]) != tool[key]:
            raise InvalidValue(f"{where} has one {key} in its function, and another beside it")
    if not isinstance(strict := function.get("strict", False), bool):
        raise InvalidType(f"{where}'s strict must be True or False, got {strict!r:.60}")
    parameters = function.get("parameters", {"type": "object", "properties": {}})
    return function | {"parameters": checked_schema(parameters, f"{where}'s parameters")}


def _parameters(function: Mapping[str, Any]) -> Schema:
    root = {"type": "object", **(function["parameters"] or {"properties": {}})}
    required = root.get("required", [])
    are_names = isinstance(required, list) and all(isinstance(own, str) for own in required)
    if (
        root["type"] != "object"
        or not isinstance(root.get("properties", {}), dict)
        or not are_names
    ):
        raise InvalidValue(f"tools: the parameters of {function['name']} are no object's schema")
    return Schema(root, root)


def _chosen(choice: Any, offered: list[str]) -> tuple[str, list[str], bool]:
    """Returns the mode, the tools that may be called, and whether it is one call by name."""
    match choice:
        case None:
            return "auto", offered, False
        case str() if choice in _MODES:
            mode, names = choice, [] if choice == "none" else offered
        case {"type": "function", "function": {"name": str(name)}}:
            mode, names = "required", [name]
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
        }:
            names = [_function(tool, "tool_choice")["name"] for tool in tools]
        case _:
            raise InvalidValue(
                'tool_choice is "none", "auto", "required" or {"type": "function", "function": '
                f'{{"name": ...}}}}; got {choice!r:.60}'
            )
    for name in set(names).difference(offered):
        raise InvalidValue(f"tool_choice names {name!r:.60}, which is not in tools")
    if mode == "required" and not names:
        raise InvalidValue("tool_choice requires a call, and there are no tools")
    return mode, names, isinstance(choice, Mapping) and choice["type"] == "function"


def template_entry(call: Call) -> dict[str, Any]:
    """Returns a call as chat templates take it, with its arguments as a dict."""
    return _entry(call.id, call.name, call.arguments)


def as_entry(call: Call) -> dict[str, Any]:
    """Returns a call as a message's `tool_calls` has it, with a new id."""
    id_ = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return _entry(id_, call.name, as_json(call.arguments))


def _entry(id_: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def from_entry(entry: Any) -> Call:
    match entry:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
        case _:
            raise InvalidValue(f"messages: a tool call needs a function's name, got {entry!r:.60}")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InvalidValue(f"messages: the arguments of a call of {name:.60} are no JSON object")
    return Call(name, arguments, str(entry.get("id", "")))
