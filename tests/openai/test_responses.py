"""`/v1/responses`, through OpenAI's client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from clients import CITY, STRICT_CITY
from conftest import serving
from made_up import BROKEN_CALL, THINKS, json_call

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
ASKED = {"model": "any", "temperature": 0}


def both_ways(client, question, **options):
    """The whole response, once a stream's deltas and its last event have been found to agree with it."""
    whole = client.responses.create(input=question, **ASKED, **options)
    with client.responses.stream(input=question, **ASKED, **options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")

    def content(item):
        parts = getattr(item, "summary", None) or getattr(item, "content", None)
        return parts[0].text if parts else getattr(item, "arguments", None) or item.input

    deltas = [""] * len(whole.output)
    for event in filter(lambda event: event.type.endswith(".delta"), events):
        deltas[event.output_index] += event.delta
    done = [event.item for event in events if event.type == "response.output_item.done"]
    for items in (whole.output, done, events[-1].response.output):
        assert [(item.type, content(item)) for item in items] == list(zip(types(whole), deltas, strict=True))
    assert events[-1].response.usage.total_tokens == whole.usage.total_tokens
    return whole


def types(response):
    return [item.type for item in response.output]


def test_text_usage_limits_and_logprobs(scripted):
    response = both_ways(scripted, "@count", instructions="Count.")
    assert (response.output_text, response.status, response.usage.output_tokens) == ("one two", "completed", 2)
    counted = scripted.responses.input_tokens.count(model="any", input="@count", instructions="Count.")
    assert counted.input_tokens == response.usage.input_tokens
    cut = both_ways(scripted, "@count", max_output_tokens=1)
    assert (cut.output_text, cut.output[0].status) == ("one", "incomplete")
    assert cut.incomplete_details.reason == "max_output_tokens"
    scored = both_ways(scripted, "@count", include=["message.output_text.logprobs"], top_logprobs=2)
    tokens = scored.output[0].content[0].logprobs
    assert [(token.token, len(token.top_logprobs)) for token in tokens] == [("one", 2), (" two", 2)]


def test_reasoning_text_and_a_call_are_items(agent):
    response = both_ways(agent, "Weather?", tools=[WEATHER])
    assert types(response) == ["reasoning", "message", "function_call"]
    reasoning, _, call = response.output
    assert (reasoning.summary[0].text, response.output_text) == ("Two and two.", "Let me look.")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    count = agent.responses.input_tokens.count
    closed = count(input="x", reasoning={"effort": "none"}).input_tokens - count(input="x").input_tokens
    assert closed == len("<think></think>\n")


def test_a_conversation_is_the_same_sent_whole_by_reference_or_by_its_last_response(agent):
    question, options = [{"role": "user", "content": "Weather?"}], ASKED | {"tools": [WEATHER]}
    first = agent.responses.create(input=question, **options)
    result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain"}]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    whole, *others = [
        agent.responses.create(input=question + first.output + result, **options),
        agent.responses.create(input=question + references + result, **options),
        agent.responses.create(input=result, previous_response_id=first.id, **options),
    ]
    tokens = whole.usage.input_tokens
    assert tokens > first.usage.input_tokens + len("Let me look.Rain")
    for other in others:
        assert (other.usage.input_tokens, other.usage.input_tokens_details.cached_tokens) == (tokens, tokens - 1)

    assert agent.responses.retrieve(first.id) == first
    agent.responses.delete(first.id)
    unstored = agent.responses.create(input=question, store=False, **options)
    for fields in ({"previous_response_id": first.id}, {"previous_response_id": unstored.id}, {"input": references}):
        with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
            agent.responses.create(**{"input": result} | fields, **options)


def test_the_oldest_responses_give_way_and_references_are_bounded(scripted_model):
    with serving(scripted_model, "--memory", "120") as client:
        # A response repeats its metadata, so it is large with no long prompt.
        ids = [client.responses.create(input="@count", metadata={"a": "b" * 200_000}, **ASKED).id for _ in range(16)]
        assert client.responses.retrieve(ids[-1]).output_text == "one two"
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(ids[0])
    with serving(scripted_model, "-c", "8192") as client:
        long = client.responses.create(
            input="x", max_output_tokens=900, extra_body={"logit_bias": {256: -100}}, **ASKED
        )
        with pytest.raises(openai.BadRequestError, match="8 MiB of stored text"):
            client.responses.create(input=[{"id": long.output[0].id}] * 9000, **ASKED)


def test_a_schema_and_a_required_call(scripted):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Rome"]

    assert isinstance(scripted.responses.parse(input="@count", text_format=Place, **ASKED).output_parsed, Place)
    strict = WEATHER | {"parameters": STRICT_CITY, "strict": True}
    choice = {"type": "function", "name": "weather"}
    call = both_ways(scripted, "@count", tools=[strict], tool_choice=choice, parallel_tool_calls=False).output[-1]
    Place.model_validate_json(call.arguments)


def test_the_tools_that_codex_offers(recite):
    patch = {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "a"},
    }
    files = {"type": "namespace", "name": "mcp__files", "description": "", "tools": [WEATHER]}
    script = [json_call("apply_patch", input='*** "a"\n'), json_call("mcp__files__weather", city="Oslo")]
    client, tools = recite(script, THINKS), [patch, files, {"type": "web_search"}]
    response = client.responses.create(input="x", tools=tools, **ASKED)
    custom, inner = response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", '*** "a"\n')
    assert (inner.type, inner.namespace, inner.name) == ("function_call", "mcp__files", "weather")
    assert [tool.type for tool in response.tools] == ["custom", "namespace"]
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done"} for call in response.output]
    after = both_ways(client, [{"role": "user", "content": "x"}, custom, inner, *results], tools=tools)
    assert after.usage.input_tokens > response.usage.input_tokens + len("".join(script))


def test_a_stream_never_completes_a_call_that_is_cut_off_or_malformed(recite):
    client = recite(BROKEN_CALL, THINKS)
    for limit, ending in [(2, "response.incomplete"), (100, "response.failed")]:
        options = ASKED | {"input": "x", "tools": [WEATHER], "max_output_tokens": limit}
        events = list(client.responses.create(stream=True, **options))
        calls = [event.type for event in events if getattr(event, "item", None) and event.item.type == "function_call"]
        assert (calls, events[-1].type) == (["response.output_item.added"], ending)
        assert "function_call" not in types(client.responses.create(**options))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "only text"),
        ({"input": [{"type": "computer_call"}]}, r"input\[0\]"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]}, "call_id"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/nowhere"}}}}, "text.format"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"input": "x" * 3000}, "maximum context length"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        scripted.responses.create(input="@count", stream=True, extra_body=fields, **ASKED)
