"""Rewrites the keywords of a schema that llguidance would needlessly refuse, or hold too loosely.

What fits the result fits the original. Where there is no such rewriting, the keyword is refused.
"""

import json
import math
from typing import Any

from qcc.support.errors import InvalidValue

_DATA = "const", "enum", "default", "examples"
_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_EXACT = 2**53
"""llguidance keeps numbers as doubles."""
_STEP = 2**10 * 5**5
"""Up to 2**63 its multiples are doubles, and print exactly."""
_WIDEST = 2**63 // _STEP * _STEP
_FINEST = 1e-45
"""It spells out each digit of a bound, and gives up at some hundreds."""
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_COUNTS, _MOST_COUNTED = ("maxLength", "maxItems", "maxProperties"), 2**31 - 1

_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9]...|.[1-9]..|..[1-9].|...[1-9])"
_DAY = {"pattern": f"^({_YEAR}-(0[^2]|1|02-[01]|02-2[0-8])|(..{_BY_FOUR}|{_BY_FOUR}00)-02-29)"}
_NO_LEAP_SECOND = {"pattern": "^[^:]*:..:[0-5]"}
_FORMATS = {
    "date": [_DAY], "time": [_NO_LEAP_SECOND], "date-time": [_DAY, _NO_LEAP_SECOND],
    "hostname": [{"maxLength": 253}],
}  # fmt: skip
"""What llguidance's patterns leave out."""


def enforceable(schema: Any) -> Any:
    """It looks under unknown keywords too, since a `$ref` may lead there."""
    if isinstance(schema, list):
        return list(map(enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    own = {keyword: _value(keyword, value) for keyword, value in schema.items()}
    _check_least_properties(own)
    if own.get("uniqueItems") is False:
        del own["uniqueItems"]
    if (stricter := _FORMATS.get(str(own.get("format")))) and isinstance(
        own.get("allOf", []), list
    ):
        own["allOf"] = [*own.get("allOf", []), *stricter]
    return own


def _value(keyword: str, value: Any) -> Any:
    if keyword in ("const", "enum"):
        _check_exact(keyword, value)
    if keyword in _BY_NAME and isinstance(value, dict):
        return {name: enforceable(own) for name, own in value.items()}
    if keyword in _BOUNDS and isinstance(value, int | float):
        return _inward(keyword, value)
    if keyword in _COUNTS and isinstance(value, int):
        return min(value, _MOST_COUNTED)
    return value if keyword in _DATA else enforceable(value)


def _check_exact(keyword: str, value: Any) -> None:
    def check(number: str) -> None:
        if abs(float(number) if "e" in number or "." in number else int(number)) > _EXACT:
            raise InvalidValue(f"`{keyword}` cannot hold {number:.30} exactly: it is past 2**53")

    json.loads(json.dumps(value), parse_int=check, parse_float=check)


def _inward(keyword: str, bound: float) -> float:
    sign = _BOUNDS[keyword]
    if 0 < abs(bound) < _FINEST:
        return 0 if sign * bound > 0 else -sign * _FINEST
    if abs(bound) < _EXACT:
        return bound
    # From here on, llguidance would take an exclusive bound for an inclusive one.
    most = math.floor(sign * bound) - keyword.startswith("exclusive")
    if most < -_WIDEST:
        raise InvalidValue(f"`{keyword}` leaves no number between -2**63 and 2**63")
    return sign * min(most // _STEP * _STEP, _WIDEST)


def _check_least_properties(schema: dict[str, Any]) -> None:
    """A grammar cannot remember keys, so it would count one that is repeated."""
    least, required = schema.get("minProperties"), schema.get("required")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > named + 1:
        raise InvalidValue("`minProperties` may be at most one more than the `required` properties")
