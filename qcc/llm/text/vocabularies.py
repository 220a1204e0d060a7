"""Reads what a checkpoint says about text: its tokens, chat templates and way of sampling."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from qcc.llm.settings import FileSettings
from qcc.llm.text import folder_tokenizer, gguf_tokenizer, lazy
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support import files
from qcc.support.errors import Error, InvalidFile

_CUTOFFS = "top_k", "top_p", "min_p"
_GGUF_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_GGUF_ENDS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_GGUF_NAMES = {
    "bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unknown": "unk", "padding": "pad",
    "seperator": "sep", "mask": "mask",
}  # fmt: skip
"""transformers' name for each role of a token, by GGUF's name and spelling."""


def of_folder(folder: Path) -> Tokenizer | None:
    if not (path := folder / "tokenizer.json").exists():
        return None

    def read(name: str) -> dict[str, Any]:
        file = folder / f"{name}.json"
        return files.read_json(file) if file.exists() else {}

    own, generation, model = map(read, ("tokenizer_config", "generation_config", "config"))
    side = folder_tokenizer.SideFiles(
        own, read("special_tokens_map"), read("added_tokens"), model.get("model_type")
    )
    description = files.read_text(path)
    templates = _folder_templates(folder, own, read("chat_template"))
    build = partial(folder_tokenizer.build, description, side)
    return Tokenizer(
        partial(_built, path, build, {"description": description, "side": side}),
        templates.pop("default", None),
        side.named_texts(),
        _listed_ends(generation) or _listed_ends(model) or _listed_ends(model.get("text_config")),
        other_templates=templates,
        sampling=_folder_sampling(generation),
    )


def _listed_ends(settings: Any) -> frozenset[int]:
    given = settings.get("eos_token_id") if isinstance(settings, dict) else None
    return frozenset(n for n in (given if isinstance(given, list) else [given]) if type(n) is int)


def _folder_templates(folder: Path, *configs: Mapping[str, Any]) -> dict[str, str]:
    """Returns the templates by their names. Files of their own replace those of the configs."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    if paths:
        return {name: files.read_text(path) for name, path in paths.items()}
    given = next(filter(None, (config.get("chat_template") for config in configs)), None)
    if isinstance(given, list):
        given = {str(i.get("name")): i.get("template") for i in given if isinstance(i, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: text for name, text in named.items() if isinstance(text, str)}


def _folder_sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Without `do_sample`, transformers takes the likeliest token, whatever the temperature."""
    given = {name: value for name, value in generation.items() if value is not None}
    sampling = {name: given[name] for name in (*_CUTOFFS, "repetition_penalty") if name in given}
    if given.get("do_sample"):
        sampling["temperature"] = given.get("temperature", 1)
    if "stop_strings" in given:
        sampling["stop"] = given["stop_strings"]
    return sampling


def of_gguf(settings: Mapping[str, Any], place: Path) -> Tokenizer | None:
    given = FileSettings(settings, "tokenizer.ggml.")
    kind = given.only("model", "none", "no_vocab", "gpt2", "llama", "gemma4")
    if kind in ("none", "no_vocab"):
        return None
    gguf_tokenizer.check(given)
    usual = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    roles, count = (*_GGUF_NAMES, *_GGUF_ENDS), given.get("tokens").count
    numbers = {role: given.get(f"{role}_token_id", usual.get(role)) for role in roles}
    ids = {role: n for role, n in numbers.items() if type(n) is int and 0 <= n < count}
    templates = {
        key.removeprefix(".") or "default": text
        for key, text in _starting("tokenizer.chat_template", settings).items()
        if isinstance(text, str)
    }
    build = partial(gguf_tokenizer.build, given, ids, list(templates.values()))
    return Tokenizer(
        partial(_built, place, build, _starting("tokenizer.", settings)),
        templates.pop("default", None),
        {f"{name}_token": ids[role] for role, name in _GGUF_NAMES.items() if role in ids},
        frozenset(ids[role] for role in _GGUF_ENDS if role in ids),
        knows_ends=False,
        other_templates=templates,
        sampling=_gguf_sampling(_starting("general.sampling.", settings)),
    )


def _starting(prefix: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}


def _gguf_sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    """A converter leaves out a temperature of 1, which is transformers' default."""
    sampling = {name: given[name] for name in _CUTOFFS if name in given}
    if sampling:
        sampling["temperature"] = 1
    return sampling | {name: given[key] for key, name in _GGUF_SAMPLING.items() if key in given}


def _built(
    place: Path, build: Callable[[], tokenizers.Tokenizer], sources: Mapping[str, Any]
) -> Any:
    """`sources` has all that `build` reads, by which the cache knows its result."""

    def checked_build() -> tokenizers.Tokenizer:
        try:
            made = build()
        except Error:
            raise
        except Exception as error:  # the library raises nothing more specific
            raise InvalidFile(f"{place}: the tokenizer is damaged: {error}") from None
        made.no_truncation()
        made.no_padding()
        return made

    return lazy.cached(repr({k: _digest(v) for k, v in sources.items()}), checked_build)


def _digest(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return value.dtype.str + hashlib.sha256(value.data).hexdigest()
    if hasattr(value, "decoded"):
        return _digest(value.data)
    return hashlib.sha256((value if isinstance(value, str) else ascii(value)).encode()).hexdigest()
