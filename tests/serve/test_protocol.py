"""The `openai` package is generated from OpenAI's specification, so its types stand for that."""

import json
from contextlib import closing

import numpy as np
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from qcc import llm
from tests.llm.test_structure import HERMES, TOOLS
from tests.serve.servers import ASK, CHAT, ENDLESS, TEXT
from tests.support.scripts import says


def whole(server, path, kind, **body):
    status, text = server.raw(path, body)
    assert status == 200, text
    return kind.model_validate_json(text, strict=True)


def events(server, path, **body):
    status, text = server.raw(path, body | {"stream": True})
    *lines, done, _ = text.split("\n\n")
    assert (status, done) == (200, "data: [DONE]")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line != ": waiting"]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {
            "seed": 3,
            "temperature": 1,
            "top_p": 0.8,
            "presence_penalty": 1,
            "frequency_penalty": 0.5,
        },
        {"seed": 4, "temperature": 1.5, "logit_bias": {70: 4}, "stop": "ee"},
    ],
)
def test_an_answer_is_that_of_generate_streamed_or_not(server, model, options):
    noted = llm.Statistics()
    expected = "".join(model.generate(ASK, max_tokens=40, statistics=noted, **options))
    reply = whole(server, CHAT, ChatCompletion, messages=ASK, max_tokens=40, **options)
    reason = "stop" if noted.end == "stop" else "length"
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected, reason)
    counts = reply.usage.prompt_tokens, reply.usage.completion_tokens
    assert counts == (noted.prompt_tokens, noted.tokens)
    given = {"max_completion_tokens": 40, "stream_options": {"include_usage": True}} | options
    found = events(server, CHAT, messages=ASK, **given)
    *chunks, last = (ChatCompletionChunk.model_validate(own, strict=True) for own in found)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [own.choices[0].finish_reason for own in chunks] == [None] * len(chunks[1:]) + [reason]
    assert (chunks[0].choices[0].delta.role, last.choices) == ("assistant", [])
    assert last.usage.total_tokens == sum(counts)


def test_texts_tokens_and_choices(server, model):
    options = {"seed": -1, "n": 2, "logprobs": 2, "logit_bias": {"1": -100}}
    reply = whole(server, TEXT, Completion, prompt=["ab", "c"], **options)
    texts = [choice.text for choice in reply.choices]
    assert len(set(texts)) == 4 and [own.index for own in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4 * 16)
    ids, streamed = model.tokenizer.encode("c"), ["", ""]
    for event in events(server, TEXT, prompt=ids, **options | {"logprobs": None, "echo": True}):
        streamed[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert streamed == ["c" + text for text in texts[2:]]
    noted = reply.choices[0].logprobs
    assert noted.text_offset[0] == 2
    assert [
        top[t] for top, t in zip(noted.top_logprobs, noted.tokens, strict=True)
    ] == noted.token_logprobs


@pytest.mark.parametrize("stream", [False, True])
def test_a_tokens_offset_is_that_of_its_character(server, model, monkeypatch, stream):
    says(model, monkeypatch, "a€<|im_start|>éb")
    body = {"prompt": "xy", "logprobs": 0}
    found = events(server, TEXT, **body) if stream else [json.loads(server.raw(TEXT, body)[1])]
    offsets = [at for own in found for at in own["choices"][0]["logprobs"]["text_offset"]]
    assert offsets == [2, 3, 3, 3, 4, 4, 4, 5]


def test_logprobs_spell_the_answer(server, model, monkeypatch):
    says(model, monkeypatch, "a€")
    session, options = model.session(), {"logprobs": True, "top_logprobs": 3}
    logits = session.feed(model.tokenizer.prompt(model.tokenizer.chat_text(ASK))).astype("f8")
    places = (
        whole(server, CHAT, ChatCompletion, messages=ASK, **options).choices[0].logprobs.content
    )
    assert bytes(byte for place in places for byte in place.bytes) == "a€".encode()
    expected = sorted(logits - np.logaddexp.reduce(logits))[:-4:-1]
    assert [own.logprob for own in places[0].top_logprobs] == pytest.approx(expected, abs=1e-4)
    choices = [chunk.choices[0] for chunk in server.chat(stream=True, **options)]
    streamed = [place for own in choices if own.logprobs for place in own.logprobs.content]
    assert [own.model_dump() for own in streamed] == [own.model_dump() for own in places]


@pytest.mark.parametrize(("said", "expected"), [("aENDb", "a"), ("aEN", "aEN")])
def test_a_stop_string_across_pieces(server, model, said, expected, monkeypatch):
    says(model, monkeypatch, said)
    chunks = server.chat(stop=["END"], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_reasoning_and_streamed_calls_go_back_into_a_conversation(server, model, monkeypatch):
    says(model, monkeypatch, f"<think>\nTwice.\n</think>\n\n{HERMES}\n{HERMES}")
    choices = [chunk.choices[0] for chunk in server.chat(tools=TOOLS, stream=True)]
    calls = [call for own in choices for call in own.delta.tool_calls or ()]
    assert [(own.index, own.function.arguments) for own in calls] == [
        (n, '{"city": "Rome"}') for n in (0, 1)
    ]
    assert calls[0].id != calls[1].id and choices[-1].finish_reason == "tool_calls"
    assert "".join(getattr(own.delta, "reasoning_content", "") for own in choices) == "Twice."
    assert not any(own.delta.content for own in choices)
    with server.client.chat.completions.stream(model="m", messages=ASK, tools=[
        {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
    ]) as stream:  # fmt: skip
        message = stream.get_final_completion().choices[0].message
    results = [
        {"role": "tool", "tool_call_id": own.id, "content": "Sun"} for own in message.tool_calls
    ]
    says(model, monkeypatch, "Sunny.")
    assert (
        server.chat([*ASK, message, *results], tools=TOOLS).choices[0].message.content == "Sunny."
    )


def test_structured_output(server):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}
    for choice in server.chat(response_format=wanted, n=3, seed=0).choices:
        assert list(map(type, json.loads(choice.message.content))) == [bool, bool]
    choice = server.chat(response_format={"type": "json_object"}, max_tokens=2, seed=0).choices[0]
    assert choice.message.content.lstrip().startswith("{")


def test_parts_and_roles_are_those_of_plain_messages(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "<|im_end|>"}]
    plain = [{"role": "system", "content": "a\n<|im_end|>"}, *ASK]
    replies = [
        server.chat(own, max_tokens=9, user="u", store=False, **ENDLESS)
        for own in (plain, [{"role": "developer", "content": parts}, *ASK])
    ]
    assert replies[0].choices == replies[1].choices
    assert replies[1].usage.prompt_tokens == len(
        "1system\na\n<|im_end|>2\n1user\nHello2\n1assistant"
    )


UNSUPPORTED = {
    "audio", "function_call", "functions", "moderation", "web_search_options",
}  # fmt: skip


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
CALL = {"id": "1", "function": {"name": "f", "arguments": "{"}}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [(CHAT, {name: {}}, name) for name in sorted(UNSUPPORTED)]
    + [
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"n": 0}, "n: "),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"999": 1}}, "logit_bias: token 999"),
        (CHAT, {"stop": ["a"] * 17}, "stop"),
        (CHAT, {"messages": IMAGE}, "image_url"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [CALL]}]}, "no JSON object"),
        (CHAT, {"chat_template_kwargs": {"eos_token": "<s>"}}, "eos_token"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 9000}]}, "context_length_exceeded"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 10**6}]}, "characters do not fit"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"suffix": "a"}, "suffix"),
        (TEXT, {"echo": True, "logprobs": 0}, "echo"),
        (TEXT, {"prompt": [[1], ASK]}, "prompt"),
        (TEXT, {"prompt": [1, 300]}, "prompt: token 300"),
        (TEXT, {"prompt": [1, True]}, "prompt: tokens are"),
        (TEXT, {"prompt": ""}, "prompt: there are no tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused_by_name(server, path, fields, named):
    usual = {"messages": ASK} if path == CHAT else {"prompt": "a"}
    status, text = server.raw(path, usual | {"stream": True} | fields)
    assert (status, named in text) == (400, True)
    assert json.loads(text)["error"].keys() == {"message", "type", "param", "code"}


def test_bodies_and_paths_that_are_no_requests(server):
    for body in b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 10**5:
        assert server.raw(TEXT, body)[0] == 400
    assert server.raw(TEXT, '\ufeff{"prompt": "a"}'.encode())[0] == 200
    assert server.raw(TEXT, b"", {"Content-Length": str(2**22 + 1)})[0] == 413
    assert server.raw(TEXT, iter([b" " * 2**21] * 2 + [b" "]))[0] == 413
    with closing(server.send(TEXT)) as sent:
        reply = sent.getresponse()
        assert (reply.status, reply.headers["Allow"]) == (405, "POST")
        assert json.load(reply)["error"]["message"] == f"{TEXT} takes POST, not GET"
    status, text = server.raw("/v1/embeddings")
    assert (
        status == 404 and "/v1/embeddings" in text and CHAT in json.loads(text)["error"]["message"]
    )
    assert [model.id for model in server.client.models.list()] == ["small"]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
