"""Writes the prompt of a conversation with tools, doing what its chat template leaves undone.

A template may not list the tools, may drop the calls of earlier turns, or may know no tool's
result. A sample conversation shows which.
"""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from qcc.llm.structure.notations import as_json
from qcc.llm.structure.syntax import Call, Calls
from qcc.llm.structure.tools import from_entry, template_entry
from qcc.llm.text.chat_text import ChatText
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support.errors import InvalidValue

Message = dict[str, Any]
_QUESTION = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "SHOWN", "parameters": _PARAMETERS},
    }
]
_EXAMPLE = Call("tool_name", {"argument_name": "value"}, "a1b2c3d4e")


class Conversations:
    def __init__(self, tokenizer: Tokenizer, calls: Calls):
        self._tokenizer, self._calls = tokenizer, calls

    def _shows(self, word: str, *messages: Message) -> bool:
        try:
            return word in self._tokenizer.chat_text([_QUESTION, *messages], tools=_SAMPLE_TOOLS)
        except InvalidValue:
            return False

    @cached_property
    def _lists_tools(self) -> bool:
        return self._shows("SHOWN")

    @cached_property
    def _writes(self) -> tuple[bool, bool]:
        """Whether it writes calls, and whether results."""
        call = template_entry(Call("f", {"x": "CALLED"}, _EXAMPLE.id))
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "RESULT", "tool_call_id": _EXAMPLE.id, "name": "f"}
        return self._shows("CALLED", turn, result), self._shows("RESULT", turn, result)

    def text(
        self, messages: Sequence[Message], tools: list[Any], variables: Mapping[str, Any]
    ) -> ChatText:
        """`messages` are normalized copies."""
        inserts, names, written = dict[str, ChatText](), dict[str, str](), list[Message]()
        for message in messages:
            if message.get("tool_calls"):
                message = self._with_calls(message, names, inserts)
            elif message["role"] == "tool":
                message = self._result(message, names)
            _append(written, message)
        if tools and self._lists_tools:
            variables = {**variables, "tools": tools}
        elif tools:
            written[0] = self._with_tools(written[0], tools, inserts)
        text = self._tokenizer.chat_text(written, **variables)
        for placeholder, insert in inserts.items():
            text = text.with_insert(placeholder, insert)
        return text

    def _placeholder(self, calls: list[Call], inserts: dict[str, ChatText]) -> str:
        """A message's text cannot hold control tokens, so calls go in after the template."""
        pieces = self._calls.write(calls)
        text = "".join(piece for piece, _ in pieces)
        shadow = "".join(piece if is_own else "?" * len(piece) for piece, is_own in pieces)
        inserts[word := secrets.token_hex(16)] = ChatText(text, shadow)
        return word

    def _id(self, given: str) -> str:
        is_kept = not self._calls.has_short_ids or (len(given) == 9 and given.isalnum())
        return given if is_kept else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    def _with_calls(
        self, message: Message, names: dict[str, str], inserts: dict[str, ChatText]
    ) -> Message:
        calls = [from_entry(entry) for entry in message["tool_calls"]]
        calls = [call._replace(id=self._id(call.id)) for call in calls]
        names.update({call.id: call.name for call in calls})
        if self._writes[0]:
            return {"content": "", **message, "tool_calls": list(map(template_entry, calls))}
        content = "\n".join(filter(None, [_text(message), self._placeholder(calls, inserts)]))
        return {key: own for key, own in message.items() if key != "tool_calls"} | {
            "content": content
        }

    def _result(self, message: Message, names: dict[str, str]) -> Message:
        id_ = self._id(str(message.get("tool_call_id", "")))
        if self._writes[1]:
            return {"name": names.get(id_, ""), **message, "tool_call_id": id_}
        content = f"<tool_response>\n{_text(message)}\n</tool_response>"
        return {"role": "user", "content": content, "is_result": True}

    def _with_tools(
        self, first: Message, tools: list[Any], inserts: dict[str, ChatText]
    ) -> Message:
        """The list goes into the first message, since not every template takes a system's."""
        listing = "\n".join(as_json(tool["function"]) for tool in tools)
        example = self._placeholder([_EXAMPLE], inserts)
        offer = (
            f"You can call these tools:\n{listing}\n\nTo call one, answer in this form:\n{example}"
        )
        parts = (_text(first), offer) if first["role"] == "system" else (offer, _text(first))
        return first | {"content": "\n\n".join(parts)}


def _append(messages: list[Message], message: Message) -> None:
    """Results that became a user's words share one turn, since roles may have to alternate."""
    if messages and messages[-1].get("is_result") and message["role"] == "user":
        message = message | {"content": f"{_text(messages.pop())}\n{_text(message)}"}
    messages.append(message)


def _text(message: Message) -> str:
    content = joined(message.get("content", ""))
    return content if isinstance(content, str) else as_json(content)


def joined(content: Any) -> Any:
    """Returns a list of parts as one text, and any other content as it is."""
    return "\n".join(map(_part_text, content)) if isinstance(content, list) else content


def _part_text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(other)} if other != "text":
            raise InvalidValue(f"a part of type {other!r:.40} is not supported, only text")
        case _:
            raise InvalidValue('a part of a content is {"type": "text", "text": "..."}')
