"""Atomics, the order of blocks, and dependent launches: on Triton's PTX, and on a few lines."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from qcc.simulator import Fault, Memory, Module
from tests.simulator.ptx.harness import run, upload
from tests.simulator.test_hopper_peers import assert_holds, without

X = np.random.default_rng(0).integers(0, 1000, 512, "i4")


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("triton")
    subprocess.run(
        [sys.executable, Path(__file__).parent / "ptx/triton_atomics.py", folder], check=True
    )

    def launch(name, memory, *addresses, edit=str, **options):
        module = Module(edit((folder / f"{name}.ptx").read_text()))
        module.launch(name, 4, 128, 4096, [*addresses, 0, 0], memory, **options)

    return launch


@pytest.mark.slow
def test_tritons_histogram(triton):
    memory = Memory()
    x, bins, sums = (upload(memory, a) for a in (X, np.zeros(9, "i4"), np.zeros(8, "f4")))
    triton("histogram", memory, x, bins, sums)
    assert_holds(memory, bins, np.int32([*np.bincount(X % 8), X.max()]))
    assert_holds(memory, sums, np.bincount(X % 8, X).astype("f4"))


def _total(triton, **options):
    memory = Memory()
    x, parts, counter = upload(memory, X), memory.allocate(2048), upload(memory, np.int32([0]))
    triton("total", memory, x, parts, counter, **options)
    assert_holds(memory, x, X.reshape(4, -1).sum(0, "i4"))


@pytest.mark.slow
def test_tritons_last_block_sees_the_others_in_any_order(triton):
    for order in itertools.permutations(range(4)):
        _total(triton, order=order)


@pytest.mark.slow
@pytest.mark.parametrize("weaker", ["relaxed", "acquire", "release"])
def test_it_needs_both_a_release_and_an_acquire(weaker, triton):
    with pytest.raises(Fault, match="another block's write"):
        _total(triton, edit=lambda ptx: ptx.replace("acq_rel", weaker))


@pytest.mark.slow
def test_it_needs_its_barrier(triton):
    with pytest.raises(Fault, match=r"another block's write|shared race"):
        _total(triton, edit=without(r"bar.sync"))


def _chain(triton, edit=str):
    memory = Memory()
    x, weights, y, z = upload(memory, X), upload(memory, X), *map(memory.allocate, [2048] * 2)
    triton("scale", memory, x, weights, y)
    triton("scale", memory, y, weights, z, dependent=True, edit=edit)
    assert_holds(memory, z, X**3)


@pytest.mark.slow
def test_tritons_dependent_launch(triton):
    _chain(triton)
    with pytest.raises(Fault, match=r"a read before griddepcontrol\.wait"):
        _chain(triton, without("griddepcontrol.wait"))
    with pytest.raises(Fault, match="non-coherent cache"):
        _chain(triton, lambda ptx: ptx.replace("ld.global", "ld.global.nc"))


@pytest.mark.parametrize(
    ("operation", "olds", "last"),
    [
        ("inc.u32 %r1, [%d1], 2", [0, 1, 2, 0], 1),
        ("dec.u32 %r1, [%d1], 2", [0, 2, 1, 0], 2),
        ("exch.b32 %r1, [%d1], %t", [0, 3, 2, 1], 0),
        ("cas.b32 %r1, [%d1], 0, %t", [0, 3, 3, 3], 3),
        ("min.s32 %r1, [%d1], -5", [0, -5, -5, -5], -5),
        ("min.u32 %r1, [%d1], -5", [0, 0, 0, 0], 0),
        ("xor.b32 %r1, [%d1], %t", [0, 3, 1, 0], 0),
    ],
)
def test_each_thread_takes_its_turn(operation, olds, last):
    body = f"""ld.param.u64 %d1, [input]; atom.global.{operation}; bar.sync 0;
        ld.global.u32 %r2, [%d1]; st.global.v2.u32 [%b], {{%r1, %r2}};"""
    output = run(body, np.zeros((4, 4), "i4"))[0]
    assert output[::-1, 0].tolist() == olds and set(output[:, 1]) == {last}


def test_shared_atomics_race_only_with_plain_writes():
    start = "setp.eq.u32 %p1, %t, 0; @%p1 st.shared.u32 [%pool], 0;"
    rest = """red.shared.add.u32 [%pool], %t; bar.sync 0;
        ld.shared.u32 %r1, [%pool]; st.global.u32 [%b], %r1;"""
    assert set(run(f"{start} bar.sync 0; {rest}")[0][:, 0]) == {sum(range(64))}
    with pytest.raises(Fault, match="read after a write"):
        run(f"{start} {rest}")


def test_a_block_may_not_read_what_another_writes():
    body = """mov.u32 %r1, %ctaid.x; ld.param.u64 %d1, [input]; mad.wide.u32 %d2, %r1, 4, %d1;
        st.global.u32 [%d2], 7; ld.global.v2.u32 {%r2, %r3}, [%d1];"""
    with pytest.raises(Fault, match="another block's write"):
        run(body, np.zeros((1, 4), "i4"), grid=2)
