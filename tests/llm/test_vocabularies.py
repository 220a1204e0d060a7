"""What a checkpoint's files say about its tokens, and starting a tokenizer from the cache."""

import json

import pytest

from qcc import llm
from qcc.llm.text import lazy
from tests.support import vocabularies as made
from tests.support.vocabularies import CONTROL, NORMAL, USER_DEFINED

MESSAGES = [{"role": "user", "content": "hi"}]
GEMMA = {"<eos>": CONTROL, "</s>": USER_DEFINED}
HARMONY = "<|end|>", "<|call|>", "<|return|>"


def stops(source):
    tokenizer = llm.load_tokenizer(source)
    return {tokenizer.decode([token]) for token in tokenizer.stop_tokens}


@pytest.mark.parametrize(
    ("extra", "eos", "expected"),
    [
        (GEMMA | {"<end_of_turn>": CONTROL}, "<end_of_turn>", "<eos> <end_of_turn>"),
        (GEMMA | {"<end_of_turn>": NORMAL}, "<eos>", "<eos> <end_of_turn>"),
        ({"<|im_end|>": USER_DEFINED, "<|a|>": CONTROL}, "<|a|>", "</s> <|im_end|> <|a|>"),
        ({"<|endoftext|>": CONTROL, "</s>": NORMAL}, "<|endoftext|>", "<|endoftext|>"),
        (dict.fromkeys(HARMONY, CONTROL), "</s>", "</s> <|call|> <|return|>"),
    ],
)
def test_the_stop_tokens_of_a_gguf_file(extra, eos, expected, tmp_path):
    made.pieces_gguf(tmp_path / "v.gguf", extra, {"tokenizer.ggml.eos_token_id": eos})
    assert stops(tmp_path / "v.gguf") == set(expected.split())


def test_control_tokens_of_the_wrong_kind(tmp_path):
    tags = ["<bos>", "<start_of_turn>", "<end_of_turn>"]
    settings = {"tokenizer.ggml.bos_token_id": "<bos>", "tokenizer.chat_template": tags[1]}
    tokens = made.pieces_gguf(tmp_path / "v.gguf", dict.fromkeys(tags, NORMAL), settings)
    ids = llm.load_tokenizer(tmp_path / "v.gguf").encode("".join(tags), add_special=False)
    assert [tokens[token] for token in ids] == tags


def test_a_folder_stops_only_where_it_says(tmp_path):
    made.byte_level_folder(tmp_path, special=["<|end|>", "<|im_end|>"])
    assert stops(tmp_path) == {"</s>"}
    made.write_json(tmp_path, config={"text_config": {"eos_token_id": 300}})
    assert stops(tmp_path) == {"</s>", "<|end|>"}
    made.write_json(tmp_path, generation_config={"eos_token_id": [301]})
    assert stops(tmp_path) == {"</s>", "<|im_end|>"}


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens": {"<|tool|>": 302}},
        {"tokenizer_config": {"added_tokens_decoder": {"302": {"content": "<|tool|>"}}}},
    ],
)
def test_a_folders_side_files(files, tmp_path):
    made.write_json(made.byte_level_folder(tmp_path), tokenizer_config={})
    made.write_json(tmp_path, special_tokens_map={"bos_token": {"content": "<s>"}}, **files)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}<|tool|>")
    tokenizer = llm.load_tokenizer(tmp_path)
    assert tokenizer.prompt(tokenizer.chat_text(MESSAGES)) == [0, 302]


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (None, "▁ ▁hi </s> ▁a"),
        ("always", "▁hi </s> ▁a"),
        ("first", "▁hi </s> a"),
        ("never", "▁hi </s> a"),
    ],
)
def test_where_a_gguf_file_adds_spaces(scheme, expected, tmp_path):
    settings = {"tokenizer.ggml.metaspace.prepend_scheme": scheme} if scheme else {}
    tokens = made.pieces_gguf(tmp_path / "v.gguf", settings=settings)
    encode = llm.load_tokenizer(tmp_path / "v.gguf").encode
    assert [tokens[token] for token in encode(" hi</s>a", False)] == expected.split()
    assert [tokens[token] for token in encode("hi", False)] == [
        "hi" if scheme == "never" else "▁hi"
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"pre": "qwen2"}, ["Ã©"]),
        ({"pre": "gpt-2"}, ["e", "Ì", "ģ"]),
        ({"pre": "gpt-2", "normalizer.nfc": True}, ["Ã©"]),
    ],
)
def test_composed_characters(settings, expected, tmp_path):
    given = {"model": "gpt2", "merges": ["Ã ©"], **settings}
    kinds = dict.fromkeys([*"eÌģÃ©", "Ã©"], NORMAL)
    prefixed = {f"tokenizer.ggml.{name}": value for name, value in given.items()}
    tokens = made.write_vocabulary(tmp_path / "v.gguf", kinds, prefixed)
    assert [
        tokens[n] for n in llm.load_tokenizer(tmp_path / "v.gguf").encode("e\u0301")
    ] == expected


@pytest.fixture
def caching(tmp_path, monkeypatch):
    """Small vocabularies are cached as large ones are, and soon built whole."""
    monkeypatch.setenv("QCC_CACHE_DIR", str(tmp_path / "cache"))
    for name, value in ("_FEWEST_TOKENS", 0), ("_SHORT", 3), ("_COST_OF_A_TEXT", 0):
        monkeypatch.setattr(lazy, name, value)


@pytest.mark.seeds(2)
@pytest.mark.parametrize("kind", ["bytes", "pieces", "metaspace", "gguf"])
def test_a_cached_tokenizer_is_the_same(kind, caching, tmp_path, seed, random):
    source = tmp_path / "v.gguf" if kind == "gguf" else tmp_path
    if kind == "bytes":
        made.byte_level_folder(source, plain=["<b>"])
    elif kind == "gguf":
        made.pieces_gguf(source, {"<b>": USER_DEFINED}, {"tokenizer.chat_template": "a</s>"})
    else:
        made.pieces_folder(source, made.CHATML, "first" if kind == "metaspace" else None)
    whole = llm.load_tokenizer(source)
    parts = ["the", " ", "user", " user", "hi", "</s>", "<b>", "</", "s>", "€", "é", "\n", "tea"]
    for _ in range(8):
        expected, cached = whole.encode("a"), llm.load_tokenizer(source)
        assert cached.encode("a") == expected and isinstance(cached._inner, lazy.LazyTokenizer)
        for length in range(16):
            text = "".join(random.choice(parts, length))
            assert cached.encode(text) == whole.encode(text)
            ids = random.integers(310, size=length)
            assert cached.decode(ids, length % 2 > 0) == whole.decode(ids, length % 2 > 0)
        chat = whole.chat_text([{"role": "user", "content": text}])
        assert llm.load_tokenizer(source).prompt(chat) == whole.prompt(chat)


def test_an_edited_tokenizer_is_not_taken_from_the_cache(caching, tmp_path):
    path = made.byte_level_folder(tmp_path) / "tokenizer.json"
    assert len(llm.load_tokenizer(tmp_path).encode("<b>te", False)) == 4
    made.write_json(tmp_path, added_tokens={"<b>": 302})
    assert len(llm.load_tokenizer(tmp_path).encode("<b>te", False)) == 2
    description = json.loads(path.read_text())
    description["model"]["merges"].clear()
    made.write_json(tmp_path, tokenizer=description)
    assert len(llm.load_tokenizer(tmp_path).encode("<b>te", False)) == 3
