"""The bodies of replies."""

import codecs
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from qcc.llm import Logprobs, Statistics, Tokenizer
from qcc.llm.structure.reader import Part, Reasoning
from qcc.llm.structure.syntax import Call
from qcc.llm.structure.tools import as_entry
from qcc.serve.engine import Update

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0
"""OpenAI's log-probability for what JSON has no number for."""


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


def usage(choices: Sequence[Statistics], n: int) -> Json:
    """Each prompt counts once, though it has `n` choices."""
    groups = [choices[first : first + n] for first in range(0, len(choices), n)]
    read = sum(group[0].prompt_tokens for group in groups)
    cached = sum(min(own.reused_tokens for own in group) for group in groups)
    written = sum(own.tokens for own in choices)
    return {
        "prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached},
    }  # fmt: skip


class Reply(ABC):
    prefix: ClassVar[str]
    object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, tokenizer: Tokenizer, has_logprobs: bool):
        self._head = {
            "id": self.prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }
        self._tokenizer, self._has_logprobs = tokenizer, has_logprobs

    def chunk(self, choices: list[Json], **others: Any) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices, **others}

    def whole(self, updates: Sequence[Update], usage: Json) -> Json:
        in_order = sorted(updates, key=lambda update: update.choice)
        choices = list(map(self._whole_choice, in_order))
        return {**self._head, "object": self.object, "choices": choices, "usage": usage}

    @abstractmethod
    def opening(self, choice: int) -> Iterator[Json]:
        """Yields what a streamed choice starts with."""

    @abstractmethod
    def streamed(self, update: Update) -> Iterator[Json]: ...

    @abstractmethod
    def _whole_choice(self, update: Update) -> Json: ...


def _reason(update: Update) -> str | None:
    return update.end and ("stop" if update.end == "stop" else "length")


class _Offsets:
    """Finds the character of a text in which each of its tokens starts."""

    def __init__(self, start: int):
        self._count, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def of_next(self, spelling: bytes) -> int:
        self._count += len(self._decoder.decode(spelling[:1]))
        is_complete = bool(spelling) and not self._decoder.getstate()[0]
        offset = self._count - is_complete
        self._count += len(self._decoder.decode(spelling[1:]))
        return offset


class TextReply(Reply):
    prefix, object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, model: str, tokenizer: Tokenizer, has_logprobs: bool, prompts: list[str], echoes: bool
    ):
        """`prompts` has one for each choice."""
        super().__init__(model, tokenizer, has_logprobs)
        self._echoes = prompts if echoes else [""] * len(prompts)
        self._offsets = [_Offsets(len(prompt)) for prompt in prompts]

    def opening(self, choice: int) -> Iterator[Json]:
        if self._echoes[choice]:
            yield self._choice(Update(choice, [self._echoes[choice]], []))

    def streamed(self, update: Update) -> Iterator[Json]:
        yield self._choice(update)

    def _whole_choice(self, update: Update) -> Json:
        return self._choice(update._replace(parts=[self._echoes[update.choice], *update.parts]))

    def _choice(self, update: Update) -> Json:
        return {
            "index": update.choice, "text": "".join(map(str, update.parts)),
            "logprobs": self._logprobs(update) if self._has_logprobs else None,
            "finish_reason": _reason(update),
        }  # fmt: skip

    def _logprobs(self, update: Update) -> Json:
        tokens = [self._text(own.token) for own in update.logprobs]
        spellings = (self._spoken(own.token) for own in update.logprobs)
        offsets = list(map(self._offsets[update.choice].of_next, spellings))
        tops = [own.top | {own.token: own.logprob} for own in update.logprobs]
        return {
            "tokens": tokens, "text_offset": offsets,
            "token_logprobs": [_finite(own.logprob) for own in update.logprobs],
            "top_logprobs": [{self._text(t): _finite(p) for t, p in top.items()} for top in tops],
        }  # fmt: skip

    def _spoken(self, token: int) -> bytes:
        return b"" if self._tokenizer.unspoken(token) else self._tokenizer.token_bytes(token)

    def _text(self, token: int) -> str:
        """Parts of characters are spelled out, as OpenAI does, so that they differ as keys."""
        spelling = self._tokenizer.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChatReply(Reply):
    prefix, object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, tokenizer: Tokenizer, has_logprobs: bool):
        super().__init__(model, tokenizer, has_logprobs)
        self._calls = defaultdict[int, int](int)
        """How many each choice has made."""

    def opening(self, choice: int) -> Iterator[Json]:
        yield self._choice(Update(choice, [], []), delta={"role": "assistant", "content": ""})

    def streamed(self, update: Update) -> Iterator[Json]:
        """The end has a chunk of its own, since some clients read no delta beside it."""
        first, delta = self._calls[update.choice], self._fields(update)
        for index, call in enumerate(delta.get("tool_calls", ()), first):
            call["index"] = index
        if delta or update.logprobs:
            yield self._choice(update._replace(end=None), delta=delta)
        if update.end:
            yield self._choice(update._replace(logprobs=[]), delta={})

    def _whole_choice(self, update: Update) -> Json:
        fields = self._fields(update)
        empty = {
            "role": "assistant",
            "content": None if "tool_calls" in fields else "",
            "refusal": None,
        }
        return self._choice(update, message=empty | fields)

    def _fields(self, update: Update) -> Json:
        calls = [as_entry(part) for part in update.parts if isinstance(part, Call)]
        self._calls[update.choice] += len(calls)
        content, reasoning = (_text_of(update.parts, is_thought) for is_thought in (False, True))
        fields = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _choice(self, update: Update, **said: Json) -> Json:
        reason, logprobs = _reason(update), None
        if reason == "stop" and self._calls[update.choice]:
            reason = "tool_calls"
        if self._has_logprobs and (update.logprobs or "message" in said):
            logprobs = {"content": list(map(self._place, update.logprobs)), "refusal": None}
        return {"index": update.choice, **said, "logprobs": logprobs, "finish_reason": reason}

    def _place(self, own: Logprobs) -> Json:
        top = [self._token(token, logprob) for token, logprob in own.top.items()]
        return self._token(own.token, own.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        spelling = self._tokenizer.token_bytes(token)
        text = spelling.decode(errors="replace")
        return {"token": text, "logprob": _finite(logprob), "bytes": list(spelling)}


def _text_of(parts: Sequence[Part], is_thought: bool) -> str:
    texts = (part for part in parts if isinstance(part, str))
    return "".join(text for text in texts if isinstance(text, Reasoning) == is_thought)
