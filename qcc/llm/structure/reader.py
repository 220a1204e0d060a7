"""Cuts an answer's text into reasoning, content and calls, as it comes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from qcc.llm.structure.cursor import Cursor
from qcc.llm.structure.lark import atoms
from qcc.llm.structure.notations import as_json
from qcc.llm.structure.syntax import Call, Calls, Thinking
from qcc.llm.structure.tools import Tools


class Reasoning(str):
    """A piece of a model's thought."""


Part = str | Reasoning | Call


class Reader:
    """A state machine. Each state takes what it can from the pending text, and holds back what may
    be the start of a tag. A call that cannot be read stays content, so nothing is lost,
    unless a grammar held it and it was only cut short."""

    def __init__(
        self, thinking: Thinking, calls: Calls, tools: Tools, is_thinking: bool, is_json: bool
    ):
        self._thinking, self._tools, self._is_json = thinking, tools, is_json
        self._forms = calls.forms if tools.schemas else ()
        self._triggers = [form.trigger for form in self._forms if form.trigger]
        self._state: Callable[[], Iterator[Part]] = self._thought if is_thinking else self._start
        self._pending, self._is_last, self._drops_blanks = "", False, is_thinking
        self._form: Calls | None = None
        """That of the call before, while more may follow it."""
        self.is_done = self._drops_cut_call = False
        patterns = thinking.patterns + (calls.patterns if tools.schemas else ())
        self.tags = {atom for pattern in patterns for atom in atoms(pattern)}
        """It must see these, even where they are special tokens."""

    def push(self, piece: str) -> Iterator[Part]:
        self._pending += piece
        state = None
        while state != self._state and not self.is_done:
            state = self._state
            yield from state()

    def finish(self, is_cut: bool) -> Iterator[Part]:
        self._is_last, self._drops_cut_call = True, is_cut and self._tools.needs_grammar
        return self.push("")

    def _take(self, end: int) -> str:
        text, self._pending = self._pending[:end], self._pending[end:]
        if self._drops_blanks:
            text = text.lstrip()
            self._drops_blanks = not text
        return text

    def _first(self, tags: Sequence[str]) -> tuple[int, str | None]:
        """Returns the first tag and where it is, or else where one may be starting. Blanks before
        a tag count as its own."""
        text = self._pending
        end, tag = min(((text.find(tag), tag) for tag in tags if tag in text), default=(0, None))
        if tag is None and (self._is_last or not tags):
            return len(text), None
        if tag is None:
            near = range(max(len(text) - max(map(len, tags)), 0), len(text) + 1)
            end = next(at for at in near if any(tag.startswith(text[at:]) for tag in tags))
        return len(text[:end].rstrip()), tag

    def _opens_with(self, tags: Sequence[str]) -> str | None:
        """Returns the tag that the text starts with, "" if none, and None if it is too early."""
        text = self._pending.lstrip()
        if found := next(filter(text.startswith, tags), None):
            return found
        return None if not self._is_last and any(tag.startswith(text) for tag in tags) else ""

    def _skip(self, tag: str) -> None:
        self._pending, self._drops_blanks = self._pending.lstrip().removeprefix(tag), True

    def _start(self) -> Iterator[Part]:
        if (tag := self._opens_with([self._thinking.opening])) is not None:
            self._state = self._thought if tag else self._after_thought
            if tag:
                self._skip(tag)
        yield from ()

    def _thought(self) -> Iterator[Part]:
        end, tag = self._first([self._thinking.closing])
        if text := self._take(end):
            yield Reasoning(text)
        if tag:
            self._skip(tag)
            self._state = self._after_thought

    def _after_thought(self) -> Iterator[Part]:
        """Only here can a call be bare JSON, or stand in place of an answer that has a schema."""
        headers = self._thinking.headers
        tag = self._opens_with([*headers, *(form.trigger or "{" for form in self._forms)])
        if tag is not None:
            self._state = self._calls if tag and tag not in headers else self._content
            if tag in headers:
                self._skip(tag)
        yield from ()

    def _content(self) -> Iterator[Part]:
        if self._drops_cut_call and self._has_begun_call():
            return
        headers = self._thinking.headers
        frames = [*headers, self._thinking.closing] if headers else []
        while True:
            end, tag = self._first([] if self._is_json else [*frames, *self._triggers])
            if text := self._take(end):
                yield text
            if tag not in frames:
                break
            self._pending = self._pending.replace(tag or "", "", 1)
        if tag:
            self._state = self._calls

    def _has_begun_call(self) -> bool:
        """Whether what was held back, as it may be the start of a trigger, can be nothing else."""
        text, leads = self._pending.lstrip(), (form.lead for form in self._forms if form.trigger)
        return self._tools.is_required or any(map(text.startswith, leads))

    def _calls(self) -> Iterator[Part]:
        while call := self._next_call():
            yield call
            if not self._tools.several:
                self.is_done = True
                return
        if self._is_last and not self._drops_cut_call:
            yield from self._after_calls()

    def _next_call(self) -> Call | None:
        for form in [self._form] if self._form else self._forms:
            with suppress(ValueError, RecursionError):
                cursor = Cursor(self._pending)
                call = form.read(cursor, self._tools.schemas, self._form is None, self._is_last)
                as_json(call.arguments).encode()  # which refuses half of a surrogate pair
                self._pending, self._form = cursor.rest, form
                return call
        return None

    def _after_calls(self) -> Iterator[Part]:
        if self._form:
            cursor = Cursor(self._pending)
            for atom in atoms(self._form.closing):
                cursor.takes(atom.strip())
            self._pending, self._form, self._drops_blanks = cursor.rest, None, True
        elif text := self._take(len(self._pending) - len(self._pending.lstrip()) + 1):
            yield text  # the trigger's first character, so that it is not found again
        self._state = self._content
