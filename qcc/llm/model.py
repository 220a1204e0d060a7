"""A compiled language model."""

import inspect
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qcc.api.program import Program
from qcc.llm import generation
from qcc.llm.batching.scheduler import Scheduler
from qcc.llm.decoder import Config
from qcc.llm.drafting.drafter import Drafter
from qcc.llm.drafting.models import HIDDEN_ROWS, HeadDrafter, ModelDrafter
from qcc.llm.drafting.prompt_lookup import PromptLookupDrafter
from qcc.llm.drafting.speculation import Record, Speculation
from qcc.llm.generation import Coroutine, Generation, Statistics
from qcc.llm.sampling import Sampler, checked_count
from qcc.llm.session import Session, feed_all
from qcc.llm.text.answer import Answer, checked_stops
from qcc.llm.text.chat_text import ChatText
from qcc.llm.text.tokenizer import Stream, Tokenizer
from qcc.support import progress
from qcc.support.errors import Error, InvalidType, InvalidValue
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
        guess: bool = True, statistics: Statistics | None = None,
    ) -> Generator[str]:  # fmt: skip
        """Yields the text that continues a prompt or its tokens, or that answers messages.

        It ends at one of the model's stop tokens, before a string or a token in `stop`, after
        `max_tokens`, or when the context is full. Given a session, it reuses the longest common
        prefix. `guess` changes only the speed. `statistics` is filled in as it goes.
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        return generation.alone(self.answer(**options))

    def generate_many(
        self, prompts: Iterable[Prompt], *, max_sequences: int = 32,
        statistics: Sequence[Statistics] | None = None, **options: Any,
    ) -> list[str]:  # fmt: skip
        """Returns what `generate` gives for each prompt, from steps that up to `max_sequences` of
        them share. `statistics` has one for each."""
        given, most = _as_list(prompts, "prompts"), checked_count(max_sequences, "max_sequences", 1)
        noted = [None] * len(given) if statistics is None else _as_list(statistics, "statistics")
        if len(noted) != len(given):
            raise InvalidValue(f"there are {len(given)} prompts, and {len(noted)} statistics")
        allowed = inspect.signature(self.generate).parameters.keys() - {"session", "prompt"}
        for name in options.keys() - allowed:
            raise InvalidType(f"generate_many takes no option {name!r}")
        answers = list[Coroutine[str]]()
        for number, prompt in enumerate(given):
            try:
                answers.append(self.answer(prompt, statistics=noted[number], **options))
            except Error as error:
                raise type(error)(f"prompt {number}: {error}") from None
        pieces, ended = [list[str]() for _ in given], 0
        with progress.bar("qcc: generating") as show:
            for number, piece in generation.together(answers, most):
                ended += piece is None
                pieces[number].append(piece or "")
                show(ended / len(given), f"{ended} of {len(given)} answers")
        return ["".join(own) for own in pieces]

    # The rest is not public.

    def answer(
        self, prompt: Prompt, *, stop: Any = None, template: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Coroutine[str]:  # fmt: skip
        """Checks the arguments of `generate`, and returns the coroutine that writes its text."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            raise InvalidValue(
                "this checkpoint has no tokenizer.json or vocabulary, so only `session.feed` works"
            )
        strings, ends = checked_stops(stop, self.config.vocabulary)
        ends |= tokenizer.stop_tokens | tokenizer.added_among(strings)
        strings = [spelling for given in strings for spelling in tokenizer.spellings(given)]
        ids, continues = _tokens_of(prompt, template, tokenizer)
        made = self.generation(ids, ends=ends, **options)
        return made.text(Answer(Stream(tokenizer, continues), strings))

    def generation(
        self, ids: Any, *, max_tokens: int | None = None, ends: Iterable[int] = (),
        logprobs: int | None = None, session: Session | None = None, guess: bool = True,
        statistics: Statistics | None = None, **sampling: Any,
    ) -> Generation:  # fmt: skip
        sampler = Sampler(self.config.vocabulary, **sampling)
        limit = None if max_tokens is None else checked_count(max_tokens, "max_tokens")
        top = None if logprobs is None else checked_count(logprobs, "logprobs")
        statistics = Statistics() if statistics is None else statistics
        if not isinstance(statistics, Statistics):
            raise InvalidType(f"statistics must be an llm.Statistics, got {statistics!r:.60}")
        vars(statistics).update(vars(Statistics()))
        if session is None:
            session = Session(self.scheduler, self.context, saves=False)
        prompt = self._checked_session(session).tokens_that_fit(ids, 0)
        drafters = self._drafters(session, sampler) if guess else []
        speculation = Speculation(drafters, self._record, self.scheduler.costs)
        rows = HIDDEN_ROWS if any(isinstance(own, HeadDrafter) for own in drafters) else 1
        return Generation(
            session, prompt, sampler, speculation, statistics, limit, set(ends), top, rows
        )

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


def _are_tokens(prompt: Any) -> bool:
    if not isinstance(prompt, list | tuple | range | np.ndarray) or not len(prompt):
        return False
    return not isinstance(prompt[0], Mapping | str | list | tuple)


def _tokens_of(prompt: Any, template: Any, tokenizer: Tokenizer) -> tuple[Any, bool]:
    """Returns a prompt's tokens, and whether its answer continues a text."""
    is_dict = isinstance(template, Mapping) and all(isinstance(key, str) for key in template)
    if not (template is None or is_dict):
        raise InvalidType(f"template is a dict of the template's variables, got {template!r:.60}")
    is_tokens = _are_tokens(prompt)
    if template and (is_tokens or isinstance(prompt, str)):
        raise InvalidValue("template goes only with messages, since no template writes this prompt")
    if is_tokens:
        return prompt, True
    text = prompt if isinstance(prompt, str) else tokenizer.chat_text(prompt, **template or {})
    return tokenizer.prompt(text), text.continues if isinstance(text, ChatText) else True
