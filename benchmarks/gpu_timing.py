"""Times calls on a GPU. With `simulate`, the same code runs once on the CPU, and gives NaN."""

import itertools
import statistics
import sys
from functools import partial

import numpy as np
import torch

import qcc
from benchmarks.gpu_checks import assert_near

_COLD_BYTES = 128 * 2**20
"""Weights rotate through this much memory, so that few rows measure memory and not the L2 cache."""


class Gpu:
    def __init__(self, options):
        self.options, self.is_real = options, not options["simulate"]
        self.device = "cuda" if self.is_real else "cpu"

    def tensor(self, array):
        """PyTorch cannot take NumPy's FP8 or bfloat16, so all goes as bytes."""
        data = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8))
        return data.to(self.device).view(getattr(torch, array.dtype.name))

    def array(self, result):
        return result.float().cpu().numpy() if isinstance(result, torch.Tensor) else result

    def compiled(self, function):
        return torch.compile(
            function, dynamic=False, backend="inductor" if self.is_real else "eager"
        )

    def cold_copies(self, size):
        return -(-_COLD_BYTES // size) if self.is_real else 1

    def seconds(self, calls):
        """For one call, from replays of a CUDA graph, which leaves out Python's launch time."""
        for call in calls:
            call()
        if not self.is_real:
            return np.nan
        graph, count = torch.cuda.CUDAGraph(), len(calls) * -(-16 // len(calls))
        with torch.cuda.graph(graph):
            for call in itertools.islice(itertools.cycle(calls), count):
                call()
        return self.elapsed(graph.replay) / count

    def ours(self, function, tensors):
        return [partial(qcc.compile(function, *tensors, **self.options), *tensors)]

    def checked_seconds(self, contender, expected, tolerance, rows=...):
        """A contender gives a list of calls. Its failure must not cost the other figures, but a
        rehearsal must show it."""
        try:
            calls = contender()
            assert_near(self.array(calls[0]())[rows], expected, tolerance)
            return self.seconds(calls)
        except Exception as error:
            if not self.is_real:
                raise
            print(f"{contender} failed: {error!s:.300}", file=sys.stderr)
            return np.nan

    def elapsed(self, enqueue):
        times = []
        for _ in range(15):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            enqueue()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        return statistics.median(times)

    def bandwidth(self):
        source = torch.zeros(2**29 if self.is_real else 8, dtype=torch.uint8, device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.seconds([lambda: target.copy_(source)])

    def __str__(self):
        return torch.cuda.get_device_name() if self.is_real else "The simulator"
