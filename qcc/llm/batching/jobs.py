"""What a sequence asks of the steps, and which of that the next step does."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from qcc.llm.batching.sequence import Sequence, common_prefix
from qcc.llm.layers.kv_cache import FEW
from qcc.llm.sampling import Logits
from qcc.symbolic.dtypes import Array

_WORTH_SHARING = 32
"""Sharing fewer tokens would not repay the copy of a page."""


@dataclass(eq=False)
class Job:
    """Asks for all of a sequence's tokens to be computed, and for the logits of the last few."""

    sequence: Sequence
    wanted: int
    out: Array | None = None
    """Where the logits go. Without it they are only sampled, and go to `logits`."""
    given: Array | None = None
    """For a multi-token head: a hidden state for each of the last tokens."""
    logits: list[Logits] = field(default_factory=list[Logits])
    hidden: list[Array] = field(default_factory=list[Array])
    done: int = 0
    """How many of the wanted rows there are."""
    computed: int = 0
    """How many tokens went through the model."""
    seconds: float = 0
    """Its share of its steps' time."""
    error: Exception | None = None

    @property
    def is_done(self) -> bool:
        return self.done == self.wanted or self.error is not None

    @property
    def next_wanted(self) -> int:
        return len(self.sequence.tokens) - self.wanted + self.done

    @property
    def remaining(self) -> int:
        return len(self.sequence.tokens) - self.sequence.now.last

    @property
    def most_shared(self) -> int:
        """What is left of a prompt must not be so short that it takes another form of attention."""
        return min(self.next_wanted, len(self.sequence.tokens) - FEW - 1)

    def shared_with(self, other: Sequence) -> int:
        """Returns how long a prefix it could take from another, or 0 if that would gain little."""
        own, start = self.sequence.tokens, self.sequence.now.last
        following = slice(start, start + _WORTH_SHARING)
        if following.stop > self.most_shared or own[following] != other.tokens[following]:
            return 0
        if other.is_long != self.sequence.is_long:
            return 0
        shared = min(common_prefix(own, other.tokens), self.most_shared)
        return shared if shared >= following.stop else 0


class Piece(NamedTuple):
    """The positions of a job that one step computes."""

    job: Job
    start: int
    end: int

    @property
    def wanted(self) -> int:
        return max(self.end - self.job.next_wanted, 0)


def adopt_prefixes(jobs: Iterable[Job], sequences: Iterable[Sequence]) -> None:
    """Lets each prompt start from the longest prefix that any sequence has computed."""
    for job in (job for job in jobs if job.remaining > _WORTH_SHARING):
        others = [other for other in sequences if other is not job.sequence]
        reaches = [other.reach(job.shared_with(other)) for other in others]
        if (best := max(reaches, default=0)) >= job.sequence.now.last + _WORTH_SHARING:
            job.sequence.adopt(others[reaches.index(best)], best)


def next_pieces(jobs: list[Job], chunk: int, shares_prefixes: bool) -> list[Piece]:
    """All that are decoding go first, so a prompt delays them by one step at most. Prompts fill
    the rest in turn. One that starts as an earlier one does waits, and then takes its pages."""
    pieces = [_piece(job, job.remaining) for job in jobs if job.remaining <= FEW]
    room = chunk // 2 if pieces else chunk
    prompts = _short_first(in_order := [job for job in jobs if job.remaining > FEW], room)
    for number, job in enumerate(prompts):
        if shares_prefixes and any(_would_wait(job, earlier) for earlier in prompts[:number]):
            continue
        count = job.remaining
        if shares_prefixes and job.sequence.forgets:  # it must stop where another will take over
            ends = (_would_wait(later, job) for later in prompts[number + 1 :])
            end = min(filter(None, ends), default=len(job.sequence.tokens))
            count = end - job.sequence.now.last
        if count > room and room < 3 * FEW:
            break
        is_overtaking = number == 0 and job is not in_order[0]
        share = max(room // 2, 3 * FEW) if is_overtaking else room  # the oldest must not starve
        count = math.ceil(count / math.ceil(count / share))  # steps of about one length
        pieces.append(_piece(job, count))
        room -= count
    return pieces


def _short_first(prompts: list[Job], room: int) -> list[Job]:
    """The shortest prompt overtakes the oldest, if that needs several steps and is much longer."""
    if len(prompts) < 2 or prompts[0].remaining <= room:
        return prompts
    shortest = min(prompts, key=lambda job: job.remaining)
    if shortest is prompts[0] or shortest.remaining * 2 > prompts[0].remaining:
        return prompts
    return [shortest, *(job for job in prompts if job is not shortest)]


def _piece(job: Job, count: int) -> Piece:
    return Piece(job, job.sequence.now.last, job.sequence.now.last + count)


def _would_wait(job: Job, earlier: Job) -> int:
    """Returns the end of the prefix that an earlier job is yet to compute for this one, or 0."""
    shared = min(job.shared_with(earlier.sequence), len(earlier.sequence.tokens) - FEW - 1)
    done = max(own.sequence.now.last for own in (job, earlier))
    return shared if shared >= done + _WORTH_SHARING else 0
