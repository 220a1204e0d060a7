"""The loop that generates one answer, as a coroutine."""

import time
from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qcc.llm.batching.jobs import Job
from qcc.llm.drafting.drafter import Request
from qcc.llm.drafting.speculation import Speculation
from qcc.llm.driving import Coroutine
from qcc.llm.sampling import Logits, Logprobs, Sampler, whole
from qcc.llm.session import Session
from qcc.llm.structure.constraint import Constraint
from qcc.llm.structure.reader import Part, Reader
from qcc.llm.text.answer import Answer
from qcc.support.errors import InvalidValue


@dataclass
class Statistics:
    prompt_tokens: int = 0
    reused_tokens: int = 0
    """Those of the prompt that a session already held."""
    prompt_seconds: float = 0
    tokens: int = 0
    seconds: float = 0
    steps: int = 0
    """After the prompt. There are fewer than tokens where guesses were right."""
    drafted_tokens: int = 0
    end: str | None = None
    """Why it ended: "stop", "max_tokens" or "context"."""
    logprobs: list[Logprobs] = field(default_factory=list[Logprobs])
    """One for each token, if they were asked for."""
    reasoning: str = ""
    """With a schema or tools, what the model thought first."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list[dict[str, Any]])
    """As an assistant's message has them."""


@dataclass
class Generation:
    session: Session
    prompt: list[int]
    sampler: Sampler
    speculation: Speculation
    statistics: Statistics
    max_tokens: int | None = None
    ends: Collection[int] = ()
    logprobs: int | None = None
    hidden_rows: int = 1
    """For how many of the prompt's last tokens the drafters want hidden states."""
    constraint: Constraint | None = None

    def tokens(self) -> Coroutine[int]:
        """Whenever it pauses at a token, the session holds the prompt and all but the last of
        them, as it would with no guesses."""
        session, noted = self.session, self.statistics
        room = session.context + 1 - len(self.prompt)
        limit = room if self.max_tokens is None else min(self.max_tokens, room)
        vars(noted).update(vars(Statistics()))
        job = yield from self._read_prompt()
        started, draft, row = time.perf_counter(), list[int](), job.wanted - 1
        for count in range(1, limit + 1):
            token = self._sampled(job.logits[row])
            if token in self.ends:
                noted.end = "stop"
                return
            if self.logprobs is not None:
                noted.logprobs.append(Logprobs.of(whole(job.logits[row]), token, self.logprobs))
            noted.tokens, noted.seconds = count, time.perf_counter() - started
            version = session.version
            yield token
            if session.version != version:
                raise InvalidValue("the session was changed while it was generating")
            if self.constraint and self.constraint.accept(token):
                noted.end = "stop"
                return
            if count == limit:
                break
            self.sampler.accept(token)
            self.speculation.append(token, job.hidden[row] if job.hidden else None)
            with session.exclusive():
                if draft and draft.pop(0) == token:
                    row += 1
                else:
                    job.logits.clear()  # or a GPU would fetch them
                    draft = yield from self.speculation.draft(self._room(limit - count - 1))
                    job, row = session.preview([token, *draft], 1 + len(draft)), 0
                    yield Request(session.scheduler, job)
                    noted.steps += 1
                    noted.drafted_tokens += len(draft)
                session.accept(1)
        noted.end = "max_tokens" if limit == self.max_tokens else "context"

    def _sampled(self, logits: Logits) -> int:
        if self.constraint is None:
            return self.sampler(logits)
        values = whole(logits)
        allowed = self.constraint.allowed(len(values))
        if self.sampler.rules_out(allowed):
            raise InvalidValue("logit_bias and the schema together leave no token")
        return self.sampler(np.where(allowed, values, np.float32(-np.inf)))

    def _room(self, most: int) -> int:
        """A draft must not make a short sequence a long one, whose logits differ."""
        room = self.session.scheduler.config.switch - self.session.length - 1
        return most if room < 0 else min(most, room)

    def _read_prompt(self) -> Generator[Request, None, Job]:
        session, prompt, noted = self.session, self.prompt, self.statistics
        started = time.perf_counter()
        self.sampler.start(prompt)
        with session.exclusive():
            new = prompt[(past := session.shared_prefix(prompt)) :]
            job = session.preview(new, min(self.hidden_rows, len(new)), past)
            yield Request(session.scheduler, job)
            session.accept(len(new))
        self.speculation.start(prompt, job.hidden)
        noted.prompt_tokens, noted.reused_tokens = len(prompt), max(len(prompt) - job.computed, 0)
        noted.prompt_seconds = time.perf_counter() - started
        return job

    def text(self, answer: Answer) -> Coroutine[str]:
        with closing(self.tokens()) as items:
            for item in items:
                if ready := item if isinstance(item, Request) else answer.push(item):
                    yield ready
                if answer.is_stopped:
                    break
        rest = answer.finish()
        self.statistics.end = "stop" if answer.is_stopped else self.statistics.end
        if rest:
            yield rest

    def parts(self, answer: Answer, reader: Reader) -> Coroutine[Part]:
        with closing(self.text(answer)) as items:
            for item in items:
                yield from [item] if isinstance(item, Request) else reader.push(item)
                if reader.is_done:
                    self.statistics.end = "stop"
                    break
        yield from reader.finish(is_cut=self.statistics.end != "stop")
