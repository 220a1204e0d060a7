"""A program as a `.qcc` file: its executable, and the recipe that it was compiled from."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qcc.compiler.recipe import Recipe
from qcc.runtime.container import Container
from qcc.runtime.executable import Executable
from qcc.support import files
from qcc.support.errors import InvalidFile
from qcc.targets import host


@dataclass(frozen=True)
class Saved:
    executable: Executable
    recipe: Recipe
    threads: int | None
    simulate: bool

    def pieces(self) -> list[files.Bytes]:
        code, source = self.executable.stored(), self.recipe.checked().stored()
        options = {"threads": self.threads, "simulate": self.simulate, "source": source.table}
        return Container(code.table | options, [*code.blobs, *source.blobs]).pieces()


def read(path: Path) -> Saved:
    host.check_system()
    with files.accessing(path), path.open("rb") as file, _naming(str(path)):
        return _restored(Container.mapped(file), str(path))


def parse(data: bytes) -> Saved:
    host.check_system()
    with _naming("a pickled program"):
        return _restored(Container.of(np.frombuffer(data, np.uint8)), "<pickle>")


def _restored(container: Container, name: str) -> Saved:
    executable, table = Executable.restored(container), container.table
    source = Container(table["source"], container.blobs[executable.blob_count :])
    return Saved(executable, Recipe.restored(source, name), table["threads"], table["simulate"])


@contextmanager
def _naming(name: str) -> Generator[None]:
    try:
        yield
    except InvalidFile as error:
        raise InvalidFile(f"{name}: {error}") from None
    except (LookupError, TypeError) as error:
        raise InvalidFile(f"{name}: its table describes no program: {error!r}") from None
