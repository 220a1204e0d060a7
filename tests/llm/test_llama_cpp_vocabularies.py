"""Real vocabularies against llama.cpp's test files, built whole and started from the cache."""

import pytest

from qcc import llm
from qcc.llm.text.lazy import LazyTokenizer
from tests.support import llama_cpp

pytestmark = pytest.mark.slow

STOPS = {
    "command-r": {"<|END_OF_TURN_TOKEN|>", "<PAD>"},
    "deepseek-coder": {"<\uff5cend▁of▁sentence\uff5c>"},
    "falcon": {"<|endoftext|>"},
    "gemma-4": {"<eos>", "<turn|>", "<|tool_response>"},
    "gpt-2": {"<|endoftext|>"},
    "llama-bpe": {"<|end_of_text|>", "<|eot_id|>"},
    "llama-spm": {"</s>"},
    "mpt": {"<|endoftext|>"},
    "phi-3": {"<|endoftext|>", "<|end|>"},
    "qwen2": {"<|endoftext|>", "<|im_end|>"},
    "qwen35": {"<|endoftext|>", "<|im_end|>"},
    "refact": {"<|endoftext|>", "<fim_pad>", "<reponame>"},
    "starcoder": {"<|endoftext|>", "<fim_pad>"},
}


@pytest.mark.parametrize("name", STOPS)
def test_a_vocabulary(name, tmp_path, monkeypatch):
    monkeypatch.setenv("QCC_CACHE_DIR", str(tmp_path))
    path = llama_cpp.models() / f"ggml-vocab-{name}.gguf"
    content, mark = path.with_suffix(".gguf.inp").read_bytes().decode(), "\n__ggml_vocab_test__\n"
    texts = content.removesuffix(mark).split(mark)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    expected = [list(map(int, line.split())) for line in lines]
    for is_cached in False, True:
        tokenizer = llm.load_tokenizer(path)
        assert [tokenizer.encode(text, False) for text in texts] == expected
        assert {tokenizer.decode([token]) for token in tokenizer.stop_tokens} == STOPS[name]
        assert isinstance(tokenizer._inner, LazyTokenizer) == is_cached
