"""Schemas, tools and reasoning in `generate`. jsonschema and the published templates are the
references."""

import calendar
import json
import math
import re
import sys

import jsonschema
import pytest

import qcc
from qcc import llm
from qcc.llm.structure.constraint import accepts
from qcc.llm.structure.lark import Grammar
from tests.support import llama_cpp, scripts
from tests.support.scripts import END, says, with_template

ASK = [{"role": "user", "content": "Hello"}]
TREE = {
    "type": "object", "additionalProperties": False,
    "properties": {"next": {"$ref": "#/$defs/tree"}, "n": {"type": "null"}},
}  # fmt: skip
PARAMETERS = {
    "type": "object", "$defs": {"tree": TREE, "unit": {"enum": ["C", 'F"'], "type": "string"}},
    "required": ["text", "count", "list"],
    "properties": {
        "text": {"type": "string", "minLength": 2, "maxLength": 5},
        "count": {"type": "integer", "minimum": -3, "maximum": 40},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "flag": {"type": "boolean"},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "maybe": {"type": ["string", "integer"], "maxLength": 2, "maximum": 9, "minimum": 0},
        "list": {"type": "array", "items": {"$ref": "#/$defs/unit"}},
        "pair": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
        "tree": {"$ref": "#/$defs/tree"},
        "odd key": {"const": 1.5},
    },
}  # fmt: skip
WEATHER = {
    "type": "object", "required": ["city"],
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
}  # fmt: skip


def tool(name, parameters, **others):
    function = {"name": name, "description": "It helps.", "parameters": parameters, **others}
    return {"type": "function", "function": function}


TOOLS = [tool("weather", WEATHER), tool("now", None)]
PARIS, ROME = {"city": 'Pa"ris, 12', "days": 2}, {"city": "7"}
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return llm.load(scripts.write_model(tmp_path_factory.mktemp("scripted")))


@pytest.fixture(scope="module")
def chat(base):
    return with_template(base, tags=["<|im_start|>", "<|im_end|>"])


def answer(model, prompt=ASK, **options):
    noted = llm.Statistics()
    text = "".join(model.generate(prompt, statistics=noted, **{"max_tokens": 1500} | options))
    functions = [call["function"] for call in noted.tool_calls]
    return text, [(own["name"], json.loads(own["arguments"])) for own in functions], noted


@pytest.mark.seeds(4)
@pytest.mark.parametrize(
    "schema",
    [
        PARAMETERS | {"additionalProperties": False},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max},
        {"type": "string", "maxLength": 3, "x-guidance": {"lenient": True}},
    ],
)
def test_a_finished_answer_fits_its_schema(chat, schema, seed):
    noted = [llm.Statistics() for _ in range(8)]
    texts = chat.generate_many(
        [ASK, "raw"] * 4, json_schema=schema, temperature=2, seed=range(seed, seed + 80, 10),
        statistics=noted, max_tokens=2000,
    )  # fmt: skip
    assert {own.end for own in noted} == {"stop"}
    for text in texts:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("text", "fits"),
    [('"\\n\\""', True), ('"é€"', True), ('"\t"', False), ('"\\q"', False), ('"abc"', False)],
)
def test_a_strings_length_is_in_characters(chat, text, fits, monkeypatch):
    says(chat, monkeypatch, text)
    said, _, noted = answer(chat, json_schema={"type": "string", "maxLength": 2})
    assert (said == text, len(json.loads(said)) <= 2, noted.end) == (fits, True, "stop")


def test_a_schema_holds_with_the_published_kinds_of_tokenizer(model):
    """That fixture's tokens join a space with two thirds of a character."""
    assert json.loads(answer(model, json_schema={"const": "a €"})[0]) == "a €"


def fits(value, schema):
    grammar = Grammar({})
    return accepts(grammar.source(grammar.json(schema)), json.dumps(value))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, 1234567890123456789, 2**63),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 2**62, -1),
        ({"type": "integer", "maximum": 2**60 - 1}, 2**59, 2**60),
        ({"type": "number", "minimum": -(2**62)}, -1.5, -(2**62) - 1),
        ({"type": "integer", "exclusiveMinimum": 2**53}, 2**54, 2**53),
        ({"type": "integer", "exclusiveMaximum": 10**18}, 10**17, 10**18),
        ({"type": "number", "minimum": 5e-324, "maximum": 1}, 0.5, 0),
        ({"type": "string", "maxLength": 2**63 - 1}, "a", 1),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        (
            {"properties": {"uniqueItems": False, "enum": {"maximum": 1e300}}},
            {},
            {"uniqueItems": 1},
        ),
        ({"const": {"format": "date"}}, {"format": "date"}, {}),
        ({"minProperties": 1}, {"a": 1}, {}),
        ({"format": "date"}, "0001-12-31", "0000-12-31"),
        ({"format": "date-time"}, "2024-02-29T23:59:59Z", "2023-02-29T23:59:59Z"),
        ({"format": "time"}, "10:00:59+01:00", "10:00:60+01:00"),
        ({"format": "hostname"}, "a." * 126 + "a", "a." * 127 + "a"),
    ],
)
def test_keywords_at_their_edges(schema, good, bad):
    assert (fits(good, schema), fits(bad, schema)) == (True, False)


def test_only_leap_years_have_a_leap_day():
    years = [1900, 2000, 2100, 2400, *range(2001, 2025)]
    leap = [year for year in years if fits(f"{year}-02-29", {"format": "date"})]
    assert leap == list(filter(calendar.isleap, years))


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{}"}, "must be a JSON schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be followed"),
        ({"json_schema": {"$ref": "https://example.invalid/a.json"}}, "cannot be followed"),
        ({"json_schema": {"maximum": math.nan}}, "is not JSON"),
        ({"json_schema": nested(70)}, "nested more than 64"),
        ({"json_schema": {"const": "a" * 70000}}, "the limit is 65536"),
        ({"json_schema": {}, "stop": "}"}, "stop could cut"),
        ({"json_schema": {"enum": [1234567890123456789]}}, "`enum` cannot hold"),
        ({"json_schema": {"items": {"const": {"a": [-1e300]}}}}, "`const` cannot hold"),
        ({"json_schema": {"minimum": 2**70}}, "`minimum` leaves no"),
        ({"json_schema": {"minProperties": 2}}, "`minProperties` may be"),
        ({"json_schema": {"oneOf": [{}, {"type": "null"}]}}, "followed: the choices.*use `anyOf`$"),
        ({"json_schema": {"pattern": "(?=a)"}}, "followed: a `pattern`.*look-around"),
        ({"json_schema": {}, "template": {"continue_final_message": True}}, "does not go with"),
        (
            {"tools": [*TOOLS, tool("b", {"properties": {"x": {"not": {}}}}, strict=True)]},
            '^tool b: the schema cannot be followed: there is no support for "not"$',
        ),
        ({"tools": [tool("a", {"minProperties": 2}, strict=True)]}, "^tool a: `minProperties`"),
        ({"tools": [tool("a", {}, strict=True)], "stop": "}"}, "stop could cut"),
        ({"tools": [tool("a", {}, strict="false")]}, "strict must be True or False"),
        ({"tools": [tool("a", {}, strict=False) | {"strict": True}]}, "another beside it"),
        ({"tools": TOOLS * 2}, "two of one name"),
        ({"tools": [tool("a b", {})]}, "needs a name"),
        ({"tools": [tool("a", {"type": "array"})]}, "no object's schema"),
        ({"tools": [{"type": "custom"}]}, "only functions"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice is"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": tool("other", None)}, "not in tools"),
        ({"tools": TOOLS, "statistics": None}, "recorded in statistics"),
    ],
)
def test_what_is_refused_before_any_step(chat, options, message):
    with pytest.raises(qcc.Error, match=message):
        chat.generate(ASK, **{"statistics": llm.Statistics()} | options)


def test_a_long_chain_of_references_harms_nothing(chat):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(250)} | {"d250": {"const": 1}}
    assert answer(chat, json_schema={"$defs": links, "$ref": "#/$defs/d0"})[0].strip() == "1"


def test_a_dead_end_is_named(chat):
    with pytest.raises(qcc.Error, match="no token fits"):
        answer(chat, json_schema={"$ref": "#"})
    bias = dict.fromkeys(chat.tokenizer.encode(" n"), -math.inf)
    with pytest.raises(qcc.Error, match="logit_bias and the schema"):
        answer(chat, json_schema={"type": "null"}, logit_bias=bias)


@pytest.mark.parametrize(
    ("said", "content", "calls", "reasoning"),
    [
        (f"Let me see.\n{HERMES}\n{HERMES}", "Let me see.", 2, ""),
        (f"<think>\na {HERMES}\n</think>\n\n{HERMES}", "", 1, f"a {HERMES}"),
        (f"{HERMES} and {HERMES} end", "andend", 2, ""),
        (HERMES.removesuffix("</tool_call>"), "", 1, ""),
        (" a <tool_c <b> \n", " a <tool_c <b> \n", 0, ""),
        (broken := HERMES.replace("}}", "}"), broken, 0, ""),
        (unknown := HERMES.replace("weather", "wether"), unknown, 0, ""),
        (f"{broken}{HERMES}", broken, 1, ""),
        ("<think>cut short", "", 0, "cut short"),
    ],
)
def test_an_answer_is_cut_into_its_parts(chat, said, content, calls, reasoning, monkeypatch):
    says(chat, monkeypatch, said)
    text, found, noted = answer(chat, tools=TOOLS)
    assert (text.replace(" ", "") if calls == 2 else text, noted.reasoning) == (
        content.replace(" ", "") if calls == 2 else content,
        reasoning,
    )
    assert found == [("weather", {"city": "Rome"})] * calls
    assert len({call["id"] for call in noted.tool_calls}) == calls


def test_without_tools_or_a_schema_the_text_is_whole(chat, monkeypatch):
    says(chat, monkeypatch, said := f"<think>a</think>{HERMES}")
    assert answer(chat)[0] == said


def test_the_choice_of_tools(chat, monkeypatch):
    says(chat, monkeypatch, HERMES + "\n" + HERMES)
    assert answer(chat, tools=TOOLS, tool_choice="none")[:2] == (HERMES + "\n" + HERMES, [])
    assert len(answer(chat, tools=TOOLS, tool_choice="required")[1]) == 2
    assert len(answer(chat, tools=TOOLS, parallel_tool_calls=False)[1]) == 1
    assert answer(chat, tools=TOOLS, tool_choice=TOOLS[1])[:2] == ("", [("now", {})])
    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert {name for name, _ in answer(chat, tools=TOOLS, tool_choice=only_now)[1]} == {"now"}


def test_with_a_schema_and_tools_the_answer_is_either(chat, monkeypatch):
    options = {"tools": TOOLS, "json_schema": {"type": "string"}}
    says(chat, monkeypatch, said := json.dumps(HERMES))
    assert answer(chat, **options)[:2] == (said, [])
    says(chat, monkeypatch, HERMES)
    assert answer(chat, **options)[:2] == ("", [("weather", {"city": "Rome"})])


def speaking(base, *signs, has_tags=True):
    """Returns a model whose template has these signs of a syntax."""
    tags = sorted({tag for sign in signs for tag in TAG.findall(sign)})
    return with_template(base, f"{{# {' '.join(signs)} #}}{scripts.CHATML}", tags * has_tags)


CALLED = '{"name": "weather", "arguments": {"city": "Rome"}}'
OSS = "<|channel|>commentary to=functions.<|constrain|><|message|><|end|><|start|>"
LLAMA = "<|start_header_id|>ipython"
IN_CHANNEL = '<|message|>{"city": "Rome"}'
FORMS = [
    ("<tool_call></tool_call>", HERMES),
    ("<tool_call></tool_call>", f"<tool_call>[{CALLED}]</tool_call>"),
    ("<|tool_call|>", f"<|tool_call|>[{CALLED}]"),
    ("<|tool_call|>", f"<tool_call>[{CALLED}]"),
    (OSS, f"<|channel|>commentary to=functions.weather <|constrain|>json{IN_CHANNEL}"),
    (OSS, f"<|channel|>commentary to=functions.weather json{IN_CHANNEL}"),
    (OSS, f"<|channel|>commentary to=functions.weather{IN_CHANNEL}"),
    (OSS, f" to=functions.weather<|channel|>commentary json{IN_CHANNEL}"),
    (OSS, f" to=functions.weather<|channel|>commentary <|constrain|>json{IN_CHANNEL}"),
]


def only(city):
    parameters = {"properties": {"city": {"const": city}}, "required": ["city"]}
    return [tool("weather", parameters) | {"strict": True}]


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize(("signs", "said"), FORMS)
def test_a_strict_tool_is_held_in_every_form(base, signs, said, has_tags, monkeypatch):
    model = speaking(base, signs, has_tags=has_tags)
    says(model, monkeypatch, "Off to it." + said)
    for city in "Rome", "Oslo":
        text, calls, _ = answer(model, tools=only(city), guess=False)
        assert (text, calls) == ("Off to it.", [("weather", {"city": city})])


@pytest.mark.parametrize("before", ["", "\x1c", "<think></think> "])
def test_a_strict_tool_is_held_in_bare_json(base, before, monkeypatch):
    model = speaking(base, LLAMA)
    says(model, monkeypatch, before + CALLED.replace("arguments", "parameters"))
    calls = answer(model, tools=only("Oslo"), max_tokens=90)[1]
    assert calls == [("weather", {"city": "Oslo"})] * (not before)


@pytest.mark.parametrize(
    ("signs", "said", "choice"),
    [
        ("<tool_call></tool_call>", f"{HERMES}\n{HERMES}", "auto"),
        ("<|tool_call|>", f"<|tool_call|>[{CALLED}, {CALLED}]", "auto"),
        (*FORMS[4], "auto"),
        ("", f"{HERMES}\n{HERMES}", "required"),
    ],
)
def test_a_held_call_that_is_cut_short_leaves_no_text(base, signs, said, choice, monkeypatch):
    model, counts = speaking(base, signs), set()
    says(model, monkeypatch, said)
    for most in [*range(1, len(said), 9), len(said)]:
        text, calls, _ = answer(model, tools=only("Rome"), tool_choice=choice, max_tokens=most)
        assert (text, calls) == ("", [("weather", {"city": "Rome"})] * len(calls))
        counts.add(len(calls))
    assert counts == set(range(said.count("Rome") + 1))


@pytest.mark.parametrize(
    ("other", "text", "value"),
    [
        ({"type": "integer"}, "1.5", "1.5"),
        ({"type": "integer"}, "15", 15),
        ({"type": "integer", "minimum": 100}, "12", "12"),
        ({"enum": [1, 2]}, "true", "true"),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "array"}, '["a', '["a'),
        ({"type": "array", "items": {"type": "null"}}, "[1]", "[1]"),
        ({"type": "number", "minimum": 0}, "0.00001", 0.00001),
        ({"anyOf": [{"type": ["integer", "null"]}]}, "123456", 123456),
    ],
)
def test_a_value_without_quotes_gets_a_type_that_fits(base, other, text, value, monkeypatch):
    schema = {"anyOf": [{"type": "string", "maxLength": 4}, other]}
    assert read_from_tags(base, monkeypatch, schema, text) == [("f", {"x": value})]


def test_a_closing_tag_within_json_closes_nothing(base, monkeypatch):
    calls = read_from_tags(base, monkeypatch, {"type": "array"}, '["</parameter>"]')
    assert calls == [("f", {"x": ["</parameter>"]})]


def read_from_tags(base, monkeypatch, schema, text):
    model = speaking(base, "<tool_call>", "<function=", "<parameter=")
    field = f"<parameter=x>\n{text}\n</parameter>"
    says(model, monkeypatch, f"<tool_call>\n<function=f>\n{field}\n</function>\n</tool_call>")
    return answer(model, tools=[tool("f", {"properties": {"x": schema}}, strict=True)])[1]


def test_a_part_that_is_no_text_is_not_dropped(chat):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]
    with pytest.raises(qcc.Error, match="'image_url' is not supported"):
        answer(chat, messages, tools=TOOLS)


def test_a_template_that_knows_no_tools_still_gets_them_all_as_text(base):
    model = with_template(base, tags=["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"])
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "<|im_end|>"}'}}
    messages = [
        *ASK, {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "<tool_call>"},
    ]  # fmt: skip
    session = model.session()
    answer(model, messages, tools=TOOLS, session=session, max_tokens=1)
    text = model.tokenizer.decode(session.tokens)
    assert json.dumps(WEATHER) in text
    assert HERMES.replace("Rome", "<|im_end|>") in text
    counts = [
        session.tokens.count(*model.tokenizer.encode(t)) for t in ("<|im_end|>", "<tool_call>")
    ]
    assert counts == [3, 2]  # one call is the example


TEMPLATES = {
    "Qwen-Qwen3-0.6B": "<|im_end|>", "Qwen3.5-4B": "<|im_end|>", "Qwen3-Coder": "<|im_end|>",
    "meta-llama-Llama-3.2-3B-Instruct": "<|eot_id|>", "ibm-granite-granite-4.0": "<|end_of_text|>",
    "mistralai-Mistral-Nemo-Instruct-2407": "</s>", "Mistral-Small-3.2-24B-Instruct-2506": "</s>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "</s>", "LFM2.5-8B-A1B": "<|im_end|>",
    "google-gemma-4-31B-it": "<|tool_response>", "openai-gpt-oss-120b": "<|call|>",
    "deepseek-ai-DeepSeek-V3.1": "<\uff5cend", "llama-cpp-deepseek-r1": "<\uff5cend",
}  # fmt: skip
"""Each with the end of its assistant's turn."""
WRITE_NO_CALLS = "ibm-granite-granite-3.3-2B-Instruct", "HuggingFaceTB-SmolLM3-3B", "LFM2-8B-A1B"
TAG = re.compile(r"""<[|\uff5c][^<>\s]+>|<\w+\|>|</?(?:think|tool_call)>|\[/?[A-Z_]{4,}\]""")


def published(base, name, has_tags=True):
    template = (llama_cpp.models() / "templates" / f"{name}.jinja").read_text()
    tags = TAG.findall(template)
    extra = {"openai": ["<|constrain|>"], "LFM2-": ["<|tool_call_start|>", "<|tool_call_end|>"]}
    tags += [tag for start, own in extra.items() if name.startswith(start) for tag in own]
    return with_template(base, template, sorted(set(tags)) if has_tags else ())


@pytest.mark.slow
@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_read_as_their_template_writes_them(base, name, has_tags, monkeypatch):
    model = published(base, name, has_tags)
    wanted = [("weather", PARIS), ("weather", ROME)][: 1 if re.search("Llama-3|oss", name) else 2]
    calls = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": own, "arguments": given}}
        for n, (own, given) in enumerate(wanted)
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    tools = [TOOLS[0], tool("now", {"type": "object", "properties": {}})]
    prompt, whole = (model.tokenizer.chat_text(own, tools=tools) for own in (ASK, [*ASK, turn]))
    prompt, whole = (text.partition("Hello")[2] for text in (prompt, whole))
    said = whole[len(re.sub(r"<think>\n$|<\|channel>thought\n<channel\|>$", "", prompt)) :]
    said = re.sub(r"^<think>\s*</think>\s*", "", said[: said.index(TEMPLATES[name])])
    said = "</think>" * prompt.endswith("<think>\n") + said
    says(model, monkeypatch, said)
    assert answer(model, tools=tools)[:2] == ("", wanted)
    if not re.search("Nemo|oss", name):  # whose templates write more than their models do
        assert answer(model, tools=tools, tool_choice="required")[:2] == ("", wanted)
        strict = [tool("weather", WEATHER, strict=True)]
        assert answer(model, tools=strict)[:2] == ("", wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "has_tags"),
    [(name, True) for name in (*TEMPLATES, *WRITE_NO_CALLS)]
    + [(name, False) for name in TEMPLATES if "r1" not in name],  # random bytes close no thought
)
def test_a_required_call_fits_its_schema_in_every_syntax(base, name, has_tags):
    model, noted = published(base, name, has_tags), [llm.Statistics() for _ in range(12)]
    described = {key: own | {"description": key} for key, own in PARAMETERS["properties"].items()}
    closing = model.tokenizer.added_tokens.get("</think>", END)
    texts = model.generate_many(
        [ASK] * len(noted), tools=[tool("f", PARAMETERS | {"properties": described})],
        tool_choice="required", template={"enable_thinking": False}, temperature=3,
        seed=range(len(noted)), statistics=noted, logit_bias={END: 5, closing: 9}, max_tokens=1500,
    )  # fmt: skip
    finished = [(text, own) for text, own in zip(texts, noted, strict=True) if own.end == "stop"]
    assert len(finished) >= 3
    for text, own in finished:
        assert text == "" and own.tool_calls
        for call in own.tool_calls:
            jsonschema.validate(json.loads(call["function"]["arguments"]), PARAMETERS)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TEMPLATES, *WRITE_NO_CALLS, "google-gemma-2-2b-it"])
def test_tools_calls_and_results_all_reach_the_prompt(base, name):
    model = published(base, name)
    call = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        *ASK, {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Sleet"},
    ]  # fmt: skip
    answer(model, messages, tools=TOOLS, session=(session := model.session()), max_tokens=0)
    text = model.tokenizer.decode(session.tokens)
    assert [word for word in ("It helps.", "Oslo", "Sleet") if word not in text] == []


@pytest.mark.slow
def test_the_channels_of_gpt_oss(base, monkeypatch):
    model, next_ = published(base, "openai-gpt-oss-120b"), "<|end|><|start|>assistant<|channel|>"
    thought = f"<|channel|>analysis<|message|>Hm.{next_}"
    call = 'commentary to=functions.weather <|constrain|>json<|message|>{"city": "7"}'
    says(model, monkeypatch, f"{thought}final<|message|>[1]")
    text, _, noted = answer(model, json_schema={"type": "array"})
    assert (text, noted.reasoning) == ("[1]", "Hm.")
    says(model, monkeypatch, f"{thought}commentary<|message|>Wait.{next_}{call}")
    assert answer(model, tools=TOOLS)[:2] == ("Wait.", [("weather", ROME)])
    says(model, monkeypatch, thought + call)
    assert answer(model, tools=TOOLS, tool_choice="required")[:2] == ("", [("weather", ROME)])
