"""Every refusal is a `qcc.Error`, and also the built-in that a Python user would catch."""

from collections.abc import Generator
from contextlib import contextmanager


class Error(Exception):
    """Base class of everything that qcc refuses."""


class InvalidValue(Error, ValueError):
    """A shape, size, option or value is wrong."""


class InvalidType(Error, TypeError):
    """A dtype, or the kind of an argument, is wrong."""


class InvalidIndex(InvalidValue, IndexError):
    """A subscript or an axis is out of range."""


class PastContext(InvalidValue):
    """A language model is given more tokens than its context holds."""


class Contradiction(InvalidValue):
    """A condition on sizes that no call can meet."""


class InvalidAttribute(InvalidType, AttributeError):
    """A traced tensor was asked for something that only a real array has."""


class InvalidIR(InvalidValue):
    """IR does not parse, does not verify, or is not what a pass expects."""


class InvalidSchedule(InvalidValue):
    """A schedule's entry for one kernel cannot be carried out."""

    kernel = ""
    """The label of that kernel."""

    @staticmethod
    def of(kernel: str, problem: str) -> "InvalidSchedule":
        error = InvalidSchedule(problem)
        error.kernel = kernel
        return error


class InvalidFile(InvalidValue):
    """A saved program or a model is damaged, or is something else."""


class MissingFile(Error, FileNotFoundError):
    """A file that the user named is not there."""


class FileProblem(Error, OSError):
    """A file cannot be read or written."""


class Unavailable(Error, RuntimeError):
    """This machine cannot run the program."""


class MissingExtra(Unavailable, ImportError):
    """An optional package is not installed."""


class InvalidTile(InvalidValue, RuntimeError):
    """A tile's rank, shape, dtype or location does not suit what is done with it."""


class OutOfMemory(Error, MemoryError):
    """A result or a workspace does not fit."""


class SimulatedFault(Error, RuntimeError):
    """The simulator found invalid PTX, or behaviour that is undefined on a GPU."""


class Mismatch(Error, ArithmeticError):
    """Compiled code disagrees with the evaluator."""


class InternalError(Error, RuntimeError):
    """qcc has a bug. Unlike the other errors, this one does not mean that the input is wrong."""

    @staticmethod
    def of(step: str, problem: str) -> "InternalError":
        return InternalError(
            f"internal error in {step}: {problem}\n"
            "This is a bug in qcc. Please report it, and attach this message, the output of "
            "`qcc --version`, the target and any schedule, and the source: the function with its "
            "input shapes, the model, or the .mlir file with its `constants` folder."
        )


@contextmanager
def prefixed(where: str) -> Generator[None]:
    """Says in a refusal what it is about, unless that is empty."""
    try:
        yield
    except Error as error:
        error.args = (f"{where}: {error}",) if where else error.args
        raise


@contextmanager
def reporting_bugs(step: str) -> Generator[None]:
    """Turns an unexpected exception into an `InternalError`. No user's code may run inside."""
    try:
        yield
    except (Error, MemoryError, Warning):  # which the user may have made an exception
        raise
    except RecursionError as error:
        raise InvalidValue(f"the program is nested too deeply for {step}") from error
    except Exception as error:
        raise InternalError.of(step, f"{type(error).__name__}: {error}") from error
