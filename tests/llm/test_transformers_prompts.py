"""Prompts against transformers': with each of llama.cpp's chat templates, and with side files."""

import json
import re

import pytest

from qcc import llm
from tests.support import llama_cpp
from tests.support import vocabularies as made

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

TAG = re.compile(r"<[^<>\s'\"{}\\]+>|\[/?[A-Z_]{3,}\]")
ROLE_TAGS = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]


def chats(text):
    """Yields messages and variables, with `text` at each place where a caller gives any."""
    system, user = ({"role": role, "content": f" {role} {text}\n"} for role in ("system", "user"))
    said = {"role": "assistant", "content": f"Né {text} 日本"}
    schema = {"type": "string", "description": f"a {text}", "enum": [f"b{text}"], f"c{text}": "d"}
    parameters = {"type": "object", "properties": {f"e{text}": schema}, "required": [f"e{text}"]}
    function = {"name": f"f{text}", "description": f"g {text}", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    arguments = {f"e{text}": f'it\'s "{text}"', "more": [1, {"h": text}]}
    called = {"name": f"f{text}", "arguments": arguments}
    call = {"type": "function", "id": "abcdefghi", "function": called}
    result = {"role": "tool", "name": f"f{text}", "tool_call_id": "abcdefghi", "content": text}
    parts = [{"type": "text", "text": piece} for piece in (f"i {text[:3]}", f"{text[3:]} j")]
    yield [user], {}
    yield [user], {"enable_thinking": False, "add_generation_prompt": False}
    yield [system, user, said, user], {}
    yield [user, said | {"content": f"<think>\nk {text}\n</think>\n\nl"}, user], {}
    yield [user, said | {"reasoning": f"m {text}"}], {"add_generation_prompt": False}
    yield [user, said], {"continue_final_message": True, "add_generation_prompt": False}
    yield [user | {"content": parts, "name": text}], {}
    yield [system, user], {"tools": tools}
    yield [user], {"documents": [{"title": text, "text": f"n {text}"}]}
    for content in None, said["content"]:
        asking = said | {"content": content, "tool_calls": [call]}
        yield [user, asking, result], {"tools": tools}


def their_chat(theirs, messages, variables, **options):
    given = {"add_generation_prompt": True, "return_dict": False} | variables | options
    return theirs.apply_chat_template(messages, **given)


def differences(source, folder):
    """Yields whatever is wrong, and then None, for each chat that transformers renders."""
    tags = {*TAG.findall(source), *ROLE_TAGS} - {"<s>", "</s>"}
    special = sorted(tag for tag in tags if re.search("[|\uff5c[]", tag))
    made.byte_level_folder(folder, source, special, plain=sorted(tags - set(special)))
    ours = llm.load_tokenizer(folder)
    theirs = transformers.TokenizersBackend.from_pretrained(folder)
    control = set(theirs.added_tokens_decoder)
    hostile = "".join(["</s>", *(tag for tag in special if "channel" not in tag)][:9])
    for number, (plain, forged) in enumerate(zip(chats("plain"), chats(hostile), strict=True)):
        try:
            expected = [their_chat(theirs, *chat, tokenize=False) for chat in (plain, forged)]
        except Exception:  # the template takes no such chat
            continue
        text = ours.chat_text(plain[0], **plain[1])
        ids = ours.prompt(text)
        has_tags = "<think>" in json.dumps(plain)
        if text != expected[0]:
            yield f"chat {number}: the text"
        elif ids != their_chat(theirs, *plain, sanitize_control_tokens=False) and not has_tags:
            yield f"chat {number}: the tokens"
        text = ours.chat_text(forged[0], **forged[1])
        forged_ids = ours.prompt(text)
        if not text == ours.decode(forged_ids) == expected[1]:
            yield f"chat {number}: the text with control tokens"
        elif [n for n in forged_ids if n in control] != [n for n in ids if n in control]:
            yield f"chat {number}: the control tokens"
        yield None


def test_every_template_of_llama_cpp(tmp_path):
    paths = sorted(llama_cpp.models().glob("templates/*.jinja"))
    found = [
        (path.stem, difference)
        for path in paths
        for difference in differences(path.read_text(), tmp_path)
    ]
    assert [item for item in found if item[1]] == []
    assert len(paths) == 82 and len(found) >= 750


@pytest.mark.parametrize("scheme", [None, "first"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
    ],
)
def test_where_sentence_piece_adds_spaces(scheme, settings, tmp_path):
    template = "{% for m in messages %}<|{{ m.role }}|> {{ m.content + eos_token }}a{% endfor %}"
    ours = llm.load_tokenizer(made.pieces_folder(tmp_path, template, scheme, **settings))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "hi a"}] * 2
    assert ours.prompt(ours.chat_text(messages)) == their_chat(theirs, messages, {})
    for text in "hi", " hi", "<s>hi</s> user":
        assert ours.encode(text) == theirs.encode(text)


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens": {"<|b|>": 303, "<|a|>": 302}},
        {"special_tokens_map": {"bos_token": {"content": "<|a|>", "rstrip": True}}},
        {"special_tokens_map": {"additional_special_tokens": ["<|b|>", "<|a|>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"image_token": "<|a|>"}}},
        {"tokenizer_config": {"pad_token": "<|a|>", "additional_special_tokens": ["<|b|>"]}},
        {
            "tokenizer_config": {
                "added_tokens_decoder": {
                    "303": {"content": "<|b|>", "special": False},
                    "302": {"content": "<|a|>", "special": True, "lstrip": True},
                    "301": {"content": "<|im_end|>", "special": True, "rstrip": True},
                }
            }
        },
    ],
)
def test_side_files(files, tmp_path):
    made.write_json(made.byte_level_folder(tmp_path), **files)
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }} {{ pad_token }}{{ image_token }}"
    )
    ours, theirs = (
        llm.load_tokenizer(tmp_path),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    text, messages = "a <|a|> b <|b|> <|im_end|> c", [{"role": "user", "content": "hi"}]
    ids = theirs.encode(text)
    assert ours.encode(text) == ids
    assert ours.decode(ids, skip_special=True) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.prompt(ours.chat_text(messages)) == their_chat(theirs, messages, {})
