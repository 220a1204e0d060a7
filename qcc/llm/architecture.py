"""How an architecture is described, and which are known."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from qcc.llm.decoder import Decoder
from qcc.llm.settings import LONGEST_CONTEXT, MOST_LAYERS, FileSettings, Names
from qcc.llm.structure import Calls, Thinking
from qcc.llm.tensors import Tensors
from qcc.support.errors import InvalidType


class Architecture(ABC):
    """Builds a model's layers from a checkpoint's settings and tensors.

    It asks for both by GGUF's names, which are the same for all families. A subclass's tables add
    to those of its bases, and a name that is in none is looked up as it is.
    """

    folder_names: ClassVar[Names] = {
        "block_count": "num_hidden_layers", "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size", "nextn_predict_layers": "num_nextn_predict_layers",
        "blk": "layers", "token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head",
    }  # fmt: skip
    """What a Hugging Face folder calls each. `{}` in an expert's name stands for its number."""
    gguf_names: ClassVar[Names] = {}
    """Where this family's GGUF files depart from the usual names."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """What transformers assumes for a setting that a folder leaves out."""
    syntax: ClassVar[Sequence[Calls | Thinking]] = ()
    """How its models mark calls of tools and reasoning, if not with `<tool_call>` and `<think>`."""

    def __init__(self, settings: FileSettings, is_gguf: bool):
        """This runs before any weights are downloaded."""
        self.settings, self.is_gguf = settings, is_gguf
        self.vocabulary = settings.size("vocab_size")
        self.hidden_size = settings.size("embedding_length")
        self.draft_layers = settings.count("nextn_predict_layers")
        """Those after the last, which predict further tokens."""
        self.layers = settings.size("block_count", most=MOST_LAYERS) - self.draft_layers * is_gguf
        self.declared_context = settings.size("context_length", most=LONGEST_CONTEXT)

    @abstractmethod
    def decoder(self, tensors: Tensors) -> Decoder: ...

    @classmethod
    def table(cls, name: str) -> dict[str, Any]:
        """Returns one of the tables above, with what the bases have in it."""
        own = (vars(base).get(name, {}) for base in reversed(cls.__mro__))
        return {key: value for table in own for key, value in table.items()}


A = TypeVar("A", bound=type[Architecture])
OF_FOLDERS: dict[str, type[Architecture]] = {}
OF_GGUF: dict[str, type[Architecture]] = {}


def syntaxes() -> list[Calls | Thinking]:
    return [own for family in (*OF_FOLDERS.values(), *OF_GGUF.values()) for own in family.syntax]


def register_architecture(*model_types: str, gguf: str | Sequence[str] = ()) -> Callable[[A], A]:
    """Decorates the class that serves folders of these `model_type`s, and GGUF files of these
    `general.architecture`s. A multimodal type's `text_config` is read in its place."""
    in_gguf = (gguf,) if isinstance(gguf, str) else tuple(gguf)
    names: tuple[Any, ...] = *model_types, *in_gguf
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidType('write @llm.register_architecture("model_type") above the class')

    def register(architecture: A) -> A:
        given: Any = architecture
        if not (isinstance(given, type) and issubclass(given, Architecture)):
            raise InvalidType(f"an architecture is a subclass of llm.Architecture, got {given!r}")
        OF_FOLDERS.update(dict.fromkeys(model_types, architecture))
        OF_GGUF.update(dict.fromkeys(in_gguf, architecture))
        return architecture

    return register
