"""Builds the `tokenizers` library's object from `tokenizer.json` and the files beside it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_LISTS = "additional_special_tokens", "extra_special_tokens"


@dataclass(frozen=True)
class SideFiles:
    """What transformers adds to `tokenizer.json`. A token is a string, or a dict with flags."""

    config: Mapping[str, Any]
    """`tokenizer_config.json`."""
    special_map: Mapping[str, Any]
    """`special_tokens_map.json`, of older folders."""
    added: Mapping[str, Any]
    """`added_tokens.json`, of older folders."""
    model_type: Any

    @property
    def _settings(self) -> dict[str, Any]:
        if "added_tokens_decoder" in self.config:
            return {**self.special_map, **self.config}
        return {**self.config, **self.special_map}

    def _named(self) -> dict[str, Any]:
        extra = self._settings.get("extra_special_tokens")
        named = {name: token for name, token in self._settings.items() if name.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        return {name: token for name, token in named.items() if isinstance(_content(token), str)}

    def named_texts(self) -> dict[str, str]:
        return {name: _content(token) for name, token in self._named().items()}

    def tokens_to_add(self, present: set[str]) -> list[AddedToken]:
        """Returns them in the order of their numbers. `present` has those of `tokenizer.json`."""
        lists = (self._settings.get(name) for name in _LISTS)
        special = [
            *self._named().values(),
            *(t for ts in lists if isinstance(ts, list) for t in ts),
        ]
        special_texts = set(map(_content, special))
        numbered = {int(n): text for text, n in self.added.items() if text not in present}
        numbered |= {int(n): t for n, t in (self.config.get("added_tokens_decoder") or {}).items()}
        tokens = [numbered[number] for number in sorted(numbered)]
        known = present | set(map(_content, tokens))
        tokens += [token for token in special if _content(token) not in known]
        return [_added_token(token, _content(token) in special_texts) for token in tokens]

    def prepend_scheme(self) -> str | None:
        """Returns where transformers' class for Llama adds a space, whatever `tokenizer.json` says.
        None if another class reads this folder."""
        is_llama = self.config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
        if not is_llama or self.model_type in ("mistral", "qwen2"):
            return None
        if self.config.get("add_prefix_space") is False:
            return "never"
        return "always" if self.config.get("legacy") else "first"


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _added_token(token: Any, is_special: bool) -> AddedToken:
    given = token if isinstance(token, dict) else {}
    flags = {flag: given[flag] for flag in _FLAGS if flag in given}
    return AddedToken(_content(token), **flags | ({"special": True} if is_special else {}))


def build(description: str, side: SideFiles) -> tokenizers.Tokenizer:
    made = tokenizers.Tokenizer.from_str(description)
    scheme = side.prepend_scheme()
    if scheme and getattr(made.model, "byte_fallback", False):
        made.normalizer = None  # pyright: ignore[reportAttributeAccessIssue]
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    present = list(made.get_added_tokens_decoder().values())
    # Those that are present are added again, to be normalized as the text now is.
    made.add_tokens([*present, *side.tokens_to_add({token.content for token in present})])
    return made
