"""The rotating sample of models, and the floors of ONNX's and PyTorch's cases."""

import zlib

from tests.support import sample
from tests.support.floors import ONNX_NODES
from tests.support.tools import shell


def test_the_key_is_the_variable_or_the_commit_or_a_digest(here, monkeypatch):
    monkeypatch.delenv(sample.VARIABLE)
    keys = [sample.key(here)]
    shell("git", "init", "--quiet")
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for _ in range(2):
        shell("git", *author, "commit", "--allow-empty", "--no-gpg-sign", "-m", "empty")
        keys.append(sample.key(here))
    assert len(set(keys)) == 3 and shell("git", "rev-parse", "HEAD").startswith(keys[-1])
    monkeypatch.setenv(sample.VARIABLE, "chosen")
    assert sample.key(here) == "chosen"


def test_samples_have_one_size_and_together_meet_every_case():
    samples = [sample.spread(86, 5, zlib.crc32(b"%d" % commit)) for commit in range(200)]
    assert {len(positions) for positions in samples} == {5}
    assert set().union(*samples) == set(range(86))


def test_one_lost_case_is_a_shortfall_whatever_is_gained():
    counts = ONNX_NODES.read()
    assert ONNX_NODES.shortfalls(counts) == []
    counts["Add"]["pass"] -= 1
    counts["Cast"]["pass"] += 5
    (shortfall,) = ONNX_NODES.shortfalls(counts)
    assert shortfall.startswith("Add, pass")
