"""Finds the syntax that a model writes, and makes the grammar of one answer in it."""

from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from qcc.llm.structure.constraint import Constraint, Vocabulary
from qcc.llm.structure.conversation import Conversations
from qcc.llm.structure.lark import ANY_TEXT, NOTHING, Grammar, atoms, either, without
from qcc.llm.structure.notations import Json
from qcc.llm.structure.syntax import HERMES, THINK, Calls, Thinking
from qcc.llm.structure.tools import Tools
from qcc.llm.text.chat_text import is_markup
from qcc.llm.text.tokenizer import Tokenizer

S = TypeVar("S", Calls, Thinking)
_KEPT_GRAMMARS = 16
_SPACE = '" "?'
"""SentencePiece starts a text with one."""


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
        grammar = Grammar(self.tags)
        header = grammar.pattern("".join(self.thinking.headers[:1]) if prompt else "")
        answers = list[str]()
        if schema is not None and not tools.is_required:
            answers.append(f"{header} {_SPACE} {grammar.json(schema)}")
        if tools.schemas:
            answers += self._with_calls(grammar, tools, header, allows_text=schema is None)
        return self._compiled(grammar.source(f"{self._thought(grammar, prompt)} {either(answers)}"))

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
        calls, first = self.calls, self.calls.first_atom
        lead, answers = grammar.pattern(first), list[str]()
        if allows_text and not tools.is_required and calls.trigger:
            lead = grammar.text_up_to(first)
            answers.append(f"{header} {grammar.terminal(without(first))}")
        elif allows_text and not tools.is_required:
            answers.append(grammar.terminal(rf"/\s*[^\s{{]/ {ANY_TEXT}"))
        schemas = tools.held_to(isinstance(calls.notation, Json))
        return [*answers, calls.rule(grammar, schemas, tools.several, lead)]
