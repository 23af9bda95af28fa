"""Answers to random schemas, from a model of random weights, under Python's jsonschema."""

import json
import random
import re

import jsonschema
import numpy as np
import openai
import pytest
from conftest import serving
from made_up import BYTE, CONTROL, END, NORMAL, PLAIN, THINKS, write_model

NAMES = ["a", "b", "id", "naïve", 'say "x"']
LIMITS = [-1000, -1.5, -1, -0.25, 0, 0.05, 0.5, 1, 2, 9.99, 10, 255, 2**53 - 1]
LITERALS = [None, True, 0, -2, 1.5, "", "red", 'a"b\n', "🦙", [1, "a"], {"k": None}]
PATTERNS = [r"^[a-c]{2,4}$", r"^\d{3}-\w$", r"^(yes|no)\.?$", r"^(?=.*\d)[a-z\d]{3}$", r"^[^\x00-\x7f]$"]
FORMATS = ["date", "uuid", "ipv4", "path"]


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    """Each token leads to random others. It leans to those that close a value, so that most answers end."""
    pieces = ["0.", "-0", '",', '":', "[]", "{}", "true", "null", "00", "e1"]
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + [END, *pieces]
    generator = np.random.default_rng(14)
    embedding = generator.normal(0, 1, (len(tokens), 64)).astype(np.float32)
    head = generator.normal(0, 0.1, (len(tokens), 64)).astype(np.float32)
    embedding[:, 0] = 1
    for liked, logit in [(b'"', 4), (b"]},", 2.5), ([256], 2), (b" \n\t", -2), (range(128, 256), -2)]:
        head[list(liked), 0] = logit
    path = tmp_path_factory.mktemp("model") / "babbler.gguf"
    write_model(path, tokens, [BYTE] * 256 + [CONTROL] + [NORMAL] * len(pieces), embedding, head, PLAIN)
    with serving(path, "-t", "1") as client:
        yield client


def some(chance, **keywords):
    return {name: value for name, value in keywords.items() if chance.random() < 0.5}


def number(chance):
    low, high = sorted(chance.sample(LIMITS, 2))
    integer = chance.random() < 0.5
    ends = {
        chance.choice(["minimum", "exclusiveMinimum"]): low,
        chance.choice(["maximum", "exclusiveMaximum"]): max(high, low + 7) if integer else high,
    }
    schema = {"type": "integer" if integer else "number"} | chance.choice([ends, ends, some(chance, **ends)])
    # The validator divides in binary, so the steps are ones that it holds exactly.
    if high - low > 6 and chance.random() < 0.4:
        schema["multipleOf"] = chance.choice([2, 3] if integer else [0.5, 0.25, 2])
    return schema


def string(chance):
    rules = [some(chance, minLength=2, maxLength=5), {"pattern": chance.choice(PATTERNS)}]
    return {"type": "string"} | chance.choice([*rules, {"format": chance.choice(FORMATS)}])


def schema_of(chance, depth, checked):
    """A schema that some answer meets. With `checked`, it may have keywords that no grammar holds."""

    def inner():
        return schema_of(chance, depth - 1, checked)

    def record():
        names = chance.sample(NAMES, chance.randint(1, 3))
        required = chance.sample(names, chance.randint(0, len(names)))
        schema = {"type": "object", "properties": {name: inner() for name in names}, "required": required}
        return schema | {"additionalProperties": chance.choice([False, False, {"type": "null"}])}

    def mapping():
        names = chance.choice([{"enum": NAMES[:3]}, {"pattern": PATTERNS[0]}, {"maxLength": 2}])
        return {"type": "object", "propertyNames": names, "additionalProperties": inner()}

    def merged():
        first, second = ({"type": "object", "properties": {name: inner()}, "required": [name]} for name in "ab")
        return {"allOf": [first, second], "maxProperties": 2}

    leaves = [
        lambda: number(chance),
        lambda: number(chance),
        lambda: string(chance),
        lambda: {"enum": chance.sample(LITERALS, 3)},
        lambda: {"type": ["boolean", "null"]},
        lambda: {"$ref": "#/$defs/list"},
    ]
    branches = [
        record,
        record,
        mapping,
        merged,
        lambda: {"type": "array", "items": inner(), "maxItems": 3} | some(chance, minItems=1),
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False} | some(chance, minItems=2),
        lambda: {"anyOf": [inner(), {"not": {}}, inner()]},
    ]
    beyond_grammars = [
        lambda: {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 2, "maxItems": 3, "uniqueItems": True},
        lambda: {"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "contains": {"const": True}},
        lambda: {"oneOf": [number(chance), number(chance)]},
        lambda: {"type": "integer", "minimum": 0, "maximum": 5, "not": {"multipleOf": 2}},
    ]
    return chance.choice(leaves * (depth < 2) + branches * (depth > 0) + beyond_grammars * checked)()


def random_schema(seed, checked):
    tail = {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/list"}]}
    linked = {"type": "object", "properties": {"next": tail}, "required": ["next"], "additionalProperties": False}
    return schema_of(random.Random(seed), 2, checked) | {"$defs": {"list": linked}}


def ask(client, schema, seed=0, max_tokens=400):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    unfiltered = {"top_k": 0, "min_p": 0, "top_p": 1, "temperature": 1}
    messages = [{"role": "user", "content": "Go on."}]
    return client.chat.completions.create(
        model="any", messages=messages, response_format=form, seed=seed, max_tokens=max_tokens, extra_body=unfiltered
    ).choices[0]


def assert_valid(text, schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    assert [error.message for error in validator.iter_errors(json.loads(text))] == [], (text, schema)


def test_the_grammar_alone_gives_valid_answers(babbler):
    finished = 0
    for seed in range(200):
        schema = random_schema(seed, checked=False)
        choice = ask(babbler, schema, seed)
        if choice.finish_reason == "stop":
            assert_valid(choice.message.content, schema)
            finished += 1
    assert finished > 180


def test_an_answer_that_the_grammar_cannot_hold_is_valid_or_an_error(babbler):
    valid, broken = 0, set()
    for seed in range(100):
        schema = random_schema(seed, checked=True)
        try:
            choice = ask(babbler, schema, seed)
        except openai.APIStatusError as error:
            broken.add(re.search(r"the answer breaks the schema's (\w+)", error.message)[1])
            continue
        if choice.finish_reason == "stop":
            assert_valid(choice.message.content, schema)
            valid += 1
    assert valid > 40
    assert broken >= {"uniqueItems", "contains", "not"}


def test_a_schema_past_a_limit_is_refused_and_the_server_lives(recite):
    chain = {f"d{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(300)}
    client = recite(["true"], PLAIN)
    for schema in [
        {"$defs": chain | {"d300": {"type": "string"}}, "$ref": "#/$defs/d0"},
        {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(10_000)}},
        {"type": "string", "pattern": "(a|b)?" * 3500},
    ]:
        with pytest.raises(openai.BadRequestError, match="past the limit"):
            ask(client, schema)
    assert ask(client, {"type": "boolean"}).message.content == "true"


def test_tools_from_zod_and_pydantic_can_be_required(recite):
    properties = {
        "record": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
        "path": {"type": "string", "format": "path"},
        "optional": {"anyOf": [{"not": {}}, {"type": "boolean"}]},
    }
    arguments = {"record": {"a": True}, "path": "a/b", "optional": False}
    call = "\n" + json.dumps({"name": "save", "arguments": arguments}) + "\n"
    client = recite(["<tool_call>", call, "</tool_call>"], THINKS)
    tool = {"type": "function", "function": {"name": "save", "parameters": {"properties": properties}}}
    messages = [{"role": "user", "content": "Go on."}]
    reply = client.chat.completions.create(
        model="any", messages=messages, tools=[tool], tool_choice="required", temperature=0
    )
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == arguments
