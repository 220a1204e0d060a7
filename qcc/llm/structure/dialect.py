"""Finds the syntax that a model writes, and makes the grammar of one answer in it."""

from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from qcc.llm.structure.constraint import Constraint, Vocabulary
from qcc.llm.structure.conversation import Conversations
from qcc.llm.structure.lark import ANY_TEXT, NOTHING, Grammar, atoms, either, quoted, without
from qcc.llm.structure.notations import Json
from qcc.llm.structure.schemas import Schema
from qcc.llm.structure.syntax import HERMES, THINK, Calls, Thinking
from qcc.llm.structure.tools import Tools
from qcc.llm.text.chat_text import is_markup
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support.errors import InvalidValue, prefixed

S = TypeVar("S", Calls, Thinking)
_KEPT_GRAMMARS = 16
_SPACE = '" "?'
"""SentencePiece starts a text with one."""
_BLANK = r"\s\x1c-\x1f"
"""What Python strips."""


def _likeliest(known: Iterable[S], *texts: str) -> S | None:
    """Returns the syntax with the most signs, of those whose signs are all in one of the texts."""
    known = list(known)
    for text in texts:
        if found := [own for own in known if own.signs and all(s in text for s in own.signs)]:
            return max(found, key=lambda own: len(own.signs))
    return None


class Dialect:
    """A fine-tune often writes another family's syntax, so the template decides among them all."""

    def __init__(self, tokenizer: Tokenizer, size: int, known: Iterable[Calls | Thinking]):
        self._tokenizer, self._size, known = tokenizer, size, [HERMES, THINK, *known]
        added, template = tokenizer.added_tokens, tokenizer.all_templates
        calls = (own for own in known if isinstance(own, Calls))
        self.calls = _likeliest(calls, template, "\0".join(added)) or HERMES
        thinking = _likeliest((own for own in known if isinstance(own, Thinking)), template)
        self.thinking, self._thinks = thinking or THINK, thinking is not None
        patterns = *self.calls.patterns, *self.thinking.patterns
        tags = {atom for pattern in patterns for atom in atoms(pattern) if is_markup(atom)}
        self.tags = {tag: added[tag] for tag in tags & added.keys() if len(tag) > 1}
        """Those that are one token."""
        self.conversations = Conversations(tokenizer, self.calls)
        self._compiled = lru_cache(_KEPT_GRAMMARS)(lambda text: self.vocabulary.constraint(text))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        control = {
            *self._tokenizer.control_tokens,
            *self._tokenizer.stop_tokens,
            *self.tags.values(),
        }
        return Vocabulary(self._tokenizer, self._size, control)

    def is_thinking(self, prompt: str) -> bool:
        """Whether a prompt has opened a thought for its answer."""
        return prompt.rstrip().endswith(self.thinking.opening)

    def constraint(
        self, schema: Mapping[str, Any] | None, tools: Tools, prompt: str | None
    ) -> Constraint:
        """Callers must copy it. `prompt` is None if it is no conversation."""
        try:
            return self._compiled(self._source(schema, tools, prompt))
        except InvalidValue:
            self._name_a_faulty_tool(tools)
            raise

    def _name_a_faulty_tool(self, tools: Tools) -> None:
        for name, schema in self._held(tools).items():
            with prefixed(f"tool {name}"):
                grammar = Grammar(self.tags)
                arguments = self.calls.notation.rule(grammar, schema)
                self.vocabulary.constraint(grammar.source(f"{grammar.blanks} {arguments}"))

    def _held(self, tools: Tools) -> dict[str, Schema]:
        return tools.held_to(isinstance(self.calls.notation, Json))

    def _source(self, schema: Mapping[str, Any] | None, tools: Tools, prompt: str | None) -> str:
        grammar = Grammar(self.tags)
        header = grammar.pattern("".join(self.thinking.headers[:1]) if prompt else "")
        answers = list[str]()
        if schema is not None and not tools.is_required:
            answers.append(f"{header} {_SPACE} {grammar.json(schema)}")
        if tools.schemas:
            answers += self._with_calls(grammar, tools, header, allows_text=schema is None)
        return grammar.source(f"{self._thought(grammar, prompt)} {either(answers)}")

    def _thought(self, grammar: Grammar, prompt: str | None) -> str:
        thinking, (first, *others) = self.thinking, atoms(self.thinking.closing)
        if prompt is None:
            return NOTHING
        rest = f"{grammar.text_up_to(first)} {grammar.pattern(''.join(others))} {grammar.blanks}"
        if self.is_thinking(prompt):
            return rest
        is_switched_off = not thinking.headers and prompt.rstrip().endswith(thinking.closing)
        may_think = self._thinks and not is_switched_off
        return f"({grammar.pattern(thinking.opening)} {rest})?" if may_think else NOTHING

    def _with_calls(
        self, grammar: Grammar, tools: Tools, header: str, allows_text: bool
    ) -> list[str]:
        """Where the model may choose, each form that the reader takes is held to the schemas."""
        forms = [self.calls] if tools.is_required else self.calls.forms
        is_free, answers = allows_text and not tools.is_required, list[str]()
        text = self._free_text()
        for form in forms:
            follows_text = is_free and form.trigger
            lead = (
                grammar.text_up_to(form.lead, text) if follows_text else grammar.pattern(form.lead)
            )
            answers.append(form.rule(grammar, self._held(tools), tools.several, lead))
        return answers + [f"{header} {grammar.terminal(text)}"] * is_free

    def _free_text(self) -> str:
        """Returns a terminal's expression for the texts in which the reader finds no call."""
        leads = [form.lead for form in self.calls.forms if form.trigger]
        conditions = [without(*leads)] if leads else []
        if len(leads) < len(self.calls.forms):  # bare JSON, at the start or after a thought
            thought = f"{ANY_TEXT} {quoted(self.thinking.closing)}"
            conditions.append(f"(/[{_BLANK}]*[^{_BLANK}{{]/ {ANY_TEXT})")
            conditions.append(rf"~({thought} /[{_BLANK}]*\{{/ {ANY_TEXT})")
        return " & ".join(conditions)
