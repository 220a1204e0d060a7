"""Each family against transformers: from a folder, and through llama.cpp's own converter."""

import copy
import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qcc
from examples import gpt2
from qcc import llm
from qcc.llm import architecture, layers
from tests.llm.reading import layers_of
from tests.support import families, llama_cpp
from tests.support.data import assert_same_bits
from tests.support.families import FAMILIES, TOKENS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_matches(source, expected, **options):
    model = llm.load(source, precision="exact", **options)
    session, ids = model.session(), TOKENS[: len(expected)]
    rows = [session.feed(ids[:-9], all_logits=True), *(session.feed([n]) for n in ids[-9:])]
    assert np.abs(np.vstack(rows) - expected).max() < 2e-5 * np.abs(expected).max()
    session.rewind(len(ids) - 2)
    together = model.feed_many(
        [model.session(), session, model.session()], [ids[::-1], ids[-2:], ids]
    )
    assert_same_bits(together[1:], np.array([rows[-1]] * 2))


@pytest.mark.sweep("name", quick=3)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_folder(name, tmp_path):
    peer = families.random_model(name)
    assert_matches(families.saved(peer, tmp_path), families.logits_of(peer))


@pytest.mark.slow
def test_every_family_through_llama_cpps_converter(tmp_path):
    peers = {tmp_path / str(n): families.random_model(name) for n, name in enumerate(FAMILIES)}
    llama_cpp.convert([families.saved(peer, folder) for folder, peer in peers.items()])
    for folder, peer in peers.items():
        assert_matches(folder / "model.gguf", families.logits_of(peer))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text", "gpt_oss", "qwen3_5_moe_text"])
def test_rounded_weights_and_a_narrow_cache(name, tmp_path):
    """Rounding may flip an expert, so the median row counts."""
    folder = families.saved(families.random_model(name), tmp_path)
    exact, fast = (llm.load(folder, weights="Q8_0", precision=p) for p in ("exact", "fast"))
    assert 2 in {given.dtype.itemsize for given in fast.program.signature.inputs}
    expected, actual = (m.session().feed(TOKENS, all_logits=True) for m in (exact, fast))
    assert np.median(np.linalg.norm(actual - expected, axis=1)) < 0.1 * np.linalg.norm(expected[0])
    (session := fast.session()).feed(TOKENS[:45])
    assert_same_bits(session.feed(TOKENS[45:47], all_logits=True), actual[45:47])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "granitemoehybrid:dense", "deepseek_v3"])
def test_on_a_simulated_gpu(name, tmp_path):
    peer = families.random_model(name)
    model = llm.load(
        families.saved(peer, tmp_path), precision="exact", target="sm_80", simulate=True
    )
    session, expected = model.session(), families.logits_of(peer, TOKENS[:5])
    rows = session.feed(TOKENS[:4], all_logits=True), session.feed(TOKENS[4:5])
    np.testing.assert_allclose(np.vstack(rows), expected, atol=1e-4)
    session.rewind(3)
    both = model.feed_many([model.session(), copy.copy(session)], [TOKENS[:2], TOKENS[3:4]])
    np.testing.assert_allclose(both, expected[[1, 3]], atol=1e-4)


def test_long_rope_follows_a_sequences_length(tmp_path):
    peer = families.random_model("phi3:long")
    model = llm.load(families.saved(peer, tmp_path), precision="exact")
    session, other = model.session(), model.session()
    other.feed(TOKENS)
    for length in 100, 101, 150, 60:
        session.rewind(min(session.length, length - 1))
        expected = families.logits_of(peer, TOKENS[:length])[-1]
        np.testing.assert_allclose(
            session.feed(TOKENS[session.length : length]), expected, atol=1e-4
        )


_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 5, 5]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("qwen3_vl", {"head_dim": 32, "rope_parameters": _MROPE}, _VISION),
        ("qwen3_vl_moe", FAMILIES["qwen3_moe"] | {"rope_parameters": _MROPE}, _VISION),
        ("qwen3_5", FAMILIES["qwen3_5_text"], _VISION),
        ("gemma4", FAMILIES["gemma4_text"], {"num_hidden_layers": 1, "hidden_size": 48}),
    ],
)
def test_the_text_model_inside_a_multimodal_one(kind, text, vision, tmp_path):
    text = json.loads(json.dumps(families.SMALL | text))
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    peer = transformers.AutoModelForImageTextToText.from_config(config)
    families.randomized(peer.get_decoder())
    peer = peer.to(torch.float32).eval()
    assert_matches(families.saved(peer, tmp_path), families.logits_of(peer))


def _fp4(random, *shape):
    """Returns pairs of codes, and their values."""
    codes = random.integers(16, size=shape, dtype="u1")
    return codes[..., ::2] | codes[..., 1::2] << 4, codes.view(ml_dtypes.float4_e2m1fn).astype("f4")


def _rewritten(folder, tensors, scheme):
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": scheme}))
    return folder


def test_gpt_oss_in_mxfp4(tmp_path, random):
    peer = families.random_model("gpt_oss")
    tensors = load_file(families.saved(peer, tmp_path) / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, k, n = tensors.pop(name).shape
        blocks, values = _fp4(random, experts, n, k // 32, 32)
        scales = random.integers(121, 124, blocks.shape[:-1], dtype="u1")
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values = (values * 2.0 ** (scales[..., None] - 127.0)).reshape(experts, n, k)
        peer.get_parameter(name).data[:] = torch.tensor(values).mT
    assert_matches(
        _rewritten(tmp_path, tensors, {"quant_method": "mxfp4"}), families.logits_of(peer)
    )


@pytest.mark.parametrize("method", ["modelopt", "compressed-tensors"])
def test_experts_in_nvfp4(method, tmp_path, random):
    folder = families.saved(families.random_model("qwen3_moe"), tmp_path)
    tensors, expected = load_file(folder / "model.safetensors"), []
    for expert in range(8):
        name = f"model.layers.0.mlp.experts.{expert}.up_proj.weight"
        n, k = tensors.pop(name).shape
        (pairs, values), overall = _fp4(random, n, k), np.float32(2.0**-expert)
        scales = random.uniform(1, 400, (n, k // 16)).astype(ml_dtypes.float8_e4m3fn)
        parts = {"_packed": pairs, "_global_scale": np.array([1 / overall])}
        parts = {"": pairs, "_scale_2": np.array(overall)} if method == "modelopt" else parts
        tensors |= {name + part: own for part, own in (parts | {"_scale": scales}).items()}
        expected.append(values * scales.astype("f4").repeat(16, 1) * overall)
    model = layers_of(_rewritten(folder, tensors, {"quant_method": method}))
    assert_same_bits(model.blocks[1].mlp.mlp.up.weight.dequantize(), np.array(expected), False)


def test_a_recipe_gives_more_bits_where_llama_cpp_does(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8}
    model = layers_of(families.saved(families.random_model("granite", **sizes), tmp_path), "q4_k_m")

    def bits(layer):
        size = layer.weight.nbytes * 256 // np.prod(layer.weight.shape)
        return {gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[f"Q{n}_K"]][1]: n for n in (4, 6)}[
            size
        ]

    attentions, mlps = model.blocks[::2], [block.mlp for block in model.blocks[1::2]]
    favoured = [6, 4, 4, 6, 4, 4, 6, 6]
    assert [bits(a.project.v) for a in attentions] == [bits(m.down) for m in mlps] == favoured
    assert {bits(m.up) for m in mlps} == {4} and bits(model.head.linear) == 6


@pytest.mark.parametrize(("is_normalized", "expected"), [(False, 6), (True, 8)])
def test_routing(is_normalized, expected):
    def routed(logits):
        router = layers.Router(lambda x: x, 2, is_normalized)
        values = np.float32([[6], [12], [np.nan], [np.nan]])
        y = layers.Experts(router, lambda x, ids: qcc.take(values, ids, 0))(logits)
        return y, router(logits)[1]

    logits = np.float32([np.log([4, 2, 1, 1]), [1, 3, 3, 3], [np.nan] * 4])
    y, ids = qcc.compile(routed, logits)(logits)
    assert y[0, 0] == pytest.approx(expected) and ids[1].tolist() == [1, 2]
    assert len(set(ids[2]) & {0, 1, 2, 3}) == 2


def test_an_edit_of_a_users_architecture_is_seen(tmp_path, monkeypatch):
    folder = families.saved(families.random_model("gpt2"), tmp_path)
    first = llm.load(folder, precision="exact").session().feed(TOKENS[:3])
    monkeypatch.setitem(architecture.OF_FOLDERS, "gpt2", None)

    @llm.register_architecture("gpt2")
    class Doubled(gpt2.Gpt2):
        def decoder(self, tensors):
            model = super().decoder(tensors)
            norm = model.head.norm._replace(weight=2 * model.head.norm.weight)
            return model._replace(head=model.head._replace(norm=norm._replace(bias=2 * norm.bias)))

    second = llm.load(folder, precision="exact").session().feed(TOKENS[:3])
    np.testing.assert_allclose(second, 2 * first, rtol=1e-6)


def test_what_cannot_be_registered():
    with pytest.raises(qcc.Error, match="above the class"):
        llm.register_architecture(gpt2.Gpt2)
    with pytest.raises(qcc.Error, match=r"subclass of llm\.Architecture"):
        llm.register_architecture("mine")(dict)
