"""Reads a quantized layer of a Hugging Face checkpoint, as its `quantization_config` says."""

import re
from functools import partial
from typing import Any

import numpy as np

from qcc import formats
from qcc.formats import Weight
from qcc.llm.settings import FileSettings, as_count
from qcc.support.errors import InvalidFile, InvalidValue
from qcc.symbolic.dtypes import E8M0, F32, I32, NARROW_FLOATS, U8, Array

Parts = dict[str, Array]
_COMPRESSED_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
_MODULE = "the module's name"
_FP4_FORMATS = "nvfp4-pack-quantized", "mxfp4-pack-quantized"


def check(scheme: dict[str, Any]) -> None:
    """Refuses the settings that change a model even where its tensors are plain floats."""
    given = FileSettings(scheme)
    given.only("transform_config", {})
    for key in "adapter", "rotation":  # GPTQModel's
        given.only(key, None)
    if "quant_method" in scheme:
        given.only("quant_method", *_READERS)


def read(scheme: dict[str, Any], parts: Parts, shape: tuple[int, ...], module: str) -> Weight:
    """`parts` are the layer's tensors, under the last word of their names."""
    if len(shape) == 3 and all(part.shape[:1] == shape[:1] for part in parts.values()):
        members = ({name: part[n, ...] for name, part in parts.items()} for n in range(shape[0]))
        return formats.stack([read(scheme, own, shape[1:], module) for own in members])
    if not scheme:
        raise InvalidFile(f"it has {', '.join(parts)}, and the model has no quantization_config")
    given = FileSettings({"quant_method": "", **scheme})
    try:
        reader = _READERS[given.only("quant_method", *_READERS)]
        weight = reader(FileSettings({**scheme, _MODULE: module}), parts, shape)
    except KeyError as error:
        raise InvalidFile(f"its tensor {error} is missing") from None
    if parts:
        raise InvalidValue(f"qcc would ignore its tensor {min(parts)!r}")
    return weight


def _group_size(given: FileSettings, k: int, count: int) -> Any:
    """Layers may differ from the model's setting, which matters only for a short last group."""
    size = as_count(given.get("group_size", -1))
    return size if type(size) is int and size > 0 and -(-k // size) == count else None


def _gptq(given: FileSettings, parts: Parts, shape: tuple[int, ...]) -> Weight:
    key = "checkpoint_format" if given.get("checkpoint_format") else "format"
    codes, zeros, scales = (parts.pop(name) for name in ("qweight", "qzeros", "scales"))
    given.only("is_marlin_format", False)
    return formats.from_gptq(
        codes, zeros, scales, parts.pop("g_idx", None),
        bits=given.size("bits", 4) if given.get("dynamic") is None else 32 * len(codes) // shape[1],
        group_size=_group_size(given, shape[1], len(scales)),
        checkpoint_format=given.only(key, "gptq", "gptq_v2"),
    )  # fmt: skip


def _awq(given: FileSettings, parts: Parts, shape: tuple[int, ...]) -> Weight:
    for key in "version", "format":
        given.only(key, "gemm", "GEMM")
    given.only("bits", 4)
    given.only("zero_point", True)
    codes, zeros, scales = (parts.pop(name) for name in ("qweight", "qzeros", "scales"))
    return formats.from_awq(
        codes, zeros, scales, group_size=_group_size(given, shape[1], len(scales))
    )


def _fp8(given: FileSettings, parts: Parts, shape: tuple[int, ...]) -> Weight:
    scale = parts.pop("weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale")
    # GPTQModel, whose settings name a method, may store what it multiplied the weights by.
    usual = "inverse" if given.get("weight_scale_method") else "multiplier"
    given.only("weight_scale_semantics", "multiplier", "inverse")
    if given.get("weight_scale_semantics", usual) == "inverse":
        scale = _reciprocal(scale)
    if scale.ndim == 2 and given.get("weight_block_size"):
        block = _block(given, "weight_block_size")
        return formats.from_fp8(parts.pop("weight"), scale, block=block)
    return formats.from_compressed_tensors(parts.pop("weight"), scale)


def _mxfp4(given: FileSettings, parts: Parts, shape: tuple[int, ...]) -> Weight:
    return formats.from_mxfp4(parts.pop("weight_blocks"), parts.pop("weight_scales"))


def _model_optimizer(given: FileSettings, parts: Parts, shape: tuple[int, ...]) -> Weight:
    """NVIDIA's, which is NVFP4 or FP8."""
    codes, scale = parts.pop("weight"), parts.pop("weight_scale")
    if codes.dtype == U8:
        return formats.from_nvfp4(codes, scale, parts.pop("weight_scale_2"))
    return formats.from_compressed_tensors(codes, scale)


def _reciprocal(scale: Array) -> Array:
    with np.errstate(all="ignore"):
        result = np.asarray(1 / scale.astype(F32))
    if not np.isfinite(result).all():
        raise InvalidFile("its scales are divisors, and one of them is zero or NaN")
    return result


def _block(given: FileSettings, key: str) -> Any:
    sizes = given.get(key)
    return list(map(as_count, sizes)) if isinstance(sizes, list) else sizes


def _compressed(given: FileSettings, parts: Parts, shape: tuple[int, ...]) -> Weight:
    given.only("format", *_COMPRESSED_FORMATS, *_FP4_FORMATS, "mixed-precision")
    FileSettings(given.table("sparsity_config"), "").only("format", "dense")
    codes, scale = (
        parts.pop("weight_packed" if "weight_packed" in parts else "weight"),
        parts.pop("weight_scale"),
    )
    parts.pop("weight_shape", None)
    if "weight_global_scale" in parts:
        return formats.from_nvfp4(codes, scale, _reciprocal(parts.pop("weight_global_scale")))
    if codes.dtype == U8 and scale.dtype in (U8, E8M0):
        return formats.from_mxfp4(codes, scale)
    group = _matching_group(given, given.get(_MODULE), codes, shape[1])
    group.only("format", *_COMPRESSED_FORMATS)
    own = FileSettings(group.table("weights"))
    if own.get("strategy") == "block":
        return formats.from_fp8(codes, scale, block=_block(own, "block_structure"))
    return formats.from_compressed_tensors(
        codes, scale, parts.pop("weight_zero_point", None), parts.pop("weight_g_idx", None),
        weight_shape=shape, bits=own.size("num_bits"),
        group_size=_group_size(own, shape[1], scale.shape[-1] if scale.ndim else 1),
    )  # fmt: skip


def _matching_group(given: FileSettings, module: str, codes: Array, k: int) -> FileSettings:
    """Of the groups of layers whose codes would look like these, returns the one that targets the
    module most closely. Its name may have changed with transformers' version, so none need."""
    table = given.table("config_groups")
    groups = [FileSettings(FileSettings(table).table(name)) for name in table]
    fitting = [group for group in groups if _describes(group, codes, k)]
    if not fitting:
        raise InvalidFile(f"no entry of config_groups describes its codes of {codes.dtype}")
    return min(fitting, key=partial(_precedence, module))


def _describes(group: FileSettings, codes: Array, k: int) -> bool:
    if not (settings := group.table("weights")):  # it quantizes only activations
        return False
    own = FileSettings(settings)
    if (own.only("type", "int", "float") == "float") != (codes.dtype in NARROW_FLOATS):
        return False
    return codes.dtype != I32 or codes.shape[-1:] == (-(-k * own.size("num_bits") // 32),)


def _precedence(module: str, group: FileSettings) -> tuple[int, str]:
    """As in compressed-tensors: an exact name, then expressions in their sorted order, and then a
    class. The least comes first."""
    targets = group.get("targets", [])
    targets = list(map(str, targets)) if isinstance(targets, list) else []
    try:
        matches = [t for t in targets if t.startswith("re:") and re.match(t[3:], module)]
    except re.error as error:
        raise InvalidFile(f"config_groups has a bad expression: {error}") from None
    if module in targets:
        return 0, ""
    if matches:
        return 1, min(matches)
    kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
    return 2 if kind in targets else 3, ""


_READERS = {
    "gptq": _gptq, "awq": _awq, "fp8": _fp8, "compressed-tensors": _compressed, "mxfp4": _mxfp4,
    "modelopt": _model_optimizer,
}  # fmt: skip
