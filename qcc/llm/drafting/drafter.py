"""What every way to guess has in common."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable
from typing import NamedTuple

from qcc.llm.batching.jobs import Job
from qcc.llm.batching.scheduler import Scheduler
from qcc.symbolic.dtypes import Array


class Request(NamedTuple):
    """What a coroutine yields to wait for a job. Its driver can then batch those of many."""

    scheduler: Scheduler
    job: Job
    is_draft: bool = False


class Guess(NamedTuple):
    token: int
    kind: Hashable
    """Guesses of one kind are about as often right."""
    prior: float
    """How often that is, until it has been measured."""
    seconds: float = 0
    catching_up: float = 0
    """The time that went on reading earlier tokens, beyond that of a usual guess."""


class Drafter(ABC):
    is_free = False

    @abstractmethod
    def start(self, prompt: list[int], hidden: list[Array]) -> None:
        """Takes the prompt, and any hidden states of its last tokens."""

    @abstractmethod
    def append(self, token: int, hidden: Array | None) -> None:
        """Takes the text's next token, and the hidden state that it was sampled from."""

    @abstractmethod
    def guess(self, earlier: list[int]) -> Generator[Request, None, Guess | None]:
        """Guesses the token that follows the text and some earlier guesses."""
