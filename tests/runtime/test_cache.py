"""The cache's limits, and its large entries. Here a model is a few megabytes."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from qcc.runtime import cache, container
from qcc.runtime.container import Container
from qcc.support import stamps

MB = 2**20


@pytest.fixture(autouse=True)
def small_scale(monkeypatch, tmp_path):
    monkeypatch.setenv("QCC_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("QCC_CACHE_MB")
    monkeypatch.setattr(cache, "_DEFAULT_MEGABYTES", 1)
    for name in "_SMALLEST_MODEL", "_SMALLEST_SEALED":
        monkeypatch.setattr(cache, name, MB)


def keep(name, megabytes=2):
    blob = np.full(megabytes * MB, ord(name), np.uint8)
    cache.keep(cache.key(name), Container({}, [blob]), cache.WEIGHTS)


def find(name):
    return cache.find(cache.key(name), cache.WEIGHTS)


def kept():
    """Returns the entries' names, most recently used first."""
    names = {cache.key(name): name for name in "abcdef"}
    return "".join(names[path.stem] for path, _ in cache.entries())


def test_the_last_few_models_are_kept_beyond_the_default_limit():
    for name in "abcd":
        keep(name)
    assert find("a").blobs[0][-1] == ord("a") and kept() == "adcb"
    keep("e")
    assert kept() == "eadc"


def test_a_limit_that_is_given_holds_for_models_too(monkeypatch):
    monkeypatch.setenv("QCC_CACHE_MB", "5")
    for name in "abc":
        keep(name)
    keep("d", 6)
    assert kept() == "cb" and "raise it to 7" in cache.obstacle(6 * MB)


def test_a_tenth_of_the_disk_stays_free(monkeypatch):
    def usage(_):
        return SimpleNamespace(total=20 * MB, free=9 * MB - sum(n for _, n in cache.entries()))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for name in "abcd":
        keep(name)
    assert kept() == "dcb"
    keep("e", 8)
    assert kept() == "dcb" and "too little room; free 2 MB" in cache.obstacle(8 * MB)
    keep("f", 4)
    assert kept() == "fd"


def test_a_large_entry_is_read_only_after_something_writes_to_it(monkeypatch):
    keep("a")
    ((path, _),) = cache.entries()
    with path.open("rb") as file:
        if not stamps.times_follow_writes(file):
            pytest.skip("the temporary folder is in memory")
    reads, checksum = [], container._checksum
    monkeypatch.setattr(container, "_checksum", lambda data: reads.append(1) or checksum(data))
    assert find("a") and find("a") and not reads
    data = np.memmap(path, mode="r+")
    data[MB] = ord("a")
    assert find("a") and find("a") and len(reads) == 1
    data[MB] = 0
    assert not find("a")
    os.truncate(path, MB + 1)
    assert not find("a")
