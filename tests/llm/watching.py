"""Watches a model's steps and its memory."""

import os
from pathlib import Path

import numpy as np

from qcc import llm
from qcc.llm import driving
from qcc.llm.batching.pages import Pools
from qcc.llm.options import Options


def apart(model):
    """Returns the same model with a cache of its own, so that it shares no pages."""
    return llm.Model(model.program, model.config, model.tokenizer, model.context)


def tokens_of(model, prompt, session=None, statistics=None, **options):
    made = model.generation(
        prompt, Options(model.config.vocabulary, **options), session, statistics
    )
    return list(driving.alone(made.tokens()))


def steps_of(model, monkeypatch, interrupt_after=None):
    """Returns a list that gets each step's count of rows for each sequence."""
    steps, device = [], model.scheduler.device

    def counted(batch, *others):
        results = type(device).run(device, batch, *others)
        steps.append(batch.sequences[:, 1].tolist())
        if len(steps) == interrupt_after:
            raise KeyboardInterrupt
        return results

    monkeypatch.setattr(device, "run", counted, raising=False)
    return steps


def spoil_free_pages(model, monkeypatch):
    """Makes each page start as NaN, or as the largest codes."""
    device, pools = model.scheduler.device, model.scheduler._pools

    def new(pool):
        page = Pools.new(pools, pool)
        for array in map(device.arrays.get, pool.inputs):
            array[page.number] = np.nan if array.dtype.kind == "f" else np.iinfo(array.dtype).min
        return page

    monkeypatch.setattr(pools, "new", new, raising=False)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
