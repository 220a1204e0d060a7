"""A compiled language model."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from qcc.api.program import Program
from qcc.llm import architecture, driving
from qcc.llm.batching.scheduler import Scheduler
from qcc.llm.decoder import Config
from qcc.llm.drafting.drafter import Drafter
from qcc.llm.drafting.models import HIDDEN_ROWS, HeadDrafter, ModelDrafter
from qcc.llm.drafting.prompt_lookup import PromptLookupDrafter
from qcc.llm.drafting.speculation import Record, Speculation
from qcc.llm.driving import Coroutine
from qcc.llm.generation import Generation, Statistics
from qcc.llm.options import Options
from qcc.llm.prompts import Prepared, prepared
from qcc.llm.sampling import Sampler, checked_count
from qcc.llm.session import Session, feed_all, tokens_that_fit
from qcc.llm.structure.dialect import Dialect
from qcc.llm.structure.reader import Part, Reasoning
from qcc.llm.structure.syntax import Call
from qcc.llm.structure.tools import as_entry
from qcc.llm.text.answer import Answer
from qcc.llm.text.tokenizer import Stream, Tokenizer
from qcc.support import progress
from qcc.support.errors import InvalidType, InvalidValue, prefixed
from qcc.symbolic.dtypes import F32, Array

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Model:
    """`llm.load` makes these. Sessions share its weights, and may run in different threads."""

    def __init__(
        self, program: Program, config: Config, tokenizer: Tokenizer | None, context: int,
        draft: "Model | None" = None,
    ):  # fmt: skip
        self.program, self.config, self.context = program, config, context
        self.tokenizer = tokenizer
        """None if the checkpoint has none."""
        self.draft = draft
        """A smaller model, or this one's multi-token head."""
        self.scheduler, self._record = Scheduler(program, config), Record()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.program, self.config, self.tokenizer, self.context, self.draft)

    def __repr__(self) -> str:
        sizes = f"{self.config.layers} layers of width {self.config.hidden_size}"
        return f"<qcc.llm.Model: {sizes}, context {self.context}, for {self.program.target}>"

    def session(self) -> Session:
        return Session(self.scheduler, self.context)

    def feed_many(self, sessions: Iterable[Session], ids: Iterable[Any]) -> Array:
        """Appends a list of tokens to each session, in shared steps. Returns the logits of each
        one's last token. If it is refused or interrupted, all stay as they were."""
        given, lists = _as_list(sessions, "sessions"), _as_list(ids, "ids")
        if len(given) != len(lists):
            raise InvalidValue(f"there are {len(given)} sessions, and {len(lists)} lists of tokens")
        if len(set(map(self._checked_session, given))) < len(given):
            raise InvalidValue("a session is given twice")
        return feed_all(given, lists) if given else np.empty((0, self.config.vocabulary), F32)

    def generate(
        self, prompt: Prompt, *, max_tokens: int | None = None, temperature: float | None = 0,
        top_k: int | None = None, top_p: float | None = None, min_p: float | None = None,
        repetition_penalty: float | None = None, presence_penalty: float | None = None,
        frequency_penalty: float | None = None, logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None, stop: Any = None, logprobs: int | None = None,
        template: Mapping[str, Any] | None = None, session: Session | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None, tool_choice: Any = None,
        parallel_tool_calls: bool = True, guess: bool = True, statistics: Statistics | None = None,
    ) -> Generator[str]:  # fmt: skip
        """Yields the text that continues a prompt or its tokens, or that answers messages.

        It ends at one of the model's stop tokens, before a string or a token in `stop`, after
        `max_tokens`, or when the context is full. Given a session, it reuses the longest common
        prefix. `guess` changes only the speed. `statistics` is filled in as it goes. With
        `json_schema` or `tools`, the reasoning and the calls go there, and the rest is yielded.
        """
        options = Options(
            self.config.vocabulary, max_tokens=max_tokens, temperature=temperature, top_k=top_k,
            top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty, seed=seed, stop=stop,
            presence_penalty=presence_penalty, frequency_penalty=frequency_penalty, guess=guess,
            logit_bias=logit_bias, logprobs=logprobs, template=template, json_schema=json_schema,
            tools=tools, tool_choice=tool_choice, parallel_tool_calls=parallel_tool_calls,
        )  # fmt: skip
        ready = self.prepared(prompt, options)
        made = self.generation(
            ready.ids, options, session, _checked_statistics(statistics, options)
        )
        return driving.alone(_content(self.parts(made, ready, options), made.statistics))

    def generate_many(
        self, prompts: Iterable[Prompt], *, max_sequences: int = 32,
        seed: int | Sequence[int] | None = None, statistics: Sequence[Statistics] | None = None,
        **given: Any,
    ) -> list[str]:  # fmt: skip
        """Returns what `generate` gives for each prompt, from steps that up to `max_sequences` of
        them share. `statistics` has one for each, and `seed` may."""
        options, prompts = Options(self.config.vocabulary, **given), _as_list(prompts, "prompts")
        most, count = checked_count(max_sequences, "max_sequences", 1), len(prompts)
        seeds = _one_each(seed, "seeds", count) if isinstance(seed, Iterable) else [seed] * count
        seeds = [None if own is None else checked_count(own, "seed") for own in seeds]
        noted = [None] * count if statistics is None else _one_each(statistics, "statistics", count)
        noted = [_checked_statistics(own, options) for own in noted]
        if len(set(map(id, noted))) < count:
            raise InvalidValue("each prompt needs an llm.Statistics of its own")
        ready = list[Prepared]()
        for number, prompt in enumerate(prompts):
            with prefixed(f"prompt {number}"):
                ready.append(self.prepared(prompt, options))
        ended = deque[Generation](maxlen=most)  # whose prefixes later prompts may take

        def answer(number: int) -> Coroutine[str]:
            own = ready[number]
            made = self.generation(own.ids, options, statistics=noted[number], seed=seeds[number])
            yield from _content(self.parts(made, own, options), made.statistics)
            ended.append(made)

        return _collected(map(answer, range(count)), count, most)

    # The rest is not public.

    def generation(
        self, ids: Any, options: Options, session: Session | None = None,
        statistics: Statistics | None = None, **sampling: Any,
    ) -> Generation:  # fmt: skip
        sampler, noted = options.sampler(**sampling), statistics or Statistics()
        if session is None:
            session = Session(self.scheduler, self.context, saves=False)
        prompt = self._checked_session(session).tokens_that_fit(ids, 0)
        drafters = self._drafters(session, sampler) if options.guess else []
        speculation = Speculation(drafters, self._record, self.scheduler.costs)
        rows = HIDDEN_ROWS if any(isinstance(own, HeadDrafter) for own in drafters) else 1
        limits = options.max_tokens, options.stop_tokens, options.logprobs
        return Generation(session, prompt, sampler, speculation, noted, *limits, rows)

    def checked_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidValue(
                "this checkpoint has no tokenizer.json or vocabulary, so only `session.feed` works"
            )
        return self.tokenizer

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self.checked_tokenizer(), self.config.vocabulary, architecture.syntaxes())

    def prepared(self, prompt: Prompt, options: Options, in_parts: bool = False) -> Prepared:
        tokenizer, context = self.checked_tokenizer(), self.context
        ready = prepared(prompt, options, tokenizer, lambda: self.dialect, context, in_parts)
        return ready._replace(ids=tokens_that_fit(ready.ids, self.config.vocabulary, 0, context))

    def parts(self, made: Generation, ready: Prepared, options: Options) -> Coroutine[Part]:
        tokenizer, given = self.checked_tokenizer(), options.stop_strings
        made.ends = {*made.ends, *tokenizer.stop_tokens, *tokenizer.added_among(given)}
        made.constraint = copy(ready.constraint)
        strings = [spelling for string in given for spelling in tokenizer.spellings(string)]
        stream = Stream(tokenizer, ready.continues)
        if ready.reader is None:
            return made.text(Answer(stream, strings))
        reader = ready.reader()
        return made.parts(Answer(stream, strings, reader.tags), reader)

    def footprint(self, tokens: int) -> int:
        """Returns the most bytes of cache that an answer holds at this length."""
        return sum(model.scheduler.footprint(tokens) for model in (self, self.draft) if model)

    def _drafters(self, session: Session, sampler: Sampler) -> list[Drafter]:
        drafters: list[Drafter] = [PromptLookupDrafter()]
        if self.draft and self.draft.config.is_head:
            drafters.append(HeadDrafter(self.draft.scheduler, self.context, sampler))
        elif self.draft:
            session.companion = session.companion or self.draft.session()
            drafters.append(ModelDrafter(session.companion, sampler, self.config.vocabulary))
        return drafters

    def _checked_session(self, session: Any) -> Session:
        if not isinstance(session, Session):
            raise InvalidType(f"session must be from model.session(), got {type(session).__name__}")
        if session.scheduler is not self.scheduler:
            raise InvalidValue("the session belongs to another model")
        return session


def _as_list(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InvalidType(f"{name} must be a list, got {items!r:.60}")
    return list(items)


def _one_each(items: Any, name: str, count: int) -> list[Any]:
    if len(given := _as_list(items, name)) != count:
        raise InvalidValue(f"there are {count} prompts, and {len(given)} {name}")
    return given


def _checked_statistics(given: Any, options: Options) -> Statistics:
    if given is None and options.logprobs is not None:
        raise InvalidValue("logprobs are recorded in statistics, so pass that too")
    if given is None and options.tools.schemas:
        raise InvalidValue("tool calls are recorded in statistics, so pass that too")
    if not isinstance(given, Statistics | None):
        raise InvalidType(f"statistics must be an llm.Statistics, got {given!r:.60}")
    return given or Statistics()


def _content(parts: Coroutine[Part], noted: Statistics) -> Coroutine[str]:
    with closing(parts):
        for part in parts:
            if isinstance(part, Call):
                noted.tool_calls.append(as_entry(part))
            elif isinstance(part, Reasoning):
                noted.reasoning += part
            else:
                yield part


def _collected(answers: Iterable[Coroutine[str]], count: int, most: int) -> list[str]:
    pieces, ended = [list[str]() for _ in range(count)], 0
    with progress.bar("qcc: generating") as show:
        for number, piece in driving.together(answers, most):
            ended += piece is None
            pieces[number].append(piece or "")
            show(ended / count, f"{ended} of {count} answers")
    return ["".join(own) for own in pieces]
