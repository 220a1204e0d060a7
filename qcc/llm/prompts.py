"""Turns a caller's prompt into tokens, and into what its answers are held to and read by."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qcc.llm.options import Options
from qcc.llm.structure.constraint import Constraint
from qcc.llm.structure.dialect import Dialect
from qcc.llm.structure.reader import Reader
from qcc.llm.text import template
from qcc.llm.text.chat_text import ChatText
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support.errors import InvalidType, InvalidValue, PastContext

_USUAL_TOKEN = 8
"""In characters. Only a text with more to a token is worth a look at the vocabulary."""


class Prepared(NamedTuple):
    """It serves any count of answers."""

    ids: Any
    continues: bool
    """Whether an answer continues a text."""
    constraint: Constraint | None = None
    reader: Callable[[], Reader] | None = None


def prepared(
    prompt: Any, options: Options, tokenizer: Tokenizer, dialect: Callable[[], Dialect],
    context: int, in_parts: bool,
) -> Prepared:  # fmt: skip
    """An answer to a conversation comes `in_parts` if that is asked for, or it has a structure."""
    if isinstance(prompt, Mapping):
        raise InvalidType("a prompt is a list of messages, and this is one message")
    schema, tools = options.json_schema, options.tools
    in_parts = in_parts or options.has_tools or schema is not None
    if isinstance(prompt, str) or are_tokens(prompt):
        for name in ["template"] * bool(options.template) + ["tools"] * options.has_tools:
            raise InvalidValue(f"{name} goes only with messages, and this prompt is raw")
    elif in_parts:
        messages = template.normalized(prompt)
        prompt = dialect().conversations.text(messages, tools.shown, options.template)
    else:
        prompt = tokenizer.chat_text(prompt, **options.template)
    chat = prompt if isinstance(prompt, ChatText) else None
    if chat is not None and chat.continues and (schema is not None or tools.is_required):
        raise InvalidValue(
            "continue_final_message does not go with a schema or a required call, which start anew"
        )
    ids = _tokens(prompt, tokenizer, context) if isinstance(prompt, str) else prompt
    constraint = dialect().constraint(schema, tools, chat) if options.is_constrained else None
    if chat is None or not in_parts:
        return Prepared(ids, chat is None or chat.continues, constraint)
    own, is_json = dialect(), schema is not None
    reader = partial(Reader, own.thinking, own.calls, tools, own.is_thinking(chat), is_json)
    return Prepared(ids, chat.continues, constraint, reader)


def _tokens(text: str, tokenizer: Tokenizer, context: int) -> list[int]:
    """A text that surely does not fit is refused before the time goes on encoding it."""
    if len(text) > context * _USUAL_TOKEN and len(text) > context * tokenizer.longest_token:
        raise PastContext(f"{len(text)} characters do not fit the context of {context} tokens")
    return tokenizer.prompt(text)


def are_tokens(prompt: Any) -> bool:
    if not isinstance(prompt, list | tuple | range | np.ndarray) or not len(prompt):
        return False
    return not isinstance(prompt[0], Mapping | str | list | tuple)
