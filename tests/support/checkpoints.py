"""Writes language models' checkpoints, with none of qcc's code: random ones, and GGUF from them."""

import json

import gguf
import ml_dtypes  # noqa: F401 - it lets safetensors give bfloat16
import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

SMALL = {
    "vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 700, "rope_theta": 500.0, "tie_word_embeddings": False,
}  # fmt: skip
LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ARCHITECTURES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": {"model_type": "llama", "rope_scaling": LLAMA3},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", "rope_scaling": YARN},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "gemma3": {
        "model_type": "gemma3_text", "sliding_window": 5, "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 16, "rope_local_base_freq": 100.0, "tie_word_embeddings": True,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "final_logit_softcapping": 3.0,
    },
}  # fmt: skip
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def shapes(config):
    width, hidden, depth = (config[k] for k in ("hidden_size", "intermediate_size", "head_dim"))
    q, kv = (config[k] * depth for k in ("num_attention_heads", "num_key_value_heads"))
    kind, table = config["model_type"], (config["vocab_size"], width)
    layer = {
        "self_attn.q_proj": (q, width), "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width), "self_attn.o_proj": (width, q),
        "mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden), "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }  # fmt: skip
    if kind in ("qwen3", "gemma3_text"):
        layer |= {"self_attn.q_norm": (depth,), "self_attn.k_norm": (depth,)}
    if kind == "gemma3_text":
        layer |= {f"{when}_feedforward_layernorm": (width,) for when in ("pre", "post")}
    layer = {f"{name}.weight": shape for name, shape in layer.items()}
    if kind == "qwen2":
        layer |= {f"self_attn.{x}_proj.bias": (q if x == "q" else kv,) for x in "qkv"}
    found = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    for number in range(config["num_hidden_layers"]):
        found |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return found if config["tie_word_embeddings"] else found | {"lm_head.weight": table}


def random_tensors(config, dtype="float32"):
    """Yields each tensor's name and values."""
    random, ones = np.random.default_rng(0), config["model_type"] != "gemma3_text"
    for name, shape in shapes(config).items():
        values = random.standard_normal(shape, np.float32)
        values = values * shape[1] ** -0.5 if shape[1:] else values / 4 + (ones and "norm" in name)
        yield name, values.astype(dtype)


def write_folder(folder, config, tensors, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    names = names if shards > 1 else ["model.safetensors"]
    places = {name: names[n % shards] for n, name in enumerate(tensors)}
    for file in names:
        own = {n: np.ascontiguousarray(t) for n, t in tensors.items() if places[n] == file}
        save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_tokenizer(folder, template=TEMPLATE):
    """A byte-level BPE of 300 tokens, in which a space and two thirds of a euro sign are one."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ġ", "â"), ("Ġâ", "Ĥ"), *((a, b) for a in "Ġthe" for b in "aeiouthnsr")]
    tokens = ["<s>", "</s>", *letters, *(a + b for a, b in merges)]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(tokens)}, merges))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(tokens[:2])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    made.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return made


def read_folder(folder):
    config = json.loads((folder / "config.json").read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return config, load_file(folder / "model.safetensors")


def write_gguf(path, config, tensors, type_="F32", tokenizer=None, edit=None, **options):
    """Converts as llama.cpp does. `tokenizer` is a folder and the name of its pre-tokenizer. A
    tensor of bytes is taken as blocks already."""
    kind = {"mistral": "llama", "gemma3_text": "gemma3"}.get(k := config["model_type"], k)
    writer = gguf.GGUFWriter(path, kind, **options)
    _add_settings(writer, config)
    if tokenizer:
        _add_tokenizer(writer, *tokenizer)
    else:
        writer.add_tokenizer_model("no_vocab")
    architecture = next(a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, values in tensors.items() if isinstance(tensors, dict) else tensors:
        is_blocks = values.dtype == np.uint8
        if not is_blocks:
            values = values.astype(np.float32) + (kind == "gemma3" and "norm" in name)
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            heads = values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:])
            values = heads.swapaxes(1, 2).reshape(values.shape)
        own = gguf.GGMLQuantizationType[type_ if values.ndim == 2 else "F32"]
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(name, values if is_blocks else gguf.quantize(values, own), raw_dtype=own)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_settings(writer, config):
    for add, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_key_length, "head_dim"),
        (writer.add_value_length, "head_dim"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_sliding_window, "sliding_window"),
        (writer.add_sliding_window_pattern, "sliding_window_pattern"),
        (writer.add_rope_freq_base_swa, "rope_local_base_freq"),
        (writer.add_final_logit_softcapping, "final_logit_softcapping"),
    ):
        if config.get(key):
            add(config[key])
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") == "llama3":
        writer.add_tensor("rope_freqs.weight", llama3_divisors(config).astype(np.float32))
    elif scaling:
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling["rope_type"]))
        writer.add_rope_scaling_factor(scaling["factor"])
        if trained := scaling.get("original_max_position_embeddings"):
            writer.add_rope_scaling_orig_ctx_len(trained)


def llama3_divisors(config):
    scaling, depth = config["rope_scaling"], config["head_dim"]
    waves = 2 * np.pi * config["rope_theta"] ** (np.arange(0, depth, 2) / depth)
    ends = [scaling["low_freq_factor"], scaling["high_freq_factor"]]
    turns = scaling["original_max_position_embeddings"] / waves
    return 1 / np.interp(turns, ends, [1 / scaling["factor"], 1])


def _add_tokenizer(writer, folder, pre):
    whole = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    vocabulary, added = whole["model"]["vocab"], {t["id"] for t in whole["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3 if n in added else 1 for n in range(len(vocabulary))])
    merges = whole["model"]["merges"]
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    bos, eos = (settings[f"{role}_token"] for role in ("bos", "eos"))
    writer.add_bos_token_id(vocabulary[bos])
    writer.add_eos_token_id(vocabulary[eos if isinstance(eos, str) else eos["content"]])
    writer.add_add_bos_token((whole["post_processor"] or {}).get("type") == "TemplateProcessing")
    writer.add_chat_template(settings["chat_template"])


def rounded(tensors, type_):
    kind = gguf.GGMLQuantizationType[type_]
    matrices = {n: gguf.quantize(t, kind) for n, t in tensors.items() if t.ndim == 2}
    return tensors | {name: gguf.dequantize(blocks, kind) for name, blocks in matrices.items()}


def llama_logits(config, tensors, ids):
    """Llama 3 in float64, one head at a time, with RoPE as a product of complex numbers."""
    depth, count = config["head_dim"], len(ids)
    rates = config["rope_theta"] ** -np.linspace(0, 1, depth // 2, False) / llama3_divisors(config)
    turns = np.exp(1j * np.outer(range(count), rates))

    def weight(name):
        return tensors[f"{prefix}{name}.weight"].astype(float)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + config["rms_norm_eps"]) * weight(name)

    def turned(x):
        return (x[:, : depth // 2] + 1j * x[:, depth // 2 :]) * turns

    x = tensors["model.embed_tokens.weight"][ids].astype(float)
    for prefix in (f"model.layers.{n}." for n in range(config["num_hidden_layers"])):  # noqa: B007
        y, heads = norm(x, "input_layernorm"), []
        q, k, v = (y @ weight(f"self_attn.{n}_proj").reshape(-1, depth, len(y.T)).mT for n in "qkv")
        for head, own in enumerate(q):
            shared = head * len(k) // len(q)
            scores = np.tril(np.exp((turned(own) @ turned(k[shared]).conj().T).real / depth**0.5))
            heads.append(scores / scores.sum(1, keepdims=True) @ v[shared])
        x = x + np.hstack(heads) @ weight("self_attn.o_proj").T
        y = norm(x, "post_attention_layernorm")
        gate, up = (y @ weight(f"mlp.{name}_proj").T for name in ("gate", "up"))
        x = x + gate / (1 + np.exp(-gate)) * up @ weight("mlp.down_proj").T
    prefix = ""
    return norm(x, "model.norm") @ weight("lm_head").T
