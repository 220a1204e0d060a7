"""What a second start of a model finds in the cache, and what it must not."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

import gguf
import numpy as np
import pytest

import qcc
from qcc import llm
from qcc.llm import step_source
from qcc.runtime import cache
from qcc.support import stamps
from tests.support import checkpoints as made

SHARED_MEMORY = pytest.param(
    "/dev/shm", marks=pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="no tmpfs")
)


def logits(model):
    return model.session().feed([5, 6])


@pytest.fixture(params=[None, SHARED_MEMORY], ids=["disk", "memory"])
def place(request):
    with tempfile.TemporaryDirectory(dir=request.param) as folder:
        yield Path(folder)


def test_each_edit_through_one_map_is_seen(place, file, model):
    path = shutil.copy(file, place)
    norm = next(t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "output_norm.weight")
    for gain in 2, 4, 8:
        norm.data[...] *= 2
        edited = llm.load(path)
        np.testing.assert_allclose(logits(edited), gain * logits(model), rtol=1e-6)
    norm.data[...] *= 2
    with pytest.raises(qcc.Error, match="changed since it was loaded"):
        edited.program.save(place / "step.qcc")


def test_a_stamp_changes_with_each_write_and_only_then(place, random):
    (path := place / "data").write_bytes(bytes(2**20))
    data, seen = np.memmap(path, mode="r+"), set()
    for value, at in enumerate([77777, 77777, *random.integers(2**20, size=4)], 1):
        data[at] = value
        seen |= {stamps.MappedFile(path).stamp for _ in range(2)}
        assert len(seen) == value


@pytest.fixture
def traces(monkeypatch):
    """Has a weak reference to one matrix for each time that a checkpoint's tensors are read."""
    seen, read = [], step_source.with_weights

    def weights(*given):
        found = read(*given)
        seen.append(weakref.ref(found.blocks[0].project.q.weight.tensors[0]))
        return found

    monkeypatch.setattr(step_source, "with_weights", weights)
    return seen


def test_a_second_start_reads_no_tensor(file, model, traces, tmp_path):
    path = shutil.copy(file, tmp_path)
    first, second = llm.load(path), llm.load(path)
    assert len(traces) == 1 and traces[0]() is None
    np.testing.assert_array_equal(logits(first), logits(second))


def test_weights_that_are_not_cached_are_reported(file, model, traces, tmp_path, monkeypatch):
    path = shutil.copy(file, tmp_path)
    monkeypatch.setattr(cache, "_SMALLEST_MAPPED", 1)
    monkeypatch.setattr(cache, "_disk_room", lambda: -(2**40))
    with pytest.warns(RuntimeWarning, match="packed again at each start.*too little room") as said:
        uncached = llm.load(path)
    assert len(said) == 1 and said[0].filename == __file__ and traces[0]() is None
    np.testing.assert_array_equal(logits(uncached), logits(model))


@pytest.mark.slow
def test_a_limit_that_is_too_small_is_named(config, tmp_path, monkeypatch):
    config = config | {"vocab_size": 2400}
    folder = made.write_folder(tmp_path / "m", config, dict(made.random_tensors(config)))
    monkeypatch.setenv("QCC_CACHE_DIR", str(shutil.copytree(cache.folder(), tmp_path / "cache")))
    monkeypatch.setenv("QCC_CACHE_MB", "1")
    with pytest.warns(RuntimeWarning, match="QCC_CACHE_MB is 1; unset it"):
        llm.load(folder)
    assert sum(size for _, size in cache.entries()) <= 2**20


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="it reads /proc")
def test_a_sessions_cache_takes_memory_only_as_it_fills(config, tensors, tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    config = config | {"max_position_embeddings": 2**17}
    model = llm.load(made.write_gguf(tmp_path / "m.gguf", config, tensors, "Q4_0"), context=2**17)
    logits(model)
    before, session = resident(), model.session()
    session.feed([5, 6])
    assert resident() - before < 2**21
