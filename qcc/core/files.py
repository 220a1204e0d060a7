"""Reading and writing users' files, with errors that name the file."""

import os
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from qcc.core.errors import Error, FileProblem, InvalidType, InvalidValue, MissingFile

PathLike = str | os.PathLike[str]


def as_path(value: object, what: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InvalidType(f"{what} must be a path, got {type(value).__name__}")
    return Path(value)  # pyright: ignore[reportUnknownArgumentType]


@contextmanager
def accessing(path: Path) -> Generator[None]:
    """Report the system's errors as qcc's."""
    try:
        yield
    except Error:
        raise
    except FileNotFoundError:
        raise MissingFile(f"{path}: no such file or folder") from None
    except OSError as error:
        raise FileProblem(f"{path}: {error.strerror or error}") from None


def read_text(path: Path) -> str:
    with accessing(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidValue(f"{path}: not UTF-8 text") from None


def write(path: Path, content: str | bytes | bytearray | memoryview) -> None:
    """Replace the file as a whole, or leave it as it was."""
    data = content.encode() if isinstance(content, str) else content
    with accessing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".qcc-") as folder:
            draft = Path(folder, "draft")
            draft.write_bytes(data)
            draft.replace(path)
