"""Builds the `tokenizers` library's object from the settings of a GGUF file."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from qcc.llm.settings import FileSettings
from qcc.llm.text.stop_tokens import TURN_ENDS
from qcc.support.errors import InvalidFile, InvalidValue

_SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
"""GGUF's kinds of token."""
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{3,}\]")
_SCHEMES = "always", "first", "never"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_DEEPSEEK = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS
)


def _words(digits: str, letters: str = r"\p{L}") -> str:
    marks = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}|{marks}|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_WHOLE_WORDS = "llama-bpe llama3 llama-v3 falcon3 tekken lfm2"
"""These take a word that is in the vocabulary as it is, and start a text with BOS."""
_SPLITS = {
    name: patterns
    for names, patterns in {
        "llama-bpe llama3 llama-v3 falcon3 dbrx smaug-bpe lfm2": [_words(r"\p{N}{1,3}")],
        "qwen2 deepseek-r1-qwen stablelm2": [_words(r"\p{N}")],
        "smollm starcoder refact command-r": [r"\p{N}", _GPT2],
        "gpt-2 phi-2 mpt olmo granite-docling": [_GPT2],
        "qwen35": [_words(r"\p{N}", r"\p{L}\p{M}")],
        "tekken": [_cased_words(r"\p{N}")],
        "gpt-4o llama4": [_cased_words(r"\p{N}{1,3}", f"{_ENDINGS}?")],
        "deepseek-v3": [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK],
        "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
        "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"],
        "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    }.items()
    for name in names.split()
}
"""For each pre-tokenizer's name, the patterns that cut a text into words, one after another."""
_COMPOSING = "qwen2", "deepseek-r1-qwen", "command-r", "mpt", "olmo"
"""These families normalize to NFC, which only recent files say."""


def check(given: FileSettings) -> None:
    """Refuses what `build` would not honour."""
    if given.get("model") == "gpt2":
        if given.get("pre") is None:
            raise InvalidValue("tokenizer.ggml.pre is missing, so the file must be converted again")
        given.only("pre", *_SPLITS)
    given.only("remove_extra_whitespaces", False)
    given.only("metaspace.prepend_scheme", *_SCHEMES)
    if not hasattr(given.get("tokens"), "decoded"):
        raise InvalidFile("the setting tokenizer.ggml.tokens is missing")


def build(
    given: FileSettings, ids: Mapping[str, int], templates: Iterable[str]
) -> tokenizers.Tokenizer:
    """`ids` has the tokens that the file names, by their roles, such as "bos"."""
    tokens: list[str] = given.get("tokens").decoded()
    vocabulary = {text: number for number, text in enumerate(tokens)}
    is_pieces = given.get("model") != "gpt2"
    if is_pieces:
        unknown = tokens[ids["unknown"]] if "unknown" in ids else None
        made = _sentence_piece(given, vocabulary, unknown)
    else:
        made = _byte_level(given, vocabulary)

    kinds = np.asarray(given.get("token_type", np.full(len(tokens), _NORMAL)))
    control = {tokens[n] for n in np.flatnonzero(np.isin(kinds, (_UNKNOWN, _CONTROL))).tolist()}
    defined = {tokens[n] for n in np.flatnonzero(kinds == _USER_DEFINED).tolist()}
    # Converters often give a control token the wrong kind. These are known by their use.
    control |= TURN_ENDS & vocabulary.keys()
    control |= {tokens[n] for n in ids.values() if _TAG.fullmatch(tokens[n])} - defined
    tags = {tag for template in templates for tag in _TAG.findall(template)}
    for tag in tags.intersection(vocabulary) - control - defined:
        if vocabulary[tag] not in made.encode(tag).ids:  # no ordinary text is ever this token
            defined.add(tag)
    made.add_tokens(
        [
            AddedToken(text, special=text in control, normalized=False)
            for text in sorted(control | defined)
        ]
    )

    usual = {"bos": is_pieces or given.get("pre") in _WHOLE_WORDS.split(), "eos": False}
    adds = {role: given.get(f"add_{role}_token", usual[role]) for role in usual}
    adds["bos"] = adds["bos"] or given.get("model") == "gemma4"  # early files deny it
    bos, eos = ([role] * (role in ids and adds[role]) for role in usual)
    added = [{"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]} for role in bos + eos]
    made.post_processor = processors.TemplateProcessing([*bos, "$A", *eos], special_tokens=added)
    return made


def _unicode_normalizers(given: FileSettings) -> list[normalizers.Normalizer]:
    steps = (
        (normalizers.NFC, given.get("normalizer.nfc", given.get("pre") in _COMPOSING)),
        (normalizers.StripAccents, given.get("normalizer.strip_accents")),
        (normalizers.Lowercase, given.get("normalizer.lowercase")),
    )
    return [step() for step, is_wanted in steps if is_wanted]


def _listed_merges(given: FileSettings, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (
        (text[:at], text[at + 1 :])
        for text in given.get("merges").decoded()
        for at in [text.find(" ", 1)]
    )
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _scored_merges(given: FileSettings, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best piece, so every cut of a piece is a
    merge."""
    scores = np.asarray(given.get("scores", np.zeros(max(vocabulary.values()) + 1))).tolist()
    return [
        (text[:at], text[at:])
        for text in sorted(vocabulary, key=lambda text: -scores[vocabulary[text]])
        for at in range(len(text) - 1, 0, -1)
        if text[:at] in vocabulary and text[at:] in vocabulary
    ]


def _byte_level(given: FileSettings, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    merges = _listed_merges(given, vocabulary)
    whole = given.get("pre") in _WHOLE_WORDS.split()
    made = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole))
    splits = (
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[given.get("pre")]
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.normalizer = normalizers.Sequence(_unicode_normalizers(given))
    made.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    made.decoder = decoders.ByteLevel()
    return made


def _sentence_piece(
    given: FileSettings, vocabulary: dict[str, int], unknown: str | None
) -> tokenizers.Tokenizer:
    is_gemma4 = given.get("model") == "gemma4"
    merges = (_listed_merges if is_gemma4 else _scored_merges)(given, vocabulary)
    made = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True)
    )
    normalizing = _unicode_normalizers(given)
    if (scheme := given.get("metaspace.prepend_scheme")) is None:
        prefixed = bool(given.get("add_space_prefix", not is_gemma4))
        normalizing += [*[normalizers.Prepend(_SPACE)] * prefixed, normalizers.Replace(" ", _SPACE)]
    else:  # which, unlike SentencePiece, adds no space to a text that starts with one
        prefixed = scheme != "never"
        made.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    made.normalizer = normalizers.Sequence(normalizing)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * prefixed])
    return made
