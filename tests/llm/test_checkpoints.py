"""Reading checkpoints: as users save them, quantized, and damaged. Nothing here is compiled."""

import json
import shutil
import struct
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qcc
from qcc import llm
from qcc.llm import trees
from qcc.llm.checkpoints import open_checkpoint
from qcc.llm.decoder import Config
from tests.formats.test_weights import words
from tests.llm.reading import layers_of
from tests.support import checkpoints as made


def dense(source, format_=None):
    leaves = trees.parts(layers_of(source, format_), np.ndarray | qcc.formats.Weight)
    return [w.dequantize() if isinstance(w, qcc.formats.Weight) else w for w in leaves]


def assert_same_weights(source, other):
    for mine, theirs in zip(dense(source), dense(other), strict=True):
        np.testing.assert_array_equal(mine, theirs)


def test_split_files_and_shards(config, tensors, folder, tmp_path):
    made.write_gguf(tmp_path / "m.gguf", config, tensors, split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    for source in *parts, made.write_folder(tmp_path / "shards", config, tensors, 4):
        assert_same_weights(source, folder)
    parts[1].unlink()
    with pytest.raises(qcc.Error, match="m-00002-of-00003"):
        llm.load(parts[0])


def test_files_as_users_save_them(folder, file, tmp_path):
    for path in folder.iterdir():
        (tmp_path / path.name).symlink_to(path)
    for path in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1)
        path.unlink()
        path.write_text(text, "utf-8-sig", newline="\r\n")
    assert_same_weights(tmp_path, folder)
    assert_same_weights((tmp_path / "m.gguf").rename(tmp_path / "M.GGUF"), file)
    assert llm.load_tokenizer(tmp_path).encode("the") == llm.load_tokenizer(file).encode("the")


def test_weights_are_rounded_as_a_gguf_file_has_them(folder, file):
    for mine, theirs in zip(dense(folder, "q4_0"), dense(file), strict=True):
        np.testing.assert_array_equal(mine, theirs)


def _grouped(random, shape, groups):
    codes, zero = (
        random.integers(16, size=shape),
        random.integers(1, 16, (shape[0], shape[1] // 32)),
    )
    scale = random.uniform(0.01, 0.1, zero.shape).astype("f2")
    return codes, zero, scale, (codes - zero[:, groups]).astype("f4") * scale[:, groups]


def _gptq(random, shape, less=1):
    groups = (random.permutation(shape[1]) // 32).astype("i4")
    codes, zero, scale, values = _grouped(random, shape, groups)
    parts = {"qweight": words(codes, 4).T, "qzeros": words(zero.T - less, 4), "scales": scale.T}
    return parts | {"g_idx": groups}, values


def _awq(random, shape):
    codes, zero, scale, values = _grouped(random, shape, np.arange(shape[1]) // 32)
    order = (np.arange(0, shape[0], 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    codes, zero = (words(part[order].T, 4) for part in (codes, zero))
    return {"qweight": codes, "qzeros": zero, "scales": scale.T}, values


def _compressed(random, shape):
    codes, zero, scale, values = _grouped(random, shape, np.arange(shape[1]) // 32)
    parts = {"weight_packed": words(codes, 4), "weight_zero_point": words(zero.T, 4).T}
    return parts | {"weight_scale": scale, "weight_shape": np.array(shape)}, values


def _fp8(random, shape):
    codes = random.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn)
    scale = random.uniform(0.1, 1, (shape[0] // 16, shape[1] // 32)).astype("f4")
    values = codes.astype("f4") * scale.repeat(16, 0).repeat(32, 1)
    return {"weight": codes, "weight_scale_inv": scale}, values


def _inverse_fp8(scale_shape, spread):
    """GPTQModel's, which stores what the weights were multiplied by."""

    def pack(random, shape):
        codes = random.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn)
        scale = np.asarray(2.0 ** random.integers(1, 12, scale_shape(*shape)), "f4")
        return {"weight": codes, "weight_scale_inv": scale}, codes.astype("f4") / spread(scale)

    return pack


def _two_groups(random, shape):
    """The feed-forward block has FP8 in blocks, and the attention has integers."""
    if 96 not in shape:
        return _compressed(random, shape)
    parts, values = _fp8(random, shape)
    return {"weight": parts["weight"], "weight_scale": parts["weight_scale_inv"]}, values


def _with_cache_scales(random, shape):
    parts, values = _fp8(random, shape)
    return parts | dict.fromkeys(["input_scale", "k_scale", "v_scale"], np.ones(1, "f4")), values


def _blocks(*sizes):
    return {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": sizes}


INVERSE = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
GROUP = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}}
SCHEMES = {
    "gptq": (GPTQ, _gptq),
    "gptq_v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, lambda *given: _gptq(*given, less=0)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, _awq),
    "compressed": (
        {"quant_method": "compressed-tensors", "config_groups": {"a": GROUP}},
        _compressed,
    ),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, _fp8),
    "cache_scales": ({"quant_method": "fp8", "weight_block_size": [16.0, 32]}, _with_cache_scales),
    "inverse_tensor": (INVERSE, _inverse_fp8(lambda n, k: (), lambda s: s)),
    "inverse_row": (INVERSE, _inverse_fp8(lambda n, k: n, lambda s: s[:, None])),
    "inverse_block": (
        INVERSE | {"weight_block_size": [16, 32]},
        _inverse_fp8(lambda n, k: (n // 16, k // 32), lambda s: s.repeat(16, 0).repeat(32, 1)),
    ),
    "groups": (
        {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "config_groups": {
                "activations": {"targets": ["LlamaAttention"], "weights": None},
                "overridden": {"targets": ["Linear"], "weights": _blocks(32, 32)},
                "attention": GROUP | {"targets": ["re:.*self_attn.*"]},
                "mlp": {"targets": [r"re:model\.layers\.\d+\.mlp"], "weights": _blocks(16, 32)},
            },
        },
        _two_groups,
    ),
}


def quantized_folder(name, path, config, tensors, random, **changes):
    """Returns the folder, and the values that its tensors stand for."""
    (scheme, pack), stored, plain = SCHEMES[name], dict(tensors), dict(tensors)
    for key in (key for key in tensors if key.endswith("_proj.weight")):
        parts, plain[key] = pack(random, stored.pop(key).shape)
        stored |= {key.replace("weight", part): values for part, values in parts.items()}
    return made.write_folder(
        path, config | {"quantization_config": scheme | changes}, stored
    ), plain


@pytest.mark.parametrize("name", SCHEMES)
def test_a_quantized_folder(name, config, tensors, tmp_path, random):
    folder, plain = quantized_folder(name, tmp_path / "quantized", config, tensors, random)
    assert_same_weights(folder, made.write_folder(tmp_path / "plain", config, plain))


def test_gptqs_own_file_of_settings_counts(config, tensors, tmp_path, random):
    folder, plain = quantized_folder("gptq_v2", tmp_path / "q", config, tensors, random)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": GPTQ}))
    (folder / "quantize_config.json").write_text(json.dumps(SCHEMES["gptq_v2"][0]))
    assert_same_weights(folder, made.write_folder(tmp_path / "plain", config, plain))


def test_scales_for_an_8_bit_cache_are_not_needed(config, tensors, folder, tmp_path):
    names = "k_scale", "v_scale", "k_zero_point", "kv_scale", "k_proj.output_scale"
    extra = {f"model.layers.1.self_attn.{name}": np.ones(1, "f4") for name in names}
    assert_same_weights(made.write_folder(tmp_path, config, tensors | extra), folder)


def test_whole_numbers_may_be_written_as_floats(config, tensors, folder, tmp_path):
    floats = json.loads(json.dumps(config), parse_int=float)
    sources = made.write_folder(tmp_path, floats, tensors), folder
    first, second = (Config.of(layers_of(source), 2, 0) for source in sources)
    assert repr(first) == repr(second)


@pytest.mark.parametrize(
    ("scaling", "limit"),
    [
        (made.YARN | {"original_max_position_embeddings": 32}, 128),
        (made.YARN | {"original_max_position_embeddings": 8}, 32),
        ({"rope_type": "yarn", "factor": 4.0}, 128),
        ({"rope_type": "linear", "factor": 2.0}, 64),
        (made.LLAMA3, 32),
    ],
)
def test_a_rope_scaling_extends_the_context(scaling, limit, config, tensors, tmp_path):
    config = config | {"max_position_embeddings": 32, "rope_scaling": scaling}
    file = made.write_gguf(tmp_path / "m.gguf", config, tensors)
    for source in made.write_folder(tmp_path, config, tensors), file:
        with pytest.raises(qcc.Error, match=f"the model's limit is {limit}$"):
            llm.load(source, context=limit + 1)


YARN_GAIN = 1 + np.log(4) / 10


@pytest.mark.parametrize(
    ("key", "value", "gain"),
    [
        ("yarn_attn_factor", 1.5, 1.5),
        ("yarn_attn_factor", 1, 1),
        ("yarn_attn_factor", 1 / YARN_GAIN, YARN_GAIN),
        ("attn_factor", 1.5, 1.5 * YARN_GAIN),
        ("yarn_log_multiplier", 0.5, YARN_GAIN / (1 + np.log(4) / 20)),
    ],
)
def test_ggufs_settings_for_yarns_gain(key, value, gain, config, tensors, tmp_path):
    def edit(writer):
        writer.add_float32(f"llama.rope.scaling.{key}", value)

    config = config | {"rope_scaling": made.YARN}
    path = made.write_gguf(tmp_path / "m.gguf", config, tensors, edit=edit)
    assert layers_of(path).blocks[0].rope.gain == pytest.approx(gain)


def test_the_file_that_the_settings_name_is_read(config, tensors, folder, tmp_path):
    settings = config | {"transformers_weights": "tuned.safetensors"}
    made.write_folder(tmp_path, settings, {name: -t for name, t in tensors.items()})
    shutil.copy(folder / "model.safetensors", tmp_path / "tuned.safetensors")
    assert_same_weights(tmp_path, folder)


def test_no_tensor_of_a_tied_head_is_ignored(config, tensors, tmp_path):
    bias, config = np.arange(300, dtype="f4"), config | {"tie_word_embeddings": True}
    tied = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"], "lm_head.bias": bias}
    embedding, _, head, *_ = layers_of(made.write_folder(tmp_path, config, tied), "Q8_0")
    assert head.linear.weight is embedding.table.weight and (head.linear.bias == bias).all()
    path = made.write_gguf(
        tmp_path / "m.gguf", config, tensors, edit=lambda w: w.add_tensor("output.scale", bias)
    )
    with pytest.raises(qcc.Error, match=r"would ignore .*output\.scale"):
        llm.load(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq", "fp8"])
def test_a_quantized_folder_runs(name, config, tensors, tmp_path, random):
    folder, plain = quantized_folder(name, tmp_path, config, tensors, random)
    actual = llm.load(folder).session().feed([7])
    expected = made.llama_logits(config, plain, [7])[0]
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq", {"checkpoint_format": "marlin"}),
        ("awq", {"version": "gemv"}),
        ("fp8", {"quant_method": "hqq"}),
    ],
)
def test_an_unknown_scheme_is_refused(name, changes, config, tensors, tmp_path, random):
    with pytest.raises(qcc.Error, match=f"'{next(iter(changes.values()))}' is not supported"):
        llm.load(quantized_folder(name, tmp_path, config, tensors, random, **changes)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope' is not supported"),
        ({"quantization_config": {"transform_config": {"a": 1}}}, "transform_config"),
        ({"quantization_config": {"adapter": {"name": "lora"}}}, "adapter"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "'bitnet' is not supported"),
        ({"num_hidden_layers": 2.5}, "must be an integer"),
        ({"hidden_act": "relu2"}, "'relu2' is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 10**9}, "from 1 to 512"),
        ({"num_hidden_layers": 1}, "would ignore 9 of its tensors"),
        ({"num_hidden_layers": 3}, "layers.2.self_attn.o_proj.weight' is missing"),
        ({"intermediate_size": 64}, r"has shape \(96, 64\), and the settings imply"),
    ],
)
def test_settings_that_are_refused(changes, message, config, tensors, tmp_path):
    with pytest.raises(qcc.Error, match=message):
        llm.load(made.write_folder(tmp_path, config | changes, tensors))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "rwkv6"),
        ("tokenizer.ggml.pre", "new"),
        ("llama.rope.scaling.type", "longrope"),
        ("general.type", "adapter"),
    ],
)
def test_gguf_settings_that_are_refused(key, value, config, tensors, folder, tmp_path):
    path = made.write_gguf(
        tmp_path / "m.gguf",
        config,
        tensors,
        "F16",
        (folder, "gpt-2"),
        lambda w: w.add_string(key, value),
    )
    with pytest.raises(qcc.Error, match=f"{key} = '{value}' is not supported"):
        llm.load(path)


def test_a_damaged_header_is_refused_in_little_memory(file, tmp_path, seed, random):
    whole, path, refused = file.read_bytes(), tmp_path / "m.gguf", 0
    tracemalloc.start()
    for at in [8, 16, 24, *random.integers(7000, size=60)]:
        path.write_bytes(
            whole[:at] + struct.pack("<Q", 2 ** random.integers(20, 62)) + whole[at + 8 :]
        )
        try:
            layers_of(path)
            llm.load_tokenizer(path).encode("a")
        except qcc.Error:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 40 and peak < 2**25


def test_every_flipped_bit_of_a_tensors_type_or_offset_is_refused(config, tensors, tmp_path):
    path = made.write_gguf(tmp_path / "m.gguf", config, tensors, "Q8_0")
    whole, name = path.read_bytes(), b"blk.0.attn_v.weight"
    start = whole.index(name) + len(name) + 4 + 2 * 8
    for bit in [*range(8), *range(32, 56)]:
        damaged = bytearray(whole)
        damaged[start + bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with pytest.raises(qcc.Error, match=r"damaged|not supported"):
            open_checkpoint(path)


def test_tensors_may_lie_in_any_order_and_far_apart(file, tmp_path):
    whole, reader = bytearray(file.read_bytes()), gguf.GGUFReader(file)
    moved, end = reader.tensors[2], len(whole) + 4096
    start, size = moved.data_offset, moved.n_bytes
    whole += bytes(4096) + whole[start : start + size]
    whole[start : start + size] = bytes(size)
    place = moved.field.offset + sum(part.nbytes for part in moved.field.parts[:-1])
    struct.pack_into("<Q", whole, place, end - reader.data_offset)
    (path := tmp_path / "m.gguf").write_bytes(whole)
    assert_same_weights(path, file)


def test_a_split_with_a_wrong_part(config, tensors, tmp_path):
    made.write_gguf(tmp_path / "m.gguf", config, tensors, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    contents = second.read_bytes(), third.read_bytes()
    for order, message in ((0, 0), "a tensor of one name"), ((1, 0), "split.no is 2"):
        second.write_bytes(contents[order[0]])
        third.write_bytes(contents[order[1]])
        with pytest.raises(qcc.Error, match=message):
            llm.load(first)


def test_shards_that_disagree_with_each_other_or_their_index(config, tensors, tmp_path):
    bias = {"model.layers.0.self_attn.q_proj.bias": np.ones(64, "f4")}
    made.write_folder(tmp_path, config, bias | tensors, 2)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    save_file(load_file(second) | {name: -t for name, t in bias.items()}, second)
    with pytest.raises(qcc.Error, match="two different tensors named"):
        llm.load(tmp_path)
    for path in first, second:
        save_file({name: t for name, t in load_file(path).items() if name not in bias}, path)
    with pytest.raises(qcc.Error, match=r"q_proj\.bias', which is in none of the shards"):
        llm.load(tmp_path)


def test_safetensors_that_overlap(config, tensors, tmp_path):
    path = made.write_folder(tmp_path, config, tensors) / "model.safetensors"
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    header["lm_head.weight"] = header["model.embed_tokens.weight"]
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + whole[end:])
    with pytest.raises(qcc.Error, match="damaged"):
        llm.load(tmp_path)


@pytest.mark.parametrize("name", ["m.gguf", "model.safetensors"])
@pytest.mark.parametrize("size", [0, 6, 100, -1000])
def test_a_truncated_file(name, size, file, tmp_path):
    folder = shutil.copytree(file.parent, tmp_path / "m")
    (path := folder / name).write_bytes(path.read_bytes()[:size])
    with pytest.raises(qcc.Error, match=f"{name}: .*(truncated|not a GGUF)"):
        llm.load(path if name == "m.gguf" else folder)


@pytest.mark.parametrize("shard", ["../model.safetensors", "/model.safetensors", "..", 3])
def test_a_shard_must_lie_beside_its_index(shard, config, tensors, tmp_path):
    index = made.write_folder(tmp_path, config, tensors, 2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
    with pytest.raises(qcc.Error, match="a shard must be a file beside it"):
        llm.load(tmp_path)
