"""Saved files, pickles and the cache."""

import dataclasses
import errno
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import qcc
from qcc import tile
from qcc.api import saving
from qcc.cli import main
from qcc.compiler.recipe import Recipe
from qcc.runtime import cache, container
from qcc.support import files, migrations
from qcc.targets import host
from qcc.targets.target import Caches
from tests.formats.make import W
from tests.support.data import assert_same_bits, product
from tests.support.machines import compiled
from tests.support.transformer import Builder

pytestmark = pytest.mark.usefixtures("here")

X, SHIFT = (np.arange(36) - 18).astype(np.int8).reshape(3, 12), np.arange(3, dtype=np.int32)
SPECS = qcc.Spec(("m", 12), "int8"), qcc.Spec(("m",), "int32")
EXPECTED = np.maximum(product(X, W) + SHIFT[:, None], 0)
FIXTURES = sorted((Path(__file__).parents[1] / "formats").glob("*.qcc"))


def layer(x, shift):
    return qcc.relu(x @ W + shift[:, None])


def python(code):
    return subprocess.Popen([sys.executable, "-c", f"import sys, numpy as np, qcc\n{code}"])


@pytest.mark.parametrize("target", ["host", "sm_80"])
def test_a_loaded_program_is_whole(target):
    program = compiled(layer, *SPECS, target=target, threads=3)
    program.save("a.qcc")
    loaded = qcc.load("a.qcc")
    loaded.save("a.qcc")  # over the file that it has mapped
    for copy in (loaded, qcc.load("a.qcc"), pickle.loads(pickle.dumps(loaded))):
        assert_same_bits(copy(X, shift=SHIFT), EXPECTED)
        assert (repr(copy), copy.threads, copy.ir()) == (repr(program), 3, program.ir())
        assert copy.workspace_size(m=77) == program.workspace_size(m=77)
    assert loaded.assembly == program.assembly
    assert_same_bits(qcc.compile("a.qcc", target="generic")(X, SHIFT), EXPECTED)
    assert_same_bits(qcc.evaluate("a.qcc", X, SHIFT), EXPECTED)


def test_requirements_and_updates_are_saved():
    def kernel(x, y):
        tile.copy_out(tile.copy_in(x, [0], [3]) + 1, y, [0])

    out, spec = np.zeros(3, np.int32), qcc.Spec("n", "int32")
    pickle.loads(pickle.dumps(tile.jit(kernel).compile(spec, spec)))(SHIFT, out)
    assert out.tolist() == [1, 2, 3]
    with pytest.raises(qcc.Error, match="index 5 needs"):
        pickle.loads(pickle.dumps(qcc.compile(lambda x: x[5] + x[1::2], spec)))(SHIFT)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_every_released_format_opens(path):
    executable = saving.read(path).executable
    if executable.on_gpu or not host.missing_from_cpu(executable.triple, ()):
        assert_same_bits(qcc.load(path, simulate=executable.on_gpu)(X, SHIFT), EXPECTED)
    assert_same_bits(qcc.compile(path, target="host")(X, SHIFT), EXPECTED)
    assert any(other.name.startswith(f"{container.VERSION}-") for other in FIXTURES)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES[0].parent.glob("*.pickle")), ids=lambda path: path.name
)
def test_released_pickles_open_in_a_process_that_has_not_imported_qcc(path):
    code = f"""import pickle, sys
objects = pickle.load(open({str(path)!r}, "rb"))
pickle.dump(objects, open("again.pickle", "wb"))"""
    subprocess.run([sys.executable, "-c", code], check=True)
    objects = pickle.loads(Path("again.pickle").read_bytes())
    assert objects["specs"] == SPECS and isinstance(objects["error"], qcc.Error)
    assert objects["schedule"] == qcc.Schedule({"kernel0": {"wide": {"group": 2}}})
    objects["program"].save("a.qcc")
    assert_same_bits(qcc.compile("a.qcc", target="host")(X, SHIFT), EXPECTED)
    if host.HOST_TRIPLE.startswith("x86_64-unknown-linux"):
        assert_same_bits(objects["program"](X, SHIFT), EXPECTED)


def test_loading_imports_no_compiler_and_maps_the_weights():
    qcc.compile(layer, *SPECS).save("a.qcc")
    code = """
program = qcc.load("a.qcc")
program(np.ones((2, 12), "i1"), np.ones(2, "i4")), program.ir()
assert "xdsl" not in sys.modules and "a.qcc" in open("/proc/self/maps").read()"""
    assert python(code).wait() == 0


@pytest.mark.parametrize("graph", sorted(FIXTURES[0].parent.glob("*-graph")), ids=lambda p: p.name)
def test_stored_graphs_and_schedules_still_open(graph):
    schedule = graph.with_name(graph.name.replace("graph", "schedule.json"))
    program = qcc.compile(graph / "layer.mlir", target="generic", schedule=schedule)
    assert "group = 2" in program.ir("schedule")
    assert_same_bits(program(X, SHIFT), EXPECTED)


def test_damage_is_refused(random):
    good = FIXTURES[0].read_bytes()
    cases = [
        (b"", "empty"), (good[:5], "truncated"), (good[:-1], "truncated"), (good + b"0", "altered"),
        (b"\x7fELF" + good[4:], "not a saved qcc"), (good[:8] + b"\x63" + good[9:], "newer"),
        (b"".join(container.Container({}, []).pieces()), "describes no program"),
    ]  # fmt: skip
    for at in [*range(32), *random.integers(len(good), size=40)]:
        cases.append((good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :], ""))
    for content, message in cases:
        Path("bad.qcc").write_bytes(content)
        with pytest.raises(qcc.Error, match=f"bad.qcc: .*{message}"):
            qcc.load("bad.qcc")


def test_a_file_for_another_machine_names_what_is_missing(monkeypatch):
    monkeypatch.setattr(host, "features", frozenset)
    monkeypatch.setattr(host, "gpu_capability", lambda: None)
    for target, message in [
        ("avx2", "avx2|x86"),
        ("neon-dot", "dotprod|aarch64"),
        ("sm_80", "GPU"),
    ]:
        qcc.compile(lambda x: x + 1, X, target=target).save("a.qcc")
        with pytest.raises(qcc.Error, match=f"lacks .*({message})"):
            qcc.load("a.qcc")


def test_a_saved_program_remembers_what_its_machine_was_like(monkeypatch):
    with monkeypatch.context() as zen_4:
        zen_4.setattr(host, "features", lambda: {"sse4a"})
        target = host.fitted(qcc.targets.find("avx512-vnni"), Caches(follows_streams=True))
    w = np.ones((384, 1536), np.int8)
    program = qcc.compile(
        lambda x: qcc.gelu((x @ w).astype("f4")), qcc.Spec(("m", 384), "i1"), target=target
    )
    loaded = pickle.loads(pickle.dumps(program))
    assert "overlap" in loaded.ir("schedule")
    assert loaded.assembly == program.assembly
    assert loaded._recipe.target == target


@pytest.fixture
def misses(monkeypatch, here):
    """Turns the cache on, and lists the compiles that it does not save."""
    qcc.compile(lambda x: x, X)(X)  # links the runtime, whose own entries would count
    monkeypatch.setenv("QCC_CACHE_DIR", str(here / "cache"))
    monkeypatch.delenv("QCC_CACHE_MB")
    seen, make = [], Recipe._compile
    monkeypatch.setattr(Recipe, "_compile", lambda self: seen.append(self) or make(self))
    return seen


def check(function=layer, target="generic", **options):
    program = qcc.compile(function, *SPECS, target=target, threads=1, **options)
    assert_same_bits(program(X, SHIFT), qcc.evaluate(function, X, SHIFT))


def test_the_key_has_all_that_matters(misses, monkeypatch):
    def using(w, start=0, order="C"):
        return lambda x, shift: (x @ np.array(w, order=order))[:, start::2] * -0.0

    schedule = qcc.Schedule({"*": {"wide": {"group": 2}}})
    tiny_caches = dataclasses.replace(qcc.targets.find("generic"), caches=Caches(8192))
    cases = [
        {}, {"schedule": schedule}, {"target": tiny_caches},
        *({"function": using(*a)} for a in [(W,), (-W,), (W, 1), (W, 0, "F"), (W.view("u1"),)]),
        {"function": lambda x, shift: x * 0.0}, {"function": lambda x, shift: x * -0.0},
    ]  # fmt: skip
    for case in cases * 2:
        check(**case)
    assert len(misses) == len(cases) - 1  # -W is only packed
    monkeypatch.setattr(cache, "_compiler", lambda: "edited")
    check()
    assert len(misses) == len(cases)


def test_bad_entries_are_misses(misses):
    check()
    check(lambda x, shift: x)
    other, entry = (path for path, _ in cache.entries() if path.suffix == ".entry")
    assert (entry.stat().st_mode & 0o777, entry.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    spoilers = [
        lambda: os.truncate(entry, 900),
        lambda: entry.write_bytes(other.read_bytes()),
        lambda: entry.chmod(0o666),
    ]
    for count, spoil in enumerate(spoilers, 3):
        spoil()
        check(), check()
        assert len(misses) == count


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES])
@pytest.mark.sweep("number")
def test_a_cache_that_cannot_be_written_is_no_error(number, misses, monkeypatch):
    def fail(path, content):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(files, "fill", fail)
    check()
    assert not list(cache.folder().iterdir())
    monkeypatch.setenv("QCC_CACHE_DIR", f"{__file__}/cache")
    check()


def test_the_cache_is_bounded_and_can_be_cleared(misses, monkeypatch, capsys):
    monkeypatch.setenv("QCC_CACHE_MB", "1")
    for n in range(5):
        qcc.compile(lambda x, n=n: x + np.full(300_000, n, np.int8), np.int8(1), threads=1)
    assert sorted(path.suffix for path, _ in cache.entries()) == [".entry", *[".weights"] * 3]
    (cache.folder() / "notes.txt").write_text("mine")
    assert main(["cache", "clear"]) == 0 and "0 entries" in capsys.readouterr().out
    assert [path.name for path in cache.folder().iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_processes_share_an_empty_cache_and_a_hit_imports_no_compiler(misses):
    code = "assert qcc.compile(lambda x: x + np.arange(99), np.int64(0))(np.int64(1))[-1] == 99"
    assert [process.wait() for process in [python(code) for _ in range(8)]] == [0] * 8
    assert python(f"{code}\nassert 'xdsl' not in sys.modules").wait() == 0


def test_nothing_that_is_shipped_names_the_authors_folders(here):
    (folder := here / "private_folder").mkdir()
    code = "def f(x, ids): return x[5:9] * 2, x[ids] @ x[:3]"
    exec(compile(code, str(folder / "f.py"), "exec"), names := {})
    traced = qcc.compile(names["f"], qcc.Spec("n", "f4"), qcc.Spec(3, "i8"))
    b = Builder()
    onnx.save(b.model(b.Gather(b.input("x", "f4", ["n"]), np.int64(4))), folder / "m.onnx")
    (folder / "f.mlir").write_text(traced.ir())
    sources = {"f.py": traced, **{n: qcc.compile(folder / n) for n in ("m.onnx", "f.mlir")}}
    for name, program in sources.items():
        program.save("a.qcc")
        program.export("a.o")
        stored = [pickle.dumps(program), *(Path(f"a.{e}").read_bytes() for e in ("qcc", "o", "h"))]
        assert not any(b"private_folder" in data for data in stored)
        assert name.encode() in stored[0]


def test_an_old_files_folders_are_dropped_when_it_is_saved_again():
    source = {"origins": [None, ["/home/a/f.py", 3], ["C:\\b\\m.onnx: node '/x/Add'", 0]]}
    table = {"source": source, "triple": "x86_64", "checks": []}
    origins = migrations.program_table(table, 2)["source"]["origins"]
    assert origins == [None, ("f.py", 3), ("m.onnx: node '/x/Add'", 0)]


@pytest.mark.parametrize("rows", [12, 2**17])
def test_a_file_that_is_written_into_never_gives_other_numbers(rows):
    def saved(number, path):
        table = np.full((rows, 10), number, "f4")
        qcc.compile(lambda i: qcc.take(table, i, 0), np.int64(0)).save(path)

    saved(1, "a.qcc"), saved(2, "b.qcc")
    program = qcc.load("a.qcc")
    assert program(5).tolist() == [1] * 10
    shutil.copyfile("b.qcc", "a.qcc")
    uses = [lambda: program.save("c.qcc"), program.explain]
    if rows == 12:
        assert program(5).tolist() == [1] * 10
    for use in uses if rows == 12 else [*uses, lambda: program(5), lambda: program.call_flat([5])]:
        with pytest.raises(qcc.Error, match=r"a\.qcc: it has changed since it was loaded"):
            use()
