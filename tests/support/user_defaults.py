"""A pytest plugin that runs a share of the tests with the cache and the worker processes on, as
users have them. The others run with both off. `-m user_defaults` selects the share.

A test's graphs are small and new, so on their own they would start no worker and never hit the
cache. And qcc hides a failure of either by compiling again. So here each program is read back from
the cache, a worker compiles the first one's kernels, and the test fails if either does not work.
"""

import inspect
import os
import threading
import zlib
from collections import deque

import pytest

from qcc.compiler import separate, workers
from qcc.compiler.recipe import Recipe
from qcc.runtime import cache

ONE_IN = 10


def pytest_configure(config):
    config.addinivalue_line("markers", "user_defaults: runs with the cache and the workers on")
    config.addinivalue_line("markers", "uncached: is never chosen for user_defaults")
    os.environ["QCC_CACHE_MB"] = "0"  # so that a test compiles, and never touches the user's cache
    os.environ["QCC_COMPILE_PROCESSES"] = "1"  # pytest's own workers fill the cores


def pytest_itemcollected(item):
    """Chooses by the test's name, so that a failure repeats when the test is run alone."""
    # The cache cannot know that a test has patched the compiler.
    patches = "monkeypatch" in inspect.signature(item.function).parameters
    is_eligible = not patches and not item.get_closest_marker("uncached")
    if is_eligible and zlib.crc32(item.nodeid.encode()) % ONE_IN == 0:
        item.add_marker(pytest.mark.user_defaults)


@pytest.fixture(autouse=True)
def user_defaults(request, tmp_path_factory):
    # A patch of its own, since a test may call `monkeypatch.undo()`.
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("user_defaults"):
            patch.setenv("QCC_COMPILE_PROCESSES", "2")
            _use_a_worker_once(patch)
            if not cache.capacity():  # or the test's package has set up a cache
                patch.setenv("QCC_CACHE_MB", "")  # the default
                patch.setenv("QCC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
                _read_programs_back(patch, cache.folder())
        yield


def _read_programs_back(patch, folder):
    executable = Recipe.executable

    def from_the_cache(recipe, memory=None):
        compiled = executable(recipe, memory)
        if recipe.source is None or cache.folder() != folder or not cache.capacity():
            return compiled
        # This copy's code can only come from the cache.
        return executable(_WithoutCompiler.copy_of(recipe), None if memory is None else {})

    patch.setattr(Recipe, "executable", from_the_cache)


class _WithoutCompiler(Recipe):
    @classmethod
    def copy_of(cls, recipe):
        return cls(recipe.module, recipe.target, recipe.schedule, recipe.source)

    def _compile(self):
        pytest.fail("the cache missed a program that it had just been given")


def _use_a_worker_once(patch):
    """Only once, since a worker is slow to start. Later compiles start one if they are large."""
    run = workers.Workers.run

    def first_run(helpers, jobs):
        if not any(isinstance(job, separate.Job) for job in jobs):
            return run(helpers, jobs)
        patch.setattr(workers.Workers, "run", run)
        return _run_in_a_worker(jobs)

    patch.setattr(workers.Workers, "run", first_run)


def _run_in_a_worker(jobs):
    results = {}
    with workers.Workers(1, "qcc.compiler.separate") as helpers:
        (process,) = helpers._processes
        workers._feed(process, threading.Lock(), cache.key(), deque(enumerate(jobs)), results)
    if len(results) < len(jobs):
        jobs[len(results)]()  # a refusal ends the worker, and is raised again here
        pytest.fail("a worker failed at a job that this process can do")
    return list(results.values())
