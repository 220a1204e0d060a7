"""Decides how many tokens to draft, from how often guesses were right and what steps have cost.

A draft grows while that raises the expected tokens a second. Say that a step takes 20 ms, and a
guess 3 ms with 1 ms for its row. A first guess must then be right one time in five. If it is right
four times in five, the round gives 1.8 tokens in 24 ms, and a second must be reached and right
three times in ten.
"""

from collections import deque
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, field

from qcc.llm.batching.costs import StepCosts
from qcc.llm.drafting.drafter import Drafter, Guess, Request
from qcc.llm.layers.kv_cache import FEW
from qcc.symbolic.dtypes import Array

_PRIOR_WEIGHT, _MEMORY = 6, 48
_MARGIN = 1.15
"""Estimates are noisy, and those that are acted on tend to be too high."""
_PROBING = 0.015
"""This share of the time may go on a drafter that does not pay, to see whether it has begun to."""


@dataclass
class Mean:
    """A mean of the recent values."""

    value: float
    weight: float = _PRIOR_WEIGHT

    def add(self, value: float) -> None:
        self.weight = min(self.weight + 1, _MEMORY)
        self.value += (value - self.value) / self.weight


@dataclass
class Record:
    """What a model's answers have shown so far."""

    by_kind: dict[Hashable, Mean] = field(default_factory=dict[Hashable, Mean])
    acceptance: Mean = field(default_factory=lambda: Mean(0.7, 2))
    seconds: Mean = field(default_factory=lambda: Mean(0, 0))
    """These two are for any guess of the drafter that is not free."""
    credit: float = 0
    """The seconds that are left for probing."""

    def of(self, guess: Guess) -> Mean:
        return self.by_kind.setdefault(guess.kind, Mean(guess.prior))


class Speculation:
    def __init__(self, drafters: Sequence[Drafter], record: Record, costs: StepCosts):
        """Those that are free come first."""
        self._drafters, self._record, self._costs = drafters, record, costs
        self._pending = deque[list[tuple[Drafter, Guess]]]()
        """The guesses at each of the next tokens. One that is not tried is scored all the same."""

    def start(self, prompt: list[int], hidden: list[Array]) -> None:
        for drafter in self._drafters:
            drafter.start(prompt, hidden)

    def append(self, token: int, hidden: Array | None) -> None:
        for drafter in self._drafters:
            drafter.append(token, hidden)
        guesses = self._pending.popleft() if self._pending else []
        for drafter, guess in guesses:
            self._record.of(guess).add(guess.token == token)
            if not drafter.is_free:
                self._record.acceptance.add(guess.token == token)
        if not guesses or guesses[0][1].token != token:
            self._pending.clear()

    def draft(self, most: int) -> Generator[Request, None, list[int]]:
        self._pending.clear()
        if (step := self._costs.seconds(self._costs.sequences)) is None:
            return []
        earned = _PROBING * step / self._costs.sequences
        self._record.credit = min(self._record.credit + earned, step)
        plan = _Round(self._costs)
        while len(plan.tokens) < min(most, FEW - 1):
            guesses = yield from self._guesses(plan)
            self._pending.append(guesses)
            if not guesses or not plan.pays(chance := self._record.of(guesses[0][1]).value):
                break
            plan.add(guesses[0][1].token, chance)
        return plan.tokens

    def _guesses(self, plan: "_Round") -> Generator[Request, None, list[tuple[Drafter, Guess]]]:
        """Returns the guesses at one token that were worth asking for, the likeliest first."""
        record, found = self._record, list[tuple[Drafter, Guess]]()
        for drafter in self._drafters:
            if any(record.of(guess).value >= record.acceptance.value for _, guess in found):
                break
            pays = drafter.is_free or plan.pays(record.acceptance.value, record.seconds.value)
            is_probe = not pays and not plan.tokens and record.credit > record.seconds.value
            if not (pays or is_probe) or not (guess := (yield from drafter.guess(plan.tokens))):
                continue
            found.append((drafter, guess))
            plan.spent += guess.seconds
            record.credit -= (guess.seconds + guess.catching_up) * is_probe
            if guess.seconds:
                record.seconds.add(guess.seconds)
        return sorted(found, key=lambda pair: -record.of(pair[1]).value)


class _Round:
    """A draft so far. Its step is taken to have one row for each of the other sequences."""

    def __init__(self, costs: StepCosts):
        self._costs, self.tokens, self.spent = costs, list[int](), 0.0
        self._rows, self._expected, self._reached = costs.sequences, float(costs.sequences), 1.0

    def pays(self, chance: float, seconds: float = 0) -> bool:
        now, then = (self._costs.seconds(self._rows + more) or 0 for more in (0, 1))
        added = max(then - now, 0) + seconds
        return self._reached * chance * (now + self.spent) > _MARGIN * added * self._expected

    def add(self, token: int, chance: float) -> None:
        self.tokens.append(token)
        self._rows, self._reached = self._rows + 1, self._reached * chance
        self._expected += self._reached
