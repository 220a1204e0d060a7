"""`qcc chat`. Answers go to standard output, and all else to standard error."""

import errno
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from io import TextIOWrapper
from typing import Any

from qcc import llm
from qcc.cli import sources, terminal
from qcc.llm.options import SAMPLING, Options
from qcc.llm.sampling import checked_count
from qcc.llm.text.chat_text import ChatText
from qcc.support.errors import Error, InvalidFile, InvalidValue

_ROOM_SHARE = 4
"""When turns are dropped, so many go that one part in this of the context is free."""


def chat(options: Namespace) -> None:
    _check(options)
    for stream in (
        stream for stream in (sys.stdin, sys.stdout) if isinstance(stream, TextIOWrapper)
    ):
        stream.reconfigure(errors="replace")
    conversation = _Conversation(loaded(options), options)
    if options.prompt is not None:
        return conversation.answer("\n\n".join(filter(None, [options.prompt, _piped()])))
    if not sys.stdin or not sys.stdin.isatty():
        for line in filter(str.strip, sys.stdin or ()):
            conversation.answer(_trimmed(line))
        return
    _note("Ctrl-C stops an answer, /clear starts again, and Ctrl-D ends.")
    for line in terminal.turns():
        if line.strip() == "/clear":
            conversation.clear()
            continue
        try:
            conversation.answer(line)
        except KeyboardInterrupt:
            _note("[stopped]")
        except Error as error:
            _note(f"qcc: {error}. /clear starts again.")


def loaded(options: Namespace) -> llm.Model:
    model = llm.load(
        options.source, weights=sources.one_format(options), precision=options.precision or "fast",
        context=options.context, target=options.target, threads=options.threads,
        simulate=options.simulate, cache=options.cache, draft=options.draft,
    )  # fmt: skip
    if model.tokenizer is None:
        raise InvalidValue(f"{options.source}: it has no tokenizer.json or vocabulary")
    return model


def _check(options: Namespace) -> None:
    """Refuses a wrong option before the model is loaded."""
    _check_sampling(vars(options), vocabulary=0)
    Options(0, template=options.template)
    checked_count(options.max_tokens or 0, "--max-tokens")
    if options.raw and (options.system is not None or options.template):
        raise InvalidValue("--raw uses no chat template, so it takes no --system or --template")


def _check_sampling(given: Mapping[str, Any], vocabulary: int) -> None:
    Options(vocabulary, **{name: given.get(name) for name in (*SAMPLING, "stop")})


def sampling_options(options: Namespace, model: llm.Model) -> dict[str, Any]:
    """Returns the checkpoint's options for `generate`, under those of the command line."""
    flags = {name: vars(options).get(name) for name in (*SAMPLING, "stop")}
    recommended = model.checked_tokenizer().sampling
    chosen = {**recommended, **{name: value for name, value in flags.items() if value is not None}}
    if chosen.get("top_k") == -1:  # as vLLM and llama.cpp write "no limit"
        chosen["top_k"] = None
    try:
        _check_sampling(chosen, model.config.vocabulary)
    except Error as error:
        raise InvalidFile(f"{options.source}: in its sampling defaults, {error}") from None
    return chosen


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _trimmed(text: str) -> str:
    return text.removeprefix("\ufeff").rstrip("\r\n")


def _piped() -> str:
    """Returns all of standard input, unless that is a terminal or is closed."""
    if not sys.stdin or sys.stdin.isatty() or not sys.stdin.readable():
        return ""
    try:
        return _trimmed(sys.stdin.read())
    except OSError as error:
        if error.errno == errno.EBADF:  # as under `nohup`
            return ""
        raise InvalidFile(f"standard input: {error.strerror}") from None


class _Conversation:
    def __init__(self, model: llm.Model, options: Namespace):
        self._model, self._tokenizer = model, model.checked_tokenizer()
        self._session, self._options = model.session(), options
        self._sampling = sampling_options(options, model)
        self._is_raw = options.raw or self._tokenizer.template is None
        if self._is_raw and options.system is not None:
            raise InvalidValue("this model has no chat template, so it takes no --system")
        if self._is_raw and not options.raw:
            _note("This model has no chat template, so it continues the text.")
        self._system = [] if options.system is None else [_message("system", options.system)]
        self.clear()

    def clear(self) -> None:
        self._turns = list[tuple[str, str]]()
        """Each earlier question, with its answer."""

    def answer(self, text: str) -> None:
        """What was said before an interruption stays in the conversation."""
        limit, pieces, parts = self._options.max_tokens, list[str](), [llm.Statistics()]
        prompt = text if self._is_raw else self._fitted(text, "", limit, is_full=False)
        answer = self._generate(prompt, limit, parts[-1])
        try:
            while True:
                for piece in answer:
                    pieces.append(piece)
                    print(piece, end="", flush=True)
                if parts[-1].end != "context" or not self._turns:
                    break
                limit = None if limit is None else limit - parts[-1].tokens
                prompt = self._fitted(text, "".join(pieces), limit, is_full=True)
                if self._room(prompt) < 0:
                    break
                parts.append(llm.Statistics())
                answer = self._generate(prompt, limit, parts[-1])
        finally:
            if not self._is_raw:
                self._turns.append((text, "".join(pieces)))
            print(flush=True)
        _note(_summary(parts))

    def _generate(self, prompt: str, limit: int | None, noted: llm.Statistics) -> Iterator[str]:
        return self._model.generate(
            prompt, max_tokens=limit, session=self._session, guess=self._options.guess,
            statistics=noted, **self._sampling,
        )  # fmt: skip

    def _fitted(self, question: str, said: str, limit: int | None, is_full: bool) -> ChatText:
        """Returns the prompt, after dropping the oldest turns if the context is full. A question
        that does not fit even alone drops none."""
        prompt = self._prompt(self._turns, question, said)
        if not is_full and self._room(prompt) >= 0:
            return prompt
        alone = self._prompt([], question, said)
        if self._room(alone) < 0:
            return alone
        wanted = min(self._model.context // _ROOM_SHARE, limit or self._model.context)
        count = len(self._turns)
        while self._turns:
            del self._turns[0]
            prompt = self._prompt(self._turns, question, said)
            if self._room(prompt) >= wanted:
                break
        _note(
            f"[the context is full: dropped the oldest {count - len(self._turns)} of {count} turns]"
        )
        return prompt

    def _prompt(self, turns: Sequence[tuple[str, str]], question: str, said: str) -> ChatText:
        messages = list(self._system)
        for asked, answered in turns:
            messages += _message("user", asked), _message("assistant", answered)
        messages.append(_message("user", question))
        return self._tokenizer.chat_text(messages, **self._options.template).with_answer(said)

    def _room(self, prompt: ChatText) -> int:
        return self._model.context - len(self._tokenizer.prompt(prompt))


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _summary(parts: Sequence[llm.Statistics]) -> str:
    """An answer has several parts if turns were dropped while it was written."""
    read = sum(part.prompt_tokens - part.reused_tokens for part in parts)
    reading = sum(part.prompt_seconds for part in parts)
    written, writing = sum(part.tokens for part in parts), sum(part.seconds for part in parts)
    later = written - len(parts)  # the first comes with the prompt
    rate = f" at {later / writing:.1f} tokens a second" if later > 0 else ""
    full = "; the context is full" * (parts[-1].end == "context")
    return f"[{read} tokens read in {reading:.2f} s; {written} written{rate}{full}]"
