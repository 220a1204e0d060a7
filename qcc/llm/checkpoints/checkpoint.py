"""What both kinds of checkpoint have, and how one becomes a model's layers."""

from abc import abstractmethod
from collections.abc import Generator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from qcc.llm.architecture import Architecture
from qcc.llm.decoder import Decoder
from qcc.llm.settings import FileSettings, Names
from qcc.llm.tensors import TensorFile, Tensors
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support import pages
from qcc.support.errors import Error
from qcc.support.stamps import MappedFile
from qcc.symbolic.dtypes import Array


class Checkpoint(TensorFile):
    is_gguf: bool
    neutral: dict[str, tuple[object, ...]]
    """Settings that would change any model, and the values at which they do nothing."""

    def __init__(self, path: Path):
        self.path = path
        self._files: list[MappedFile] = []

    @property
    @abstractmethod
    def family(self) -> type[Architecture]: ...

    @abstractmethod
    def settings(self) -> FileSettings: ...

    @abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @cached_property
    def spellings(self) -> Names:
        return self.family.table("gguf_names" if self.is_gguf else "folder_names")

    def architecture(self) -> Architecture:
        """This needs only the settings."""
        return self.family(self.settings(), self.is_gguf)

    def decoder(self) -> tuple[Decoder, Architecture]:
        """Returns the layers, whose matrices are not yet read. Nothing may be left over."""
        architecture, tensors = self.architecture(), Tensors(self, self.spellings)
        model, settings = architecture.decoder(tensors), architecture.settings
        for key in [key for key in self.neutral if key not in settings.asked]:
            settings.only(key, *self.neutral[key])
        for number in range(min(architecture.draft_layers, architecture.layers)):
            tensors.layer(architecture.layers + number).skip()
        tensors.skip("mtp")
        tensors.check_all_taken()
        return model, architecture

    @contextmanager
    def reading(self) -> Generator[None]:
        """Puts the checkpoint's path in front of a refusal."""
        try:
            yield
        except Error as error:
            if str(self.path) not in str(error):
                error.args = (f"{self.path}: {error}",)
            raise

    def map(self, path: Path) -> Array:
        self._files.append(MappedFile(path))
        return self._files[-1].data

    @cached_property
    def identity(self) -> str:
        """Identifies the tensors by their files' stamps. Hashing them would take longer than
        starting a cached model does."""
        count = len(self.names)  # which maps every file
        return repr((count, [file.stamp for file in self._files]))

    def check_unchanged(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def release_pages(self) -> None:
        for file in self._files:
            pages.release(file.data)
