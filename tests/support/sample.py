"""Chooses which cases of a sweep are quick."""

import os
import subprocess
from pathlib import Path

from qcc.runtime import cache

VARIABLE = "QCC_TEST_SAMPLE"
ROOT = Path(__file__).parents[2]


def key(root=ROOT):
    """Returns what a rotating sweep is sampled by: the variable if it is set, or the commit, or
    outside a git checkout a digest of qcc's source."""
    if chosen := os.environ.get(VARIABLE):
        return chosen
    git = subprocess.run("git rev-parse HEAD", shell=True, cwd=root, capture_output=True, text=True)
    return (cache.key() if git.returncode else git.stdout)[:12]


def spread(length, count, turn):
    """Returns evenly spaced positions, since neighbours in a sweep tend to be alike."""
    return {(turn + n * length // count) % length for n in range(count)}
