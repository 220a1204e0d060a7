"""A program as a `.qcc` file: its executable, and the recipe that it was compiled from."""

import os
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qcc.compiler.recipe import Recipe
from qcc.frontend.graph import SMALLEST_MAPPED
from qcc.runtime.container import Container
from qcc.runtime.executable import Executable
from qcc.support import files
from qcc.support.arrays import is_mapped, owned
from qcc.support.errors import InvalidFile
from qcc.support.stamps import Watch
from qcc.targets import host


@dataclass(frozen=True)
class Saved:
    executable: Executable
    recipe: Recipe
    threads: int | None
    simulate: bool
    file: Watch | None = None
    """The `.qcc` file that it is mapped from."""

    @property
    def runs_from_file(self) -> bool:
        return self.file is not None and any(map(is_mapped, self.executable.constants))

    def checked_recipe(self) -> Recipe:
        if self.file:
            self.file.check()
        self.recipe.check_weights_unchanged()
        return self.recipe

    def pieces(self) -> list[files.Bytes]:
        code, source = self.executable.stored(), self.checked_recipe().stored()
        options = {"threads": self.threads, "simulate": self.simulate, "source": source.table}
        return Container(code.table | options, [*code.blobs, *source.blobs]).pieces()


def read(path: Path) -> Saved:
    host.check_system()
    with files.accessing(path), path.open("rb") as file, _naming(str(path)):
        watch = Watch(path, os.fstat(file.fileno()))
        watch.wait_out_tick()
        saved = _restored(Container.mapped(file), str(path))
    return replace(saved, executable=_detached_if_small(saved.executable), file=watch)


def _detached_if_small(executable: Executable) -> Executable:
    """Copying a few weights once is cheaper than watching their file at each call."""
    if sum(array.nbytes for array in executable.constants) >= SMALLEST_MAPPED:
        return executable
    return replace(executable, constants=list(map(owned, executable.constants)))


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
