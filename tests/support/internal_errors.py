"""A pytest plugin that fails any test in which qcc makes an `InternalError`, even if it is caught.

Without it, `pytest.raises(qcc.Error)` and the command's `main` would take a bug for a refusal.
"""

import traceback

import pytest

from qcc.support.errors import InternalError


def pytest_configure(config):
    config.addinivalue_line("markers", "provokes_internal_error: the test plants a bug in qcc")


@pytest.fixture(autouse=True)
def no_internal_errors(request):
    made = []

    def note(error, *arguments):
        RuntimeError.__init__(error, *arguments)
        made.append(error)

    # A patch of its own, since a test may call `monkeypatch.undo()`.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InternalError, "__init__", note)
        yield
    if made and not request.node.get_closest_marker("provokes_internal_error"):
        pytest.fail("".join(traceback.format_exception(made[0])), pytrace=False)
