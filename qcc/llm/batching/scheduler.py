"""Runs the jobs of all of a model's sequences, from any threads, in shared steps.

It has no thread of its own. One of the callers leads: it runs a step for every job that is waiting,
and then the next leader does. So a lone caller pays for no switch, and Ctrl-C works as usual.
"""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from itertools import accumulate

import numpy as np

from qcc.api.program import Program
from qcc.llm.batching.costs import StepCosts
from qcc.llm.batching.devices import PAGES, SLOTS, Batch, Device, Results
from qcc.llm.batching.jobs import Job, Piece, adopt_prefixes, next_pieces
from qcc.llm.batching.pages import Pools
from qcc.llm.batching.sequence import MOST_STATES, Sequence, Snapshot
from qcc.llm.decoder import Config
from qcc.llm.layers.kv_cache import FEW, PAGE
from qcc.symbolic.dtypes import I32

_PATIENCE, _LONGEST_WAIT = 0.5, 0.01
"""A leader waits for the other threads of the last step for this share of its time, up to so many
seconds. Without that, they would take turns in two half batches."""


class Scheduler:
    def __init__(self, program: Program, config: Config):
        self.program, self.config, self.costs = program, config, StepCosts()
        self.device = Device.of(program, config)
        self._shares_prefixes = not config.is_head  # whose cache depends on more than its tokens
        self._pools, self._sequences = Pools(self.device, config), weakref.WeakSet[Sequence]()
        self._reset()
        _ALL.add(self)

    def _reset(self) -> None:
        self.lock = threading.RLock()
        """It guards the sequences too. No step holds it. Ctrl-C could split a condition's."""
        self._changed = threading.Condition(self.lock)
        self._waiting: dict[Job, int] = {}
        """The jobs in the order of their arrival, each with its thread."""
        self._leader: int | None = None
        self._expected, self._deadline = set[int](), 0.0

    def sequence(self, saves: bool = True) -> Sequence:
        with self.lock:
            self._sequences.add(sequence := Sequence(self._pools, saves))
        return sequence

    def footprint(self, tokens: int) -> int:
        """Returns the most bytes of cache that a sequence of so many tokens holds."""
        sizes = self.device.row_bytes
        return math.ceil((tokens + FEW) / PAGE) * sizes[PAGES] + MOST_STATES * sizes[SLOTS]

    def run(self, jobs: list[Job]) -> None:
        self._run_until(jobs, lambda: all(job.is_done for job in jobs))
        for error in filter(None, (job.error for job in jobs)):
            raise error

    def step(self, jobs: list[Job]) -> None:
        """Returns after a step that has served any of the jobs, which keep their errors."""
        computed = [job.computed for job in jobs]
        self._run_until(
            jobs,
            lambda: any(
                job.is_done or job.computed > n for job, n in zip(jobs, computed, strict=True)
            ),
        )

    def _run_until(self, jobs: list[Job], has_enough: Callable[[], bool]) -> None:
        thread = threading.get_ident()
        try:
            with self.lock:
                self._waiting.update(dict.fromkeys(jobs, thread))
                self._expected.discard(thread)
                self._changed.notify_all()
            while self._takes_lead(thread, has_enough):
                self._step(thread)
        finally:
            with self.lock:
                for job in jobs:
                    self._waiting.pop(job, None)
                self._leader = None if self._leader == thread else self._leader
                self._changed.notify_all()

    def _takes_lead(self, thread: int, has_enough: Callable[[], bool]) -> bool:
        with self.lock:
            self._changed.wait_for(lambda: self._leader in (None, thread) or has_enough())
            if has_enough():
                return False
            self._leader = thread
            self._changed.wait_for(lambda: not self._expected, self._deadline - time.perf_counter())
            return True

    def _step(self, thread: int) -> None:
        """If it is interrupted, the next leader takes the same step again."""
        with self.lock:
            planned = self._planned()
        if not planned:
            return
        pieces, started = list(planned), time.perf_counter()
        asking = [piece for piece in pieces if piece.wanted]
        try:
            only_samples = all(piece.job.out is None for piece in asking)
            results = self.device.run(self._batch(planned), _out(asking), only_samples)
        except Exception as error:
            results = error
        with self.lock:
            self._commit(planned, results, time.perf_counter() - started)
            self._expected.discard(thread)
            self._changed.notify_all()
        del planned
        self._pools.reclaim()

    def _planned(self) -> dict[Piece, Snapshot]:
        """The snapshots keep their pages until the step has ended, even if their jobs give up."""
        jobs, planned = [job for job in self._waiting if not job.is_done], dict[Piece, Snapshot]()
        for job in jobs:
            job.sequence.go_back(job.next_wanted)
        if self._shares_prefixes:
            adopt_prefixes(jobs, self._sequences)
        for piece in next_pieces(jobs, self.device.chunk, self._shares_prefixes):
            try:
                planned[piece] = piece.job.sequence.before_step(piece.end)
            except Exception as error:  # there is no memory for its pages
                piece.job.error = error
                self._changed.notify_all()
        return planned

    def _batch(self, planned: dict[Piece, Snapshot]) -> Batch:
        width = self.device.table_width(max(len(own.tables[0]) for own in planned.values()))
        pages = np.zeros((len(self._pools.tables), len(planned), width), I32)
        tokens, sequences, wanted, hidden = list[int](), [], list[int](), []
        for number, (piece, snapshot) in enumerate(planned.items()):
            job, start, end = piece
            total = len(job.sequence.tokens)
            sequences.append((len(tokens), end - start, end, snapshot.state.number, total))
            tokens += job.sequence.tokens[start:end]
            wanted += range(len(tokens) - piece.wanted, len(tokens))
            for row, table in zip(pages[:, number], snapshot.tables, strict=True):
                row[: len(table)] = [page.number for page in table]
            if job.given is not None:
                hidden.append(job.given[start - total :][: end - start])
        given = np.vstack(hidden) if hidden else None
        return Batch(
            np.array(tokens, I32), np.array(sequences, I32), pages, np.array(wanted, I32), given
        )

    def _commit(
        self, planned: dict[Piece, Snapshot], results: Results | Exception, seconds: float
    ) -> None:
        counts = [piece.end - piece.start for piece in planned]
        firsts = accumulate((piece.wanted for piece in planned), initial=0)
        self._expected = set()
        self._deadline = time.perf_counter() + min(_PATIENCE * seconds, _LONGEST_WAIT)
        for (piece, snapshot), first in zip(planned.items(), list(firsts), strict=False):
            job = piece.job
            if job not in self._waiting or job.sequence.now is not snapshot:
                continue  # its thread has given up
            if isinstance(results, Exception):
                job.error = results
                continue
            _deliver(piece, results, first)
            job.sequence.after_step(piece.end)
            job.seconds += seconds * (piece.end - piece.start) / sum(counts)
            if job.is_done:
                self._expected.add(self._waiting[job])
        if max(counts) <= FEW:
            self.costs.record(len(counts), sum(counts), seconds)


def _out(asking: list[Piece]) -> np.ndarray | None:
    """The logits of a prompt are large, so those of a single job are written in place."""
    if len(asking) != 1 or asking[0].job.out is None:
        return None
    return asking[0].job.out[asking[0].job.done :][: asking[0].wanted]


def _deliver(piece: Piece, results: Results, first: int) -> None:
    job, count = piece.job, piece.wanted
    rows, own = slice(first, first + count), slice(job.done, job.done + count)
    if job.out is None:
        job.logits[own] = results.logits[rows]
    elif count and not np.may_share_memory(job.out, results.logits):
        job.out[own] = results.logits[rows]
    if results.hidden is not None:
        job.hidden[own] = results.hidden[rows]
    job.computed, job.done = job.computed + piece.end - piece.start, own.stop


def _after_fork() -> None:
    """The threads that were stepping or waiting are not in the child."""
    for scheduler in _ALL:
        scheduler._reset()


_ALL = weakref.WeakSet[Scheduler]()
os.register_at_fork(after_in_child=_after_fork)
