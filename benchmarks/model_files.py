"""Makes the GGUF files that language models are raced on, once, in `build/models`."""

import os
import shutil
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.support import checkpoints, llama_cpp

FOLDER = Path("build/models")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LLAMA_1B = {
    "model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
    "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64,
    "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "rope_theta": 5e5,
    "tie_word_embeddings": True,
}  # fmt: skip
SHAPES = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584,
        "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
        "linear_num_value_heads": 16, "tie_word_embeddings": True,
    },
    "LFM2-1.2B": {
        "model_type": "lfm2", "hidden_size": 2048, "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
}  # fmt: skip
"""What differs from transformers' defaults."""


def model_file(name, type_):
    path, whole = FOLDER / f"{name}-{type_}.gguf", FOLDER / f"{name}-F16.gguf"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        if not whole.exists():
            _write_whole(name, whole)
        quantize = Path(os.environ["LLAMA_CPP"], "llama-quantize")
        subprocess.run([quantize, whole, path, type_], check=True, capture_output=True)
    return path


def downloaded(repository):
    return Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))


def _write_whole(name, path):
    if name == "Llama-1B":
        checkpoints.write_gguf(path, LLAMA_1B, checkpoints.random_tensors(LLAMA_1B), "F16")
    elif name.startswith("SmolLM2"):
        folder = downloaded(f"HuggingFaceTB/{name}-Instruct")
        checkpoints.write_gguf(path, *checkpoints.read_folder(folder), "F16", (folder, "smollm"))
    else:
        folder = FOLDER / name
        if name in SHAPES:
            _write_random(folder, **SHAPES[name])
        else:
            shutil.copytree(downloaded(GRANITE), folder, copy_function=os.symlink)
        llama_cpp.convert([folder], "f16")
        (folder / "model.gguf").rename(path)
        shutil.rmtree(folder)


def _write_random(folder, model_type, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    transformers.AutoModelForCausalLM.from_config(config).half().save_pretrained(folder)
