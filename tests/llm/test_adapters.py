"""PEFT adapters beside a model's weights, against the same update merged in float64."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import qcc
from qcc import llm
from tests.support import checkpoints as made

IDS, RANK = [5, 6, 7, 250, 6], 4
LORA = {"peft_type": "LORA", "r": RANK, "lora_alpha": 6, "lora_dropout": 0.1, "bias": "none"}
Q = "model.layers.0.self_attn.q_proj"


def write_adapter(folder, tensors, **settings):
    (folder / "adapter_config.json").write_text(json.dumps(LORA | settings))
    named = {f"base_model.model.{name}": np.ascontiguousarray(t) for name, t in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    return folder


def lora(tensors, random, scaling, targets=("_proj",)):
    """Returns an adapter's tensors, and the model's once they are merged."""
    adapter, merged = {}, dict(tensors)
    for name in (name for name in tensors if any(target in name for target in targets)):
        module, (rows, columns) = name.removesuffix(".weight"), tensors[name].shape
        up, down = (random.normal(0, 0.1, s).astype("f4") for s in ((rows, RANK), (RANK, columns)))
        if "embed" in name:
            adapter |= {f"{module}.lora_embedding_A": up.T, f"{module}.lora_embedding_B": down.T}
        else:
            adapter |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        merged[name] = tensors[name] + scaling(module) * up.astype(float) @ down
    return adapter, merged


def assert_logits(folder, config, merged):
    actual = llm.load(folder, precision="exact").session().feed(IDS, all_logits=True)
    np.testing.assert_allclose(actual, made.llama_logits(config, merged, IDS), atol=5e-5)


def test_lora_is_applied_and_follows_its_files(config, tensors, tmp_path, random):
    assert_logits(folder := made.write_folder(tmp_path, config, tensors), config, tensors)
    for settings, scaling in (
        ({}, lambda _: 6 / 4),
        ({"use_rslora": True}, lambda _: 6 / 2),
        ({"alpha_pattern": {r"1\.mlp\..*": 2}}, lambda name: 2 / 4 if "1.mlp" in name else 6 / 4),
    ):
        adapter, merged = lora(tensors, random, scaling, ("_proj", "embed", "lm_head"))
        assert_logits(write_adapter(folder, adapter, **settings), config, merged)


@pytest.mark.slow
def test_dora_and_whole_tensors_on_a_tied_model(config, tensors, tmp_path, random):
    config, embedding = config | {"tie_word_embeddings": True}, "model.embed_tokens.weight"
    base = {name: t for name, t in tensors.items() if name != "lm_head.weight"}
    adapter, merged = lora(base, random, lambda _: 6 / 4)
    for name in (name for name in base if "_proj" in name):
        magnitude = random.uniform(0.5, 2, len(base[name])).astype("f4")
        adapter[name.replace("weight", "lora_magnitude_vector")] = magnitude
        merged[name] *= (magnitude / np.linalg.norm(merged[name], axis=1))[:, None]
    whole = {name: base[name][::-1] for name in (embedding, "model.norm.weight")}
    write_adapter(made.write_folder(tmp_path, config, base), adapter | whole, use_dora=True)
    assert_logits(tmp_path, config, merged | whole | {"lm_head.weight": base[embedding]})


@pytest.mark.slow
def test_lora_on_rounded_weights_that_it_makes_large(config, tensors, tmp_path, random):
    small = {name: t * (2.0**-8 if "o_proj" in name else 1) for name, t in tensors.items()}
    adapter, merged = lora(made.rounded(small, "Q8_0"), random, lambda _: 2**22 / 4, ["v_proj"])
    write_adapter(made.write_folder(tmp_path, config, small), adapter, lora_alpha=2**22)
    actual = llm.load(tmp_path, weights="Q8_0").session().feed(IDS, all_logits=True)
    expected = made.llama_logits(config, merged, IDS)
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"peft_type": "IA3"}, {}, "'IA3' is not supported"),
        ({"init_lora_weights": "pissa"}, {}, "'pissa' is not supported"),
        ({"alora_invocation_tokens": [3]}, {}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, {}, "layer_replication"),
        ({"use_dora": True}, {}, "'lora_magnitude_vector' is missing"),
        ({"alpha_pattern": {"(": 1}}, {}, "bad expression"),
        ({}, {f"{Q}.lora_B.weight": np.ones((64, 5), "f4")}, r"must be floats of \(64, 4\)"),
        ({}, {f"{Q}.lora_E": np.ones(4, "f4")}, "would ignore its adapter's tensor 'lora_E'"),
        ({}, {"model.layers.2.mlp.up_proj.lora_A.weight": np.ones(4, "f4")}, "would ignore 1"),
    ],
)
def test_adapters_that_are_refused(settings, changes, message, config, tensors, tmp_path, random):
    adapter, _ = lora(tensors, random, lambda _: 1)
    write_adapter(made.write_folder(tmp_path, config, tensors), adapter | changes, **settings)
    with pytest.raises(qcc.Error, match=message):
        llm.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adapter_config.json", "lacks adapter_config.json"),
        ("adapter_model.safetensors", "lacks adapter_model.safetensors"),
        ("model.safetensors", "neither model.safetensors"),
        ("config.json", "in the folder of its base model"),
    ],
)
def test_an_adapter_with_a_file_missing(name, message, config, tensors, tmp_path, random):
    adapter, _ = lora(tensors, random, lambda _: 1)
    (write_adapter(made.write_folder(tmp_path, config, tensors), adapter) / name).unlink()
    with pytest.raises(qcc.Error, match=message):
        llm.load(tmp_path)
