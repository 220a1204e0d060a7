"""The one thread that runs all answers, in shared steps.

Before each step it goes through the answers, oldest first, and takes as many as there are places
and as the cache can hold. The rest wait, and give up any pages that they had: computing those again
gives the same bits. What is left of the cache keeps finished sequences, for their prefixes.
"""

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Generator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakSet

from qcc.llm import Logprobs, Model, Session, Statistics, driving
from qcc.llm.driving import Coroutine, Task
from qcc.llm.options import Options
from qcc.llm.prompts import Prepared
from qcc.llm.structure.reader import Part
from qcc.serve.errors import engine_stopped
from qcc.serve.metrics import Metrics

_KEPT_PER_PLACE, _FEWEST_KEPT = 2, 8


class Update(NamedTuple):
    """What one choice has gained. Without streaming, it has only one."""

    choice: int
    parts: list[Part]
    logprobs: list[Logprobs]
    end: str | None = None


class Ticket:
    """One request: its choices go in, and their updates come out, or an error."""

    def __init__(self, options: Options, choices: list[tuple[Prepared, int | None]], streams: bool):
        """A choice has a prompt and a seed."""
        self.options, self.choices, self.streams = options, choices, streams
        self.statistics = [Statistics() for _ in choices]
        self.updates = asyncio.Queue[Update | Exception]()
        self.is_cancelled, self.arrived = False, time.perf_counter()
        self._loop = asyncio.get_running_loop()

    def send(self, update: Update | Exception) -> None:
        if not self.is_cancelled:
            self._loop.call_soon_threadsafe(self.updates.put_nowait, update)


class _Answer:
    def __init__(self, model: Model, ticket: Ticket, choice: int):
        self.ticket, self._choice, self._noted = ticket, choice, ticket.statistics[choice]
        self.session, self._prompt = model.session(), ticket.choices[choice][0]
        self.task = Task(self._parts(model))
        self._unsent, self._sent_logprobs, self._counted = list[Part](), 0, 0

    def _parts(self, model: Model) -> Coroutine[Part]:
        options, seed = self.ticket.options, self.ticket.choices[self._choice][1]
        made = model.generation(self._prompt.ids, options, self.session, self._noted, seed=seed)
        yield from model.parts(made, self._prompt, options)

    @property
    def length(self) -> int:
        return len(self._prompt.ids) + self._noted.tokens + 1

    def advance(self, metrics: Metrics) -> None:
        """Runs it up to its next step."""
        noted, had_read = self._noted, bool(self._noted.prompt_tokens)
        self._unsent += self.task.results()
        if noted.prompt_tokens and not had_read:
            metrics.count_prompt(noted, time.perf_counter() - self.ticket.arrived)
        metrics.generated_tokens.inc(noted.tokens - self._counted)
        self._counted = noted.tokens
        if self.task.is_over or (self._unsent and self.ticket.streams):
            logprobs = noted.logprobs[self._sent_logprobs :]
            end = noted.end if self.task.is_over else None
            self.ticket.send(Update(self._choice, self._unsent, logprobs, end))
            self._unsent, self._sent_logprobs = [], len(noted.logprobs)


class Engine:
    def __init__(self, model: Model, places: int, cache_bytes: int, metrics: Metrics):
        self._model, self._places, self._cache_bytes = model, places, cache_bytes
        self._metrics, self._inbox = metrics, queue.SimpleQueue[Ticket | None]()
        self._answers = list[_Answer]()
        self._running = list[_Answer]()
        self._kept = deque[Session](maxlen=max(_KEPT_PER_PLACE * places, _FEWEST_KEPT))
        self._tickets, self._lock = WeakSet[Ticket](), threading.Lock()
        """All that may still wait, wherever the thread was when it ended."""
        self.is_alive = True
        self._thread = threading.Thread(target=self._work, name="qcc-engine", daemon=True)
        self._thread.start()

    def submit(self, ticket: Ticket) -> None:
        with self._lock:
            if not self.is_alive:
                raise engine_stopped()
            self._tickets.add(ticket)
        self._inbox.put(ticket)

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        try:
            while self._takes_tickets():
                self._turn()
        finally:
            with self._lock:
                self.is_alive = False
            for ticket in self._tickets:
                _fail(ticket, engine_stopped())

    def _takes_tickets(self) -> bool:
        """Waits for one if there is no work. Returns whether to go on."""
        while not (self._answers and self._inbox.empty()):
            if (ticket := self._inbox.get()) is None:
                return False
            with _failing(ticket):
                choices = range(len(ticket.choices))
                self._answers += [_Answer(self._model, ticket, n) for n in choices]
        return True

    def _turn(self) -> None:
        self._admit()
        for answer in self._running:
            with _failing(answer.ticket):
                answer.advance(self._metrics)
        if any(map(_has_ended, self._running)):
            self._admit()  # others can join this step
            return
        with _failing(*(answer.ticket for answer in self._running)):
            driving.step([answer.task for answer in self._running])

    def _admit(self) -> None:
        for answer in filter(_has_ended, self._answers):
            answer.task.close()
            if answer.session.tokens:
                self._kept.append(answer.session)
        self._answers = [answer for answer in self._answers if not answer.task.is_over]
        running, used = list[_Answer](), 0
        for answer in self._answers[: self._places]:
            needed = self._model.footprint(answer.length)
            if running and used + needed > self._cache_bytes:  # the oldest always goes on
                break
            running.append(answer)
            used += needed
        for answer in self._running:
            if not answer.task.is_over and answer not in running:
                answer.session.evict()
                self._metrics.evictions.inc()
        kept = deque(self._model.footprint(session.length) for session in self._kept)
        while kept and used + sum(kept) > self._cache_bytes:
            self._kept.popleft()
            kept.popleft()
        self._running = running
        self._metrics.set_load(len(running), len(self._answers) - len(running), used + sum(kept))


def _has_ended(answer: _Answer) -> bool:
    return answer.task.is_over or answer.ticket.is_cancelled


@contextmanager
def _failing(*tickets: Ticket) -> Generator[None]:
    """An error ends these requests, and the others go on."""
    try:
        yield
    except Exception as error:
        for ticket in tickets:
            _fail(ticket, error)


def _fail(ticket: Ticket, error: Exception) -> None:
    ticket.send(error)
    ticket.is_cancelled = True
