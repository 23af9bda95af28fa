"""`/v1/messages`, through Anthropic's client."""

from typing import Literal

import anthropic
import pydantic
import pytest
from clients import CITY, STRICT_CITY, as_anthropic
from conftest import serving
from made_up import BROKEN_CALL, PLAIN, THINKS

WEATHER = {"name": "weather", "input_schema": CITY}


def asking(question, **options):
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
    extra_body = {"temperature": 0} | options.pop("extra_body", {})
    return {"model": "any", "max_tokens": 100, "messages": messages, "extra_body": extra_body} | options


def both_ways(client, question, **options):
    """The whole message, once the streamed one has been found to agree with it."""
    messages = as_anthropic(client).messages
    whole = messages.create(**asking(question, **options))
    with messages.stream(**asking(question, **options)) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message), message.usage.output_tokens

    assert essence(streamed) == essence(whole)
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize(
    ("options", "text", "reason", "sequence"),
    [
        ({}, "one two", "end_turn", None),
        ({"max_tokens": 1}, "one", "max_tokens", None),
        ({"stop_sequences": ["x", "e two", "e t"]}, "on", "stop_sequence", "e t"),
    ],
)
def test_text_and_why_it_ends(scripted, options, text, reason, sequence):
    message = both_ways(scripted, "@count", **options)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


def test_thinking_text_and_a_call_are_blocks_that_can_be_sent_back(agent):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    message = both_ways(agent, "Weather?", tools=[WEATHER], thinking=thinking)
    thought, text, call = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Two and two.", "Let me look.", "tool_use")
    assert (call.name, call.input) == ("weather", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Rain"}]}
    turns = [("user", "Weather?"), ("assistant", message.content), ("user", [result])]
    conversation = {"messages": [{"role": role, "content": content} for role, content in turns], "tools": [WEATHER]}
    count = as_anthropic(agent).messages.count_tokens
    counted = count(model="any", **conversation).input_tokens
    assert counted == prompt_tokens(both_ways(agent, conversation["messages"], tools=[WEATHER]))
    assert count(model="any", thinking={"type": "disabled"}, **conversation).input_tokens > counted


def test_a_schema_a_required_call_and_a_prefill(scripted, recite):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Rome"]

    parsed = as_anthropic(scripted).messages.parse(**asking("@count", output_format=Place)).parsed_output
    assert isinstance(parsed, Place)
    strict = WEATHER | {"input_schema": STRICT_CITY, "strict": True}
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        message = both_ways(
            scripted, "@count", tools=[strict], tool_choice=choice | {"disable_parallel_tool_use": True}
        )
        Place.model_validate(message.content[-1].input)

    client = recite(["A new turn."], PLAIN, after={"It is": [" Oslo."]})
    begun = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "It is"}]
    assert both_ways(client, begun).content[0].text == " Oslo."


def test_claude_codes_stamp_and_reminders_leave_the_prompt_cached(recite):
    """The template shows a system message only at the start, as many do."""
    first_only = "{% for m in messages if m.role != 'system' or m == messages[0] %}"
    client = recite(["Done."], PLAIN.replace("{% for m in messages %}", first_only))
    create, conversation, before = as_anthropic(client).beta.messages.create, [], None
    for turn, stamp in enumerate(["cc_version=2.1.37.0d9; cch=fa690;", "cc_version=2.1.37.4b2; cch=36ee5;"]):
        system = [f"x-anthropic-billing-header: {stamp}", "You write code; x=1; and no more."]
        conversation += [{"role": "user", "content": "Go on."}, {"role": "system", "content": f"Reminder {turn}."}]
        options = {
            "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "metadata": {"user_id": "someone"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        message = create(**asking(conversation, **options))
        assert before is None or message.usage.cache_read_input_tokens >= prompt_tokens(before)
        unstamped = create(**asking(conversation, **options | {"system": system[1]}))
        assert (prompt_tokens(unstamped), unstamped.usage.input_tokens) == (prompt_tokens(message), 1)
        conversation, before = [*conversation, {"role": "assistant", "content": message.content}], message


def test_keys_models_and_errors(scripted):
    client = as_anthropic(scripted)
    (model,) = client.models.list()
    assert client.models.retrieve(model.id).max_input_tokens == 2048
    as_anthropic(scripted, api_key=None, auth_token="secret").messages.create(**asking("@count"))
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    in_result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    for asker, options, kind, words in [
        (as_anthropic(scripted, api_key="wrong"), asking("@count"), "authentication_error", "x-api-key"),
        (client, asking("x" * 10000), "request_too_large", "10000 bytes"),
        (client, asking("x" * 3000), "invalid_request_error", r"prompt is too long: \d+ tokens > 2048 maximum"),
        (client, asking([{"role": "user", "content": [image]}]), "invalid_request_error", "only text"),
        (client, asking([{"role": "user", "content": [in_result]}]), "invalid_request_error", "only text"),
        (client, asking([{"role": "tool", "content": "x"}]), "invalid_request_error", "role"),
        (client, asking("x", tools=[{"type": "web_search_20250305", "name": "s"}]), "invalid_request_error", "tools"),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=words) as refusal:
            asker.messages.create(**options)
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)
    too_long = client.messages.count_tokens(model="any", messages=[{"role": "user", "content": "x" * 3000}])
    assert too_long.input_tokens == 3001


def test_a_stream_that_fails_or_fills_the_context(recite, scripted_model):
    broken = recite(BROKEN_CALL, THINKS)
    with pytest.raises(anthropic.APIStatusError, match="malformed"):
        list(as_anthropic(broken).messages.create(**asking("x", tools=[WEATHER], stream=True)))
    with serving(scripted_model, "-c", "16") as client:
        message = both_ways(client, "x", extra_body={"logit_bias": {65: 100}})
        assert message.stop_reason == "model_context_window_exceeded"
