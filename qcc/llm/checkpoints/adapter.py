"""A PEFT adapter beside a model's weights: LoRA, with its variants rsLoRA and DoRA.

It is not merged, since that would round it to the base's format. The decoder computes
`row_scale * (x W' + x down' up')`, where `up` includes the adapter's scaling.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from qcc.llm.layers.basic import Lora
from qcc.llm.matrices import row_norms
from qcc.llm.settings import FileSettings
from qcc.llm.stored import Stored
from qcc.support.errors import InvalidFile, InvalidValue
from qcc.symbolic.dtypes import F32, FLOATS, Array

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"
_APPLIED = {
    "peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights",
}  # fmt: skip
_SHOWN_BY_TENSORS = {
    "r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform",
    "layers_pattern", "modules_to_save", "bias", "lora_bias", "fan_in_fan_out", "task_type",
}  # fmt: skip
_WITHOUT_EFFECT = {
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode",
    "lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config",
}  # fmt: skip
_PLAIN_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal"
"""The others, such as PiSSA, change the base's weights as well."""


class Adapter:
    def __init__(self, settings: dict[str, Any]):
        self.settings, self._given = settings, FileSettings(settings)
        self._given.only("peft_type", "LORA")
        self._given.only("init_lora_weights", *_PLAIN_INITIALIZATIONS)
        for key in sorted(settings.keys() - _APPLIED - _SHOWN_BY_TENSORS - _WITHOUT_EFFECT):
            if settings[key]:
                raise InvalidValue(f"{SETTINGS}: {key} = {settings[key]!r:.80} is not supported")

    def factors(
        self, module: str, parts: dict[str, Array], base: Stored, is_embedding: bool
    ) -> Lora:
        """Returns what the decoder needs to adapt a matrix. `parts` are the module's tensors, under
        what follows its name, and all must be used."""
        rows, columns = base.shape
        if is_embedding:  # `down` has a row for each token
            down = _taken(parts, "lora_embedding_A", None, rows).T.copy()
            up = _taken(parts, "lora_embedding_B", columns, down.shape[1])
        else:
            down = _taken(parts, "lora_A.weight", None, columns)
            up = _taken(parts, "lora_B.weight", rows, len(down))
        scaling = self._scaling(module, rank=up.shape[1])
        bias = _taken(parts, "lora_B.bias", rows) * scaling if "lora_B.bias" in parts else None
        found = Lora(down, up * scaling, bias)
        if self._given.get("use_dora"):
            if is_embedding:
                raise InvalidValue("DoRA is not supported on an embedding")
            name = next((n for n in parts if "magnitude" in n), "lora_magnitude_vector")
            read = partial(_row_scale, _taken(parts, name, rows), base, found)
            found = found._replace(row_scale=Stored((rows, 1), read))
        if parts:
            raise InvalidValue(f"qcc would ignore its adapter's tensor {min(parts)!r}")
        return found

    def _scaling(self, module: str, rank: int) -> float:
        alphas = self._given.table("alpha_pattern")
        pattern = _first_match(alphas, module)
        alpha = (
            FileSettings(alphas).number(pattern) if pattern else self._given.number("lora_alpha", 8)
        )
        return alpha / (rank**0.5 if self._given.get("use_rslora") else rank)


def _row_scale(magnitudes: Array, base: Stored, lora: Lora) -> Array:
    return (magnitudes / row_norms(base.read(), lora)).astype(F32)[:, None]


def _first_match(patterns: Mapping[str, Any], module: str) -> str | None:
    """A pattern must match the last words of a module's name."""
    try:
        return next((p for p in patterns if re.fullmatch(rf"(?:.*\.)?(?:{p})", module)), None)
    except re.error as error:
        raise InvalidFile(f"{SETTINGS}: alpha_pattern has a bad expression: {error}") from None


def _taken(parts: dict[str, Array], name: str, *shape: int | None) -> Array:
    """Removes a tensor of this shape, in which None is the rank."""
    if name not in parts:
        raise InvalidFile(f"its adapter's tensor {name!r} is missing")
    tensor = parts.pop(name)
    sizes = zip(shape, tensor.shape, strict=False)
    fits = tensor.ndim == len(shape) and all(wanted in (None, size) for wanted, size in sizes)
    if not (fits and tensor.size and tensor.dtype in FLOATS):
        wanted = ", ".join(str(size or "rank") for size in shape)
        found = f"{tensor.dtype}{tensor.shape}"
        raise InvalidFile(f"its adapter's {name} is {found}, and must be floats of ({wanted})")
    return tensor.astype(F32)
