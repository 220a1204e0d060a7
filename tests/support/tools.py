"""Compilers and emulators. CI has them all; elsewhere a test that lacks one is skipped."""

import os
import shutil
import subprocess

import pytest


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            (pytest.fail if os.environ.get("QCC_NEED_TOOLS") else pytest.skip)(f"needs {program}")


def shell(*command):
    if not str(command[0]).startswith("."):
        need(command[0])
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command}: status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout
