"""Renders a conversation as transformers does. A template comes from the model's file, so it runs
in `sandbox`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from qcc.llm.text import renderers
from qcc.llm.text.chat_text import ChatText
from qcc.support.errors import InvalidType, InvalidValue

_REASONING = "reasoning_content", "thinking", "reasoning"
_BODIES = "content", "tool_calls", *_REASONING
_CUT = "CONTINUE_FINAL_MESSAGE_TAG "
"""Marks where a final message is to be continued. Some templates know transformers' name for it."""


def render(
    source: str, messages: Any, special: Mapping[str, str], variables: Mapping[str, Any]
) -> ChatText:
    messages, given = normalized(messages), _as_json(variables)
    continued = given.pop("continue_final_message", False)
    if continued:
        if given.get("add_generation_prompt"):
            raise InvalidValue(
                "continue_final_message and add_generation_prompt exclude each other"
            )
        _mark_end(messages[-1], continued if isinstance(continued, str) else "content")
    trusted = {"add_generation_prompt": not continued, "tools": None, "documents": None, **special}
    untrusted = {}
    for name, value in given.items():
        # A template may make a token of a switch, such as `reasoning_effort="low"`.
        is_switch = isinstance(value, str) and (value.isidentifier() or name.endswith("_token"))
        (trusted if is_switch else untrusted)[name] = value
    request = json.dumps([source, trusted, untrusted | {"messages": messages}])
    text, shadow = renderers.render(request.encode())
    end = _marked_end(text) if continued else len(text)
    return ChatText(text[:end], shadow[:end], continues=bool(continued))


def _as_json(value: Any) -> Any:
    """Returns a copy that is made of dicts, lists and scalars."""
    try:
        return json.loads(json.dumps(value, default=_as_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidType(f"a chat template takes only what JSON can hold: {error}") from None


def _as_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "model_dump"):  # Pydantic's, as the messages of API clients are
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"got {type(value).__name__}")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and any(key in value for key in _BODIES)


def normalized(given: Any) -> list[dict[str, Any]]:
    """Drops the fields that are None, and gives reasoning under the names that templates read."""
    messages = _as_json(given) if isinstance(given, list | tuple) else []
    if not messages or not all(map(_is_message, messages)):
        raise InvalidType(f'messages are dicts with a "role" and a "content", got {given!r:.80}')
    copies = []
    for message in messages:
        fields = {key: value for key, value in message.items() if value is not None}
        if reasoning := [fields[key] for key in _REASONING if key in fields]:
            fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
        copies.append(fields)
    return copies


def _mark_end(message: dict[str, Any], field: str) -> None:
    value = message.get(field)
    if isinstance(value, list):
        parts = [part for part in value if isinstance(part, dict) and "text" in part]
        message, field = parts[-1] if parts else {}, "text"
        value = message.get(field)
    if not isinstance(value, str):
        raise InvalidValue(f"continue_final_message: the final message has no {field} to continue")
    for key in _REASONING if field in _REASONING else [field]:
        if message.get(key) == value:
            message[key] = value + _CUT


def _marked_end(text: str) -> int:
    if (end := text.rfind(_CUT.strip())) < 0:
        raise InvalidValue("continue_final_message: the chat template leaves that message out")
    is_trimmed = not text.startswith(_CUT, end)
    return len(text[:end].rstrip()) if is_trimmed else end
