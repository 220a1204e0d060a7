"""Drives coroutines that need steps of a model, so that they share those steps."""

from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Generic, TypeVar

from qcc.llm.drafting.drafter import Request

T = TypeVar("T")
Coroutine = Generator[Request | T]
"""It yields its results, and a request whenever it needs a step."""


class Task(Generic[T]):
    def __init__(self, coroutine: Coroutine[T]):
        self._coroutine, self.is_over = coroutine, False
        self.request: Request | None = None

    def results(self) -> Iterator[T]:
        """Runs it until it needs a step. If its last one failed, that error is raised."""
        if self.request and not self.request.job.is_done:
            return
        if self.request and self.request.job.error:
            raise self.request.job.error
        self.request = None
        for item in self._coroutine:
            if isinstance(item, Request):
                self.request = item
                return
            yield item
        self.is_over = True

    def close(self) -> None:
        self.request, self.is_over = None, True
        self._coroutine.close()


def step(tasks: Collection[Task[T]]) -> None:
    """Takes one step. Drafts go first, so that all sequences then share the model's step, but the
    others do not wait for a draft that is reading a prompt."""
    requests = [task.request for task in tasks if task.request]
    for is_draft in True, False:
        if own := [request for request in requests if request.is_draft == is_draft]:
            own[0].scheduler.step([request.job for request in own])
        if any(request.job.is_done for request in own):
            return


def together(coroutines: Iterable[Coroutine[T]], most: int) -> Generator[tuple[int, T | None]]:
    """Runs up to so many at once. Yields each result with its coroutine's number, and None when one
    has ended."""
    later, running = enumerate(map(Task, coroutines)), dict[int, Task[T]]()
    try:
        while True:
            running.update(islice(later, most - len(running)))
            if not running:
                return
            count = len(running)
            for number, task in list(running.items()):
                yield from ((number, result) for result in task.results())
                if task.is_over:
                    del running[number]
                    yield number, None
            if len(running) == count:  # or else others can join first
                step(running.values())
    finally:
        for task in running.values():
            task.close()


def alone(coroutine: Coroutine[T]) -> Generator[T]:
    with closing(together([coroutine], 1)) as results:
        yield from (result for _, result in results if result is not None)
