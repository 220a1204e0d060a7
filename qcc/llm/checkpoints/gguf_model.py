"""A model in a GGUF file, or split over several."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qcc import formats
from qcc.formats import Weight
from qcc.llm.checkpoints import gguf_file
from qcc.llm.checkpoints.checkpoint import Checkpoint, Names
from qcc.llm.checkpoints.gguf_file import Tensor
from qcc.llm.config import (
    LONGEST_CONTEXT,
    MOST_LAYERS,
    Config,
    FileSettings,
    Rope,
    context_limit,
    rope,
    yarn_gain,
)
from qcc.llm.text import vocabularies
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support.errors import Error, InvalidFile, InvalidValue
from qcc.symbolic.dtypes import BF16, F16, F32, Array

_FLOATS = {"F32": F32, "F16": F16, "BF16": BF16}
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.gguf)", re.IGNORECASE | re.DOTALL)
_DIVISORS = "rope_freqs.weight"
_YARN = {
    "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate",
    "yarn_log_multiplier": "mscale_all_dim",
}  # fmt: skip
_NEUTRAL = {
    "expert_count": (0,), "attn_logit_softcapping": (0,), "attention.temperature_scale": (0,),
    "attention.causal": (True,), "attention.clamp_kqv": (0,), "attention.max_alibi_bias": (0,),
    "embedding_scale": (0, 1), "residual_scale": (0, 1), "logit_scale": (0, 1),
    "rope.scaling.alpha": (0,), "rope.scaling.yarn_ext_factor": (1, -1),
}  # fmt: skip
"""Settings that qcc does not apply, and the values at which they do nothing."""
_HEAD_SIZES = (
    "attention.value_length", "rope.dimension_count", "attention.key_length_swa",
    "attention.value_length_swa", "rope.dimension_count_swa",
)  # fmt: skip
_PER_LAYER = ".feed_forward_length", ".attention.head_count", ".attention.head_count_kv"
_GEMMA_27B_LAYERS = 62
"""That model scales its scores by another width, which its files do not record."""


class GgufModel(Checkpoint):
    top_names = {"embedding": "token_embd", "norm": "output_norm", "head": "output"}  # noqa: RUF012
    layer_prefix = "blk.{}."

    def __init__(self, path: Path):
        super().__init__(path)
        shard = _SHARD.fullmatch(path.name)
        numbers = range(1, int(shard[4]) + 1) if shard else ()
        paths = [path.with_name(f"{shard[1]}{n:05}{shard[3]}") for n in numbers if shard]
        parts = [self._parsed(part) for part in paths or [path]]
        self._settings = parts[0][0]
        self._tensors = {name: t for _, tensors in parts for name, t in tensors.items()}
        with self.reading():
            _check_split(parts)

    def _parsed(self, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        data = self.map(path)
        try:
            return gguf_file.parse(data)
        except Error as error:
            raise type(error)(f"{path}: {error}") from None

    @cached_property
    def _architecture(self) -> str:
        FileSettings(self._plain).only("general.type", "model")
        FileSettings(self._plain).only("prism.hadamard.version", None)
        known = "llama", "mistral", "qwen2", "qwen3", "gemma3"
        return FileSettings({"general.architecture": "", **self._plain}).only(
            "general.architecture", *known
        )

    @cached_property
    def _plain(self) -> dict[str, Any]:
        """The settings, with short arrays as lists."""
        return {key: _plain_value(key, value) for key, value in self._settings.items()}

    @cached_property
    def config(self) -> Config:
        given, is_gemma = (
            FileSettings(self._plain, f"{self._architecture}."),
            self._architecture == "gemma3",
        )
        hidden_size, heads = given.size("embedding_length"), given.size("attention.head_count")
        head_dim = given.head_dim("attention.key_length", hidden_size // heads)
        for key in _HEAD_SIZES:
            given.only(key, head_dim)
        for key, values in _NEUTRAL.items():
            given.only(key, *values)
        windows = self._windows(given, layers := given.size("block_count", most=MOST_LAYERS))
        usual = self._rope(given, head_dim)
        local = (
            rope(head_dim, {"rope_theta": given.get("rope.freq_base_swa", 10000)})
            if is_gemma
            else usual
        )
        gain = given.positive("rope.scaling.attn_factor", 1)
        ropes = [local if window else usual for window in windows]
        scaled_by = hidden_size // heads if is_gemma and layers == _GEMMA_27B_LAYERS else head_dim
        return Config(
            vocabulary=self._tensors[self.take("token_embd.weight")].shape[0],
            hidden_size=hidden_size,
            intermediate_size=given.size("feed_forward_length"),
            heads=heads,
            kv_heads=given.size("attention.head_count_kv", heads),
            head_dim=head_dim,
            context=context_limit(given.size("context_length", most=LONGEST_CONTEXT), ropes),
            eps=given.number("attention.layer_norm_rms_epsilon"),
            score_scale=given.number("attention.scale", 0) or scaled_by**-0.5,
            ropes=tuple(replace(own, gain=own.gain * gain) for own in ropes),
            windows=windows,
            activation="gelu_tanh" if is_gemma else "silu",
            embedding_scale=hidden_size**0.5 if is_gemma else 1.0,
            logit_cap=given.number("final_logit_softcapping", 0) or None,
        )

    def _windows(self, given: FileSettings, layers: int) -> tuple[int | None, ...]:
        """The pattern is a flag for each layer, or else how often one sees the whole context."""
        has_window = given.get("attention.sliding_window")
        size = given.window("attention.sliding_window") if has_window else None
        key, usual = (
            "attention.sliding_window_pattern",
            6 if self._architecture == "gemma3" else layers + 1,
        )
        if not isinstance(slides := given.get(key), list):
            slides = [(n + 1) % given.size(key, usual) for n in range(layers)]
        if len(slides) != layers:
            raise InvalidFile(f"{key} has {len(slides)} entries, for {layers} layers")
        return tuple(size if flag else None for flag in slides)

    def _rope(self, given: FileSettings, head_dim: int) -> Rope:
        kind = given.only("rope.scaling.type", "linear", "none", "yarn")
        factor = given.number("rope.scaling.factor", 0) or given.number("rope.scale_linear", 0) or 1
        parameters = {ours: given.get(f"rope.scaling.{theirs}") for theirs, ours in _YARN.items()}
        parameters |= {
            "rope_type": "default" if kind == "none" else kind,
            "rope_theta": given.get("rope.freq_base", 10000),
            "factor": factor,
            "mscale": 1,
            "attention_factor": _attention_factor(given, factor),
            "original_max_position_embeddings": given.get("rope.scaling.original_context_length")
            or given.size("context_length", most=LONGEST_CONTEXT),
        }
        divisors = self._vector(_DIVISORS, "") if _DIVISORS in self._tensors else None
        if divisors is not None and (
            divisors.shape != (head_dim // 2,) or not (divisors > 0).all()
        ):
            raise InvalidFile(f"{_DIVISORS} must hold {head_dim // 2} positive numbers")
        return rope(head_dim, parameters, divisors)

    @cached_property
    def layer_names(self) -> Names:
        project = {"norm": "attn_norm", "q": "attn_q", "k": "attn_k", "v": "attn_v"}
        attend = {"out": "attn_output"}
        feed_forward = {role: f"ffn_{role}" for role in ("norm", "gate", "up", "down")}
        if self._architecture in ("qwen3", "gemma3"):
            project |= {"q_norm": "attn_q_norm", "k_norm": "attn_k_norm"}
        if self._architecture == "gemma3":
            attend["post_norm"], feed_forward["post_norm"] = "post_attention_norm", "post_ffw_norm"
        return {"project": project, "attend": attend, "feed_forward": feed_forward}

    @cached_property
    def tensor_names(self) -> Collection[str]:
        return self._tensors.keys() - {_DIVISORS}

    @property
    def is_tied(self) -> bool:
        return "output.weight" not in self._tensors

    def tokenizer(self) -> Tokenizer | None:
        return vocabularies.of_gguf(self._settings, self.path)

    def _vector(self, name: str, role: str) -> Array:
        if (tensor := self._tensors[name]).type not in _FLOATS:
            raise InvalidValue(f"{name} must be floats, and is {tensor.type}")
        values = tensor.data.view(_FLOATS[tensor.type]).reshape(tensor.shape)
        return self._in_halves(values.astype(F32), role)

    def _matrix(self, stem: str, role: str) -> Array | Weight:
        tensor = self._tensors[self.take(f"{stem}.weight")]
        rows = self._in_halves(tensor.data, role)
        if tensor.type in _FLOATS:
            return rows.view(_FLOATS[tensor.type])
        try:
            return formats.from_gguf(rows, tensor.type)
        except Error as error:
            raise type(error)(f"{stem}: {error}") from None

    def _in_halves(self, rows: Array, role: str) -> Array:
        """Llama's files interleave the two halves of each head of Q and K. This undoes that."""
        head_dim, is_llama = (
            self.config.head_dim if role in ("q", "k") else 0,
            self._architecture in ("llama", "mistral"),
        )
        if not (head_dim and is_llama) or len(rows) % head_dim:
            return rows
        return (
            rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
        )


def _check_split(parts: list[tuple[dict[str, Any], dict[str, Tensor]]]) -> None:
    """Checks that the files are those of one split, each in its place."""
    first = FileSettings(parts[0][0])
    count = first.size("split.count") if first.get("split.count") else 1
    if count != len(parts):
        raise InvalidFile(
            f"it is one of {count} files, whose names end in -00001-of-{count:05}.gguf"
        )
    names = [name for _, tensors in parts for name in tensors]
    if len(set(names)) < len(names):
        raise InvalidFile("damaged: two of its files hold a tensor of one name")
    for number, (settings, _) in enumerate(parts if count > 1 else ()):
        expected = {"split.no": number, "split.count": count, "split.tensors.count": len(names)}
        for key, wanted in expected.items():
            if not np.array_equal(found := settings.get(key, wanted), wanted):
                raise InvalidFile(
                    f"its file {number + 1} is damaged, or of another split: {key} is "
                    f"{found!r:.40}, and should be {wanted}"
                )


def _plain_value(key: str, value: Any) -> Any:
    """A size may be listed for each layer, and is one number if they all agree."""
    if not isinstance(value, np.ndarray):
        return value
    items = value[: MOST_LAYERS + 1].tolist()
    return items[0] if key.endswith(_PER_LAYER) and len(set(items)) == 1 else items


def _attention_factor(given: FileSettings, factor: float) -> float | None:
    """Converters copy transformers' `attention_factor` here, which replaces YaRN's gain. They also
    copy the `attn_factor` of a few models, which is the inverse of that gain, and which
    transformers and llama.cpp both ignore."""
    value = given.number("rope.scaling.yarn_attn_factor", 0)
    is_inverse = math.isclose(value * yarn_gain(factor), 1, rel_tol=1e-6)
    return None if is_inverse or not value else value
