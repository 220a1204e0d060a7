import numpy as np
import pytest

import qcc

W = np.full((64, 64), 127, np.int8)


def compiled(kernels):
    spec = qcc.Spec(("m", 64), "int8")
    return qcc.compile(lambda x: x @ W, spec, target="avx2", schedule=qcc.Schedule(kernels))


def test_what_is_given_is_carried_out_and_the_rest_chosen():
    program = compiled({"kernel0": {"wide": {"tile": (3, 24, 2)}}})
    assert "tile = [3, 24, 2]" in program.ir("schedule")
    assert "!tile.tile<3x24xi32, L0C>" in program.ir("tile")
    assert "tile = [5, 16, 2]" in compiled({"*": {"wide": {"block": (10, 16, 6)}}}).ir("schedule")


def test_a_schedule_survives_its_file(tmp_path):
    schedule = qcc.Schedule({"kernel0": {"small": {"max_rows": 3, "epilogue": None}}})
    schedule.save(tmp_path / "s.json")
    assert qcc.Schedule.load(tmp_path / "s.json") == schedule
    spec = qcc.Spec(("m", 64), "int8")
    program = qcc.compile(lambda x: x @ W, spec, target="avx2", schedule=tmp_path / "s.json")
    assert "max_rows = 3" in program.ir("pack")


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ({"kernel9": {"wide": {}}}, "no kernel 'kernel9'; kernels are kernel0_lhs, kernel0"),
        ({"kernel0": {"huge": {}}}, "unknown variant 'huge'"),
        ({"kernel0": {"wide": {"tiles": 1}}}, "unknown option 'tiles'"),
        ({"kernel0": {"wide": {"tile": (0, 8, 2)}}}, "tile must be"),
        ({"kernel0": {"wide": {"tile": (4, 8)}}}, "3 sizes"),
        ({"kernel0": {"wide": {"tile": (4, 12, 2)}}}, "multiple of the atom"),
        ({"kernel0": {"wide": {"tile": (4, 8, 2), "block": (6, 8, 2)}}}, "multiple of tile"),
        ({"kernel0": {"wide": {"tile": (4096, 4096, 2)}}}, "unrolls into more than"),
        ({"kernel0": {"wide": {"block": (6 * 2**20, 16, 4)}}}, "bytes of scratch"),
        ({"kernel0": {"wide": {"epilogue": (4, 16)}}}, "epilogue must divide"),
        ({"kernel0": {"wide": {"atom": "sdot"}}}, "no atom 'sdot'"),
        ({"kernel0": {"wide": {"stages": 3}}}, "stages is not an option on a CPU"),
        ({"kernel0_lhs": {"wide": {"prefetch": 3}}}, "prefetch needs a contraction"),
    ],
)
def test_an_illegal_schedule_is_refused(kernels, message):
    with pytest.raises(qcc.Error, match=message):
        compiled(kernels)


@pytest.mark.parametrize("content", ["", "[]", '{"version": 99}', '{"version": 1, "kernel": {}}'])
def test_a_bad_file_is_refused(content, tmp_path):
    (tmp_path / "s.json").write_text(content)
    with pytest.raises(qcc.Error, match=r"s\.json: not a valid schedule"):
        qcc.Schedule.load(tmp_path / "s.json")
