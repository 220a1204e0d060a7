"""Starts a large BPE tokenizer from the cache, without building all of it.

The library takes a second or more to hash a quarter of a million tokens and their merges, from any
format. But a merge applies only where its result is a substring of the text, so a tokenizer of just
those merges gives the same tokens. One is made for each text, until that has cost about as much as
the whole would.
"""

import json
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models

from qcc.runtime import cache
from qcc.runtime.container import Container

_FEWEST_TOKENS = 2**14
"""A smaller vocabulary is built in no time."""
_SHORT = 12
"""Tokens up to this length are looked up at each place of a text. Longer ones are searched for."""
_COST_OF_A_TEXT = 1000
"""In characters, each of which takes about as long as a token takes in building the whole."""
_OPTIONS = "unk_token", "fuse_unk", "byte_fallback", "ignore_merges"


def cached(digest: str, build: Callable[[], tokenizers.Tokenizer]) -> Any:
    """Returns what `build` makes, or its equal. `digest` covers all that `build` reads."""
    key = cache.key("tokenizer", tokenizers.__version__, digest)
    if (entry := cache.find(key)) is not None:
        return LazyTokenizer(entry)
    made = build()
    if cache.capacity() and _is_large_plain_bpe(made) and (entry := _entry(made)) is not None:
        cache.keep(key, entry)
    return made


def _is_large_plain_bpe(made: tokenizers.Tokenizer) -> bool:
    model = made.model
    return (
        isinstance(model, models.BPE)
        and made.get_vocab_size(with_added_tokens=False) >= _FEWEST_TOKENS
        and not (model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix)
    )


def _entry(made: tokenizers.Tokenizer) -> Container | None:
    """An entry has the tokens, the merges as rows of (left, right, result), and a tokenizer with
    no merges, which spells a text in the vocabulary's letters."""
    description = json.loads(made.to_str())
    model = description["model"]
    added = {token["content"]: token["id"] for token in description["added_tokens"]}
    ids = model["vocab"] | added
    if max(ids.values()) > 2 * len(ids) or len(set(ids.values())) < len(ids):
        return None  # no list can hold these
    tokens = [""] * (max(ids.values()) + 1)
    for text, token in ids.items():
        tokens[token] = text
    merges = np.array([(ids[a], ids[b], ids[a + b]) for a, b in model["merges"]], np.int32)
    needed = {model["unk_token"], *added, *(f"<0x{byte:02X}>" for byte in range(256))}
    letters = {text: token for text, token in ids.items() if len(text) == 1 or text in needed}
    description["model"] = model | {"vocab": letters, "merges": []}
    table = {
        "tokens": tokens,
        "options": {name: model[name] for name in _OPTIONS if model[name] is not None},
        "speller": json.dumps(description),
    }
    return Container(table, [merges.ravel().view(np.uint8)])


class LazyTokenizer:
    """The part of `tokenizers.Tokenizer` that qcc uses."""

    def __init__(self, entry: Container):
        self._tokens: list[str] = entry.table["tokens"]
        self._options = entry.table["options"]
        self._merges = entry.blobs[0].view(np.int32).reshape(-1, 3)
        self._speller = tokenizers.Tokenizer.from_str(entry.table["speller"])
        self._added = self._speller.get_added_tokens_decoder()
        self._ids = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        self._ids.pop("", None)
        self._long = [text for text in self._tokens if len(text) > _SHORT]
        self._budget = len(self._tokens)
        self.normalizer, self.pre_tokenizer = self._speller.normalizer, self._speller.pre_tokenizer

    def get_vocab_size(self) -> int:
        return len(self._ids)

    def get_added_tokens_decoder(self) -> dict[int, tokenizers.AddedToken]:
        return self._added

    def id_to_token(self, token: int) -> str | None:
        listed = self._tokens[token] if token < len(self._tokens) else None
        return self._speller.id_to_token(token) or listed or None

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        if skip_special_tokens:
            ids = [n for n in ids if not (n in self._added and self._added[n].special)]
        pieces, decoder = list(filter(None, map(self.id_to_token, ids))), self._speller.decoder
        return " ".join(pieces) if decoder is None else decoder.decode(pieces)

    def encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        self._budget -= len(text) + _COST_OF_A_TEXT
        made = self._whole if self._budget < 0 else self._tokenizer_for(text)
        return made.encode(text, add_special_tokens=add_special_tokens)

    @property
    def model(self) -> models.Model:
        self._budget = 0
        return self._whole.model

    @cached_property
    def _whole(self) -> tokenizers.Tokenizer:
        return self._tokenizer_of(self._ids.values(), self._added)

    def _tokenizer_for(self, text: str) -> tokenizers.Tokenizer:
        letters = self._speller.encode(text, add_special_tokens=False)
        spelled = "".join(letters.tokens)
        short = {spelled[at : at + n + 1] for n in range(_SHORT) for at in range(len(spelled) - n)}
        long = (token for token in self._long if token[:_SHORT] in short and token in spelled)
        wanted = {*short, *long, self._options.get("unk_token")}
        ids = {self._ids[token] for token in self._ids.keys() & wanted}
        return self._tokenizer_of(ids.union(letters.ids), self._added.keys() & set(letters.ids))

    def _tokenizer_of(self, ids: Collection[int], added: Collection[int]) -> tokenizers.Tokenizer:
        tokens, is_kept = self._tokens, np.zeros(len(self._tokens), bool)
        is_kept[list(ids)] = True
        lefts, rights, _ = self._merges[is_kept[self._merges[:, 2]]].T.tolist()
        merges = [(tokens[a], tokens[b]) for a, b in zip(lefts, rights, strict=True)]
        vocabulary = {tokens[token]: token for token in ids}
        made = tokenizers.Tokenizer(models.BPE(vocabulary, merges, **self._options))
        made.normalizer, made.pre_tokenizer = self.normalizer, self.pre_tokenizer
        made.post_processor = self._speller.post_processor
        made.add_tokens([self._added[token] for token in sorted(added)])
        return made
