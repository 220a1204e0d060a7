"""Drafters that run a model: a smaller one, or the model's own multi-token head."""

from collections.abc import Generator

import numpy as np

from qcc.llm.batching.jobs import Job
from qcc.llm.batching.scheduler import Scheduler
from qcc.llm.batching.sequence import common_prefix
from qcc.llm.distribution import Distribution
from qcc.llm.drafting.drafter import Drafter, Guess, Request
from qcc.llm.layers.kv_cache import FEW
from qcc.llm.sampling import Sampler, whole
from qcc.llm.session import Session
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import Array

_LEVELS = 6
"""Guesses are told apart by the draft's own confidence, in so many levels."""
HIDDEN_ROWS = 32
"""A multi-token head reads so many of the prompt's last tokens. Each costs a row of logits."""
_MOST_UNREAD = 256


def _sampled(job: Job, sampler: Sampler, ahead: int, vocabulary: int) -> Guess | None:
    """Vocabularies may differ in their padding. A draft that fails only makes no guess."""
    logits = whole(job.logits[-1])[:vocabulary]
    if len(logits) < vocabulary:
        logits = np.pad(logits, (0, vocabulary - len(logits)), constant_values=-np.inf)
    try:
        token, own = sampler(logits, ahead), Distribution(logits).settle()
    except InvalidValue:
        return None
    level = min(int(_LEVELS * own.weights(logits[token]) / own.total()), _LEVELS - 1)
    usual = job.seconds if job.computed <= FEW else 0
    return Guess(token, ("model", level), (level + 1.5) / (_LEVELS + 1), usual, job.seconds - usual)


class ModelDrafter(Drafter):
    """Its session reads the text only when a guess is wanted."""

    def __init__(self, session: Session, sampler: Sampler, vocabulary: int):
        self._session, self._sampler, self._vocabulary = session, sampler, vocabulary

    def start(self, prompt: list[int], hidden: list[Array]) -> None:
        self._tokens, self._agreed = list(prompt), self._session.shared_prefix(prompt)
        """The session is known to start with so many of the tokens."""
        self._guesses: list[int] = []
        """What it holds after those."""

    def append(self, token: int, hidden: Array | None) -> None:
        self._tokens.append(token)

    def guess(self, earlier: list[int]) -> Generator[Request, None, Guess | None]:
        session, new = self._session, self._tokens[self._agreed :] + earlier
        is_known = max(new) < session.scheduler.config.vocabulary
        if not is_known or self._agreed + len(new) > session.context:
            return None
        held = min(common_prefix(self._guesses, new), len(new) - 1)
        job = session.preview(new[held:], 1, self._agreed + held)
        yield Request(session.scheduler, job, is_draft=True)
        session.accept(len(new) - held)
        self._guesses = new[len(self._tokens) - 1 - self._agreed :]
        self._agreed = len(self._tokens) - 1
        return _sampled(job, self._sampler, len(earlier), self._vocabulary)


class HeadDrafter(Drafter):
    """A head takes each token with the model's hidden state before it. Past the text's end, it
    takes its own states instead, which are dropped once the true ones are known."""

    def __init__(self, head: Scheduler, context: int, sampler: Sampler):
        self._session, self._sampler = Session(head, context, saves=False), sampler

    def start(self, prompt: list[int], hidden: list[Array]) -> None:
        self._unread = list(zip(prompt[len(prompt) + 1 - len(hidden) :], hidden, strict=False))
        self._read = 0
        self._state: Array | None = None

    def append(self, token: int, hidden: Array | None) -> None:
        assert hidden is not None
        self._unread.append((token, hidden))
        if len(self._unread) > _MOST_UNREAD:  # positions count only as distances, so it starts anew
            self._unread, self._read = self._unread[-HIDDEN_ROWS:], 0

    def guess(self, earlier: list[int]) -> Generator[Request, None, Guess | None]:
        session, rows, past = self._session, self._unread, self._read
        if earlier:
            past += len(earlier) - 1
            if rows or session.length != past or self._state is None:  # another drafter guessed
                return None
            rows = [(earlier[-1], self._state)]
        tokens, states = zip(*rows, strict=True)
        job = session.preview(list(tokens), 1, past, given=np.stack(states))
        yield Request(session.scheduler, job, is_draft=True)
        session.accept(len(tokens))
        self._read, self._unread, self._state = self._read + len(self._unread), [], job.hidden[-1]
        return _sampled(job, self._sampler, len(earlier), session.scheduler.config.vocabulary)
