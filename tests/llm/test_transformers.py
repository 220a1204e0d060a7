"""Logits against transformers': each architecture exactly, and real models in their KL bound."""

import json

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download

from qcc import llm
from tests.support import checkpoints as made

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

STORY = (
    "The lighthouse keeper rose before dawn, as he had for thirty years, and climbed the stairs to "
    "put out the lamp. Below him the fishing boats were leaving the harbour, one after another. He "
    "counted eleven, wrote the number in his book, and went down to make coffee. What is 17 + 25?"
)


def reference(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=torch.float32, attn_implementation="eager")


def logits_of(peer, ids):
    with torch.no_grad():
        return peer(torch.tensor([ids])).logits[0].numpy()


def in_steps(model, ids, first):
    """A prefill, and then one token at a time."""
    session = model.session()
    rows = [session.feed(ids[:first], all_logits=True), *(session.feed([n]) for n in ids[first:])]
    return np.vstack(rows)


@pytest.mark.parametrize("name", made.ARCHITECTURES)
def test_an_architecture_in_both_formats(name, tmp_path, random):
    config = made.SMALL | made.ARCHITECTURES[name]
    tensors, ids = dict(made.random_tensors(config)), random.integers(300, size=75).tolist()
    peer = reference(folder := made.write_folder(tmp_path / "old", config, tensors, shards=3))
    peer.save_pretrained(tmp_path / "new")  # which spells the settings as transformers now does
    expected = logits_of(peer, ids)
    for source in folder, tmp_path / "new", made.write_gguf(tmp_path / "m.gguf", config, tensors):
        actual = in_steps(llm.load(source, precision="exact"), ids, 70)
        assert np.abs(actual - expected).max() < 2e-5 * np.abs(expected).max()


def divergence(expected, actual):
    p, q = (torch.tensor(x).double().log_softmax(-1) for x in (expected, actual))
    return (p.exp() * (p - q)).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("size", "cache", "bound"),
    [("135M", None, 0.006), ("360M", None, 0.006), ("135M", "int8", 0.01)],
)
def test_a_real_model_is_within_its_bound(size, cache, bound):
    name, kind = f"HuggingFaceTB/SmolLM2-{size}-Instruct", gguf.GGMLQuantizationType.Q4_0
    model = llm.load(name, weights="Q4_0", cache=cache)
    peer = reference(folder := snapshot_download(name, allow_patterns=["*.json", "model.safe*"]))
    for weight in (p.data for p in peer.parameters() if p.ndim == 2):
        weight[:] = torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    messages = [{"role": "user", "content": STORY}]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    text = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert model.tokenizer.chat_text(messages) == text
    ids = model.tokenizer.prompt(text)
    assert ids == theirs(text).input_ids
    expected = logits_of(peer, ids)
    for first in len(ids), 1:
        assert divergence(expected, in_steps(model, ids, first)) < bound


def test_the_text_model_of_a_multimodal_gemma(tmp_path, random):
    config = made.SMALL | made.ARCHITECTURES["gemma3"]
    tensors, ids = dict(made.random_tensors(config)), random.integers(300, size=9).tolist()
    expected = logits_of(reference(made.write_folder(tmp_path / "text", config, tensors)), ids)
    nested = {f"language_model.{name}": values for name, values in tensors.items()}
    nested["vision_tower.patches.weight"] = np.ones((2, 2), "f4")
    folder = made.write_folder(tmp_path / "both", {}, nested)
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": config}))
    actual = llm.load(folder, precision="exact").session().feed(ids, all_logits=True)
    assert np.abs(actual - expected).max() < 2e-5 * np.abs(expected).max()
