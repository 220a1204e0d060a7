"""Checks JSON schemas, and takes them apart as far as a notation other than JSON needs."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from qcc.support.errors import InvalidType, InvalidValue

MOST_BYTES, MOST_DEPTH, MOST_REFERENCES = 2**16, 64, 256
_ANNOTATIONS = {
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly",
    "$schema", "$id", "$comment", "$defs", "definitions",
}  # fmt: skip
_MOST_UNFOLDED = 2
"""Enough for `anyOf` a reference and null. References that branch unfold exponentially."""


def checked_schema(given: Any, name: str) -> dict[str, Any]:
    """Returns a copy in plain JSON values. llguidance recurses over a schema, hence the limits."""
    if not isinstance(given, Mapping):
        raise InvalidType(f"{name} must be a JSON schema, as a dict; got {given!r:.60}")
    try:
        text = json.dumps(dict(given), allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValue(f"{name} is not JSON: {error}") from None
    if len(text) > MOST_BYTES:
        raise InvalidValue(f"{name} has {len(text)} bytes, and the limit is {MOST_BYTES}")
    if text.count(b'"$ref"') > MOST_REFERENCES:
        raise InvalidValue(f"{name} has more than {MOST_REFERENCES} `$ref`s")
    level = [schema := json.loads(text)]
    for _ in range(MOST_DEPTH):
        level = [child for value in level for child in _children(value)]
    if level:
        raise InvalidValue(f"{name} is nested more than {MOST_DEPTH} deep")
    return schema


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


class Schema(NamedTuple):
    """A part of a schema, with the whole, in which its references are looked up."""

    own: dict[str, Any]
    root: dict[str, Any]

    def part(self, own: Any) -> "Schema":
        if not isinstance(own, dict):
            own = {"enum": []} if own is False else {}
        return Schema(own, self.root)

    def others(self, *keywords: str) -> set[str]:
        """Returns its keywords that say something, but for these."""
        return self.own.keys() - {*keywords, *_ANNOTATIONS}

    def has_only(self, *keywords: str) -> bool:
        return not self.others(*keywords)

    def is_plain(self, type_: str, *keywords: str) -> bool:
        return self.own.get("type") == type_ and self.has_only("type", *keywords)

    def alternatives(self, depth: int = 0) -> Iterator["Schema"]:
        """Yields simpler schemas, of which a value must fit one."""
        own, parts = self.own, None
        if "$ref" in own and self.has_only("$ref"):
            parts = self._referred(own["$ref"])
        elif isinstance(own.get("anyOf"), list) and self.has_only("anyOf"):
            parts = own["anyOf"]
        elif isinstance(own.get("type"), list):
            parts = [own | {"type": type_} for type_ in own["type"] if _may_be(own, type_)]
        if not parts or depth == _MOST_UNFOLDED:
            yield self
            return
        for part in parts:
            yield from self.part(part).alternatives(depth + 1)

    def _referred(self, reference: Any) -> list[Any]:
        for home in "$defs", "definitions":
            named, prefix = self.root.get(home), f"#/{home}/"
            if isinstance(named, dict) and str(reference).startswith(prefix):
                name = reference.removeprefix(prefix)
                return [named[name]] if name in named else []
        return []

    def property(self, key: str) -> "Schema":
        listed = self.own.get("properties")
        others = self.own.get("additionalProperties")
        return self.part(listed.get(key, others) if isinstance(listed, dict) else others)

    def standalone(self) -> dict[str, Any]:
        """Returns a schema that has what this one refers to."""
        if self.own is self.root or '"$ref"' not in json.dumps(self.own):
            return self.own
        moved = json.dumps({"$defs": {"root": self.root}, "allOf": [self.own]})
        return json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _may_be(schema: dict[str, Any], type_: Any) -> bool:
    choices = schema.get("enum")
    return type_ != "null" or not isinstance(choices, list) or None in choices
