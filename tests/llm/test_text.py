"""Tokenizers and chat templates."""

from dataclasses import replace

import gguf
import pytest
import tokenizers

import qcc
from qcc import llm
from qcc.llm.text.tokenizer import Stream

PARTS = [
    "the",
    " sea",
    "'s",
    " ",
    "  ",
    "\n",
    "\t",
    "12345",
    "€",
    "日本",
    "🙂",
    "<s>",
    "</s>",
    ".,",
]
MESSAGES = [{"role": "user", "content": "Hello {{ 1 }}"}]


def test_a_gguf_tokenizer_agrees_with_the_library(folder, file, seed, random):
    theirs, ours = (
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
        llm.load_tokenizer(file),
    )
    for _ in range(200):
        text = "".join(random.choice(PARTS, 8))
        assert ours.encode(text) == theirs.encode(text).ids
        assert ours.decode(ours.encode(text, add_special=False)) == text


def test_sentence_piece_joins_the_best_pair_and_falls_back_to_bytes(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    writer = gguf.GGUFWriter(tmp_path / "v.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * 5 + [float(score) for score in pieces.values()])
    writer.add_token_types([2, 3, 3, 6, 6] + [1] * len(pieces))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    ids = (tokenizer := llm.load_tokenizer(tmp_path / "v.gguf")).encode("abc éab")
    assert [tokens[n] for n in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "ab"]
    assert tokenizer.decode(ids[1:]) == "abc éab"


@pytest.mark.parametrize("source", ["folder", "file"])
def test_a_conversation_starts_with_one_bos(source, request):
    tokenizer = llm.load_tokenizer(request.getfixturevalue(source))
    assert (text := tokenizer.chat_text(MESSAGES)) == "<s>[user]Hello {{ 1 }}</s>[assistant]"
    assert [tokenizer.prompt(t).count(0) for t in (text, "plain")] == [1, 1]


def test_a_character_is_split_across_tokens(file):
    ids = (tokenizer := llm.load_tokenizer(file)).encode(" €", add_special=False)
    assert list(map(Stream(tokenizer, continues=True).push, ids)) == ["", " €"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "Python attribute '__class__'"),
        ("{{ messages[0].content.__reduce__() }}", "Python attribute '__reduce__'"),
        ("{{ '{0.__class__}'.format(messages) }}", "Python attribute '__class__'"),
        ("{{ messages[0].content.format.__globals__ }}", "Python attribute '__globals__'"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'a' * 10 ** 10 }}", "too large"),
        ("{{ 'a'.ljust(1500000000) | length }}", "too large"),
        pytest.param("{{ ([[1]] * 300000) | sum(start=[]) }}", "over 5 s", marks=pytest.mark.slow),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% if %}", "the chat template failed"),
        (None, "no chat template"),
    ],
)
def test_a_template_is_not_trusted(template, message, file):
    with pytest.raises(qcc.Error, match=message):
        replace(llm.load_tokenizer(file), template=template).chat_text(MESSAGES)
