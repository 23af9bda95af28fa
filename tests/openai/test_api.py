"""Each feature of the server, through OpenAI's client. Run by tools/test-openai."""

import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from conftest import BINARY, REAL_MODEL, serving
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}}}


def chat(client, question, before=(), **options):
    messages = [*before, {"role": "user", "content": question}]
    return client.chat.completions.create(**{"model": "any", "messages": messages, "temperature": 0} | options)


def both_ways(client, question, **options):
    """The whole reply, once the streamed one has been found to agree with it."""
    whole = chat(client, question, **options)
    state = ChatCompletionStreamState()
    for chunk in chat(client, question, stream=True, stream_options={"include_usage": True}, **options):
        state.handle_chunk(chunk)

    def essence(reply):
        choice, message = reply.choices[0], reply.choices[0].message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        text = (message.role, message.content or "", getattr(message, "reasoning_content", None))
        return text, calls, choice.finish_reason, choice.logprobs, reply.usage.total_tokens

    assert essence(state.current_completion_snapshot) == essence(whole)
    return whole


def arguments(choice):
    return [json.loads(call.function.arguments) for call in choice.message.tool_calls or []]


def test_an_answer_is_that_of_run(real):
    question = "What is the capital of France?"
    reply = both_ways(real, question)
    assert "Paris" in reply.choices[0].message.content and reply.choices[0].finish_reason == "stop"
    run = json.loads(subprocess.check_output([BINARY, "run", "-m", REAL_MODEL, "--temp=0", "--json", "-p", question]))
    assert reply.choices[0].message.content == run["text"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (run["prompt_tokens"], len(run["ids"]))


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_three_tokens(real, field):
    reply = both_ways(real, "Tell me a story.", logprobs=True, **{field: 3})
    assert (reply.choices[0].finish_reason, len(reply.choices[0].logprobs.content)) == ("length", 3)
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (3, reply.usage.prompt_tokens + 3)


def test_a_seed_repeats_alone_and_among_eight(real):
    def story(seed):
        return chat(real, "Tell me a story.", temperature=1, seed=seed, max_tokens=12).choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(story, range(-1, 7)))
    assert together == [story(seed) for seed in range(-1, 7)] and len(set(together)) > 4


def test_a_system_prompt_is_read_once(real):
    system = [{"role": "developer", "content": [{"type": "text", "text": "Answer in one word. " * 20}]}]
    first, second = (chat(real, question, system, max_tokens=1).usage for question in ["Hello", "Goodbye"])
    assert first.prompt_tokens_details.cached_tokens < 10 and second.prompt_tokens_details.cached_tokens > 100


def test_logprobs_are_the_softmax_of_the_logits(real, tmp_path):
    ids = [504, 3575, 282, 4649, 314]
    (tmp_path / "ids.json").write_text(json.dumps(ids))
    subprocess.check_call([BINARY, "logits", "-m", REAL_MODEL, "--ids", "ids.json", "-o", "out.npy"], cwd=tmp_path)
    logits = np.load(tmp_path / "out.npy")[-1].astype(np.float64)
    expected = np.sort(logits - np.logaddexp.reduce(logits))[::-1][:5]
    choice = real.completions.create(model="", prompt=ids, max_tokens=3, temperature=0, logprobs=5).choices[0]
    assert list(choice.logprobs.top_logprobs[0].values()) == pytest.approx(expected, abs=1e-5)
    assert choice.logprobs.token_logprobs[0] == pytest.approx(expected[0], abs=1e-5)
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset[:2] == [0, len(choice.logprobs.tokens[0])]

    choice = both_ways(real, "Hello", max_tokens=4, logprobs=True, top_logprobs=3).choices[0]
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == choice.message.content
    for token in choice.logprobs.content:
        assert len(token.top_logprobs) == 3 and token.top_logprobs[0].logprob == token.logprob
        assert 0 < sum(math.exp(rival.logprob) for rival in token.top_logprobs) <= 1


def test_bias_and_penalties(real):
    def words(**options):
        return chat(real, "Hi Hi Hi", max_tokens=6, **options).choices[0].message.content

    assert words(logit_bias={"26843": 100}) == "Hi" * 6
    # The prompt's uses do not count, and the answer's do.
    assert words(logit_bias={"26843": 100}, presence_penalty=200).count("Hi") == 1


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    age: int = pydantic.Field(ge=1, le=120)
    mood: Literal["glad", "sad"]


class Meeting(pydantic.BaseModel):
    guest: Person


def test_json_follows_the_schema(real):
    question = [{"role": "user", "content": "Write a poem about Ada, who is 36."}]
    for seed in range(3):
        reply = real.chat.completions.parse(model="", messages=question, response_format=Meeting, seed=seed)
        assert isinstance(reply.choices[0].message.parsed.guest, Person) and reply.choices[0].finish_reason == "stop"


def test_models_health_and_metrics(real):
    assert [model.id for model in real.models.list()] == [real.models.retrieve("smol").id] == ["smol"]
    with pytest.raises(openai.NotFoundError):
        real.models.retrieve("other")
    root = str(real.base_url).removesuffix("/v1/")
    assert real.with_options(api_key="wrong").get(root + "/health", cast_to=object) == {"status": "ok"}

    def metrics():
        families = text_string_to_metric_families(real.get(root + "/metrics", cast_to=str))
        return {sample.name: sample.value for family in families for sample in family.samples}

    before, usage, after = metrics(), chat(real, "Count to ten.", max_tokens=3).usage, metrics()
    names = ["prompt_tokens_total", "completion_tokens_total", "first_token_seconds_count"]
    assert [after[f"widelane_{name}"] - before[f"widelane_{name}"] for name in names] == [usage.prompt_tokens, 3, 1]


@pytest.mark.parametrize(("stop", "text"), [("two!", "one two"), (["x", "e t"], "on")])
def test_stop(scripted, stop, text):
    assert both_ways(scripted, "@count", stop=stop).choices[0].message.content == text
    assert scripted.completions.create(model="", prompt=["@count"], stop=stop).choices[0].text == text
    # The client's type for a chunk of a completion has no place for a null finish_reason, which OpenAI sends too.
    lenient = scripted.with_options(_extra_kwargs={"_strict_response_validation": False})
    chunks = [
        chunk.choices[0] for chunk in lenient.completions.create(model="", prompt="@count", stop=stop, stream=True)
    ]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (text, "stop")


def test_a_character_of_several_tokens_comes_whole_or_not_at_all(scripted):
    pieces = [chunk.choices[0].delta.content for chunk in chat(scripted, "@llama", stream=True)]
    assert list(filter(None, pieces)) == ["\N{LLAMA}"]
    cut = both_ways(scripted, "@llama", max_tokens=2).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("", "length")


def test_prose_before_a_call_and_the_calls_result(scripted):
    choice = both_ways(scripted, "@call", tools=[WEATHER]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
    assert arguments(choice) == [{"city": "Oslo"}]
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Rain"}
    turns = [{"role": "user", "content": "@call"}, choice.message, result]
    assert chat(scripted, "@count", turns, tools=[WEATHER]).choices[0].message.content == "one two"


def test_several_calls_or_one_or_none(scripted):
    def calls(**options):
        return arguments(both_ways(scripted, "@twice", tools=[WEATHER], **options).choices[0])

    assert calls() == [{"city": "Oslo"}, {"city": "Rome"}]
    assert calls(parallel_tool_calls=False) == [{"city": "Oslo"}]
    assert calls(tool_choice="none") == []


def test_a_malformed_call_is_text(scripted):
    choice = both_ways(scripted, "@broken", tools=[WEATHER]).choices[0]
    assert choice.message.content == '<tool_call>{"name": "weather", oops</tool_call>'
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Meeting"}}])
def test_a_forced_call_follows_its_schema(scripted, choice):
    tools = [openai.pydantic_function_tool(Meeting)] + ([] if choice == "required" else [WEATHER])
    reply = both_ways(scripted, "@count", tools=tools, tool_choice=choice).choices[0]
    assert (reply.message.content, reply.finish_reason) == (None, "tool_calls")
    Meeting.model_validate(*arguments(reply))


def test_a_strict_tool_holds_the_model_to_its_schema_once_it_calls(scripted):
    tools = [openai.pydantic_function_tool(Meeting)]
    assert chat(scripted, "@count", tools=tools).choices[0].message.content == "one two"
    choice = both_ways(scripted, "@call", tools=tools).choices[0]
    assert choice.message.content == "Let me look."
    Meeting.model_validate(*arguments(choice))


def test_reasoning_is_set_apart_and_is_free_of_the_schema(scripted):
    thinking = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    for question, options, content in [
        ("@think", {}, "Four."),
        ("Opened by the template", thinking, "Four."),
        ("In JSON", thinking | {"response_format": {"type": "json_object"}}, "{}"),
    ]:
        message = both_ways(scripted, question, **options).choices[0].message
        assert (message.reasoning_content, message.content) == ("Two and two.", content)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 0),
        ("audio", {"voice": "alloy"}),
        ("functions", [WEATHER["function"]]),
        ("reasoning_effort", 3),
        ("mirostat", 2),
        ("max_tokens", -3),
        ("temperature", "warm"),
        ("temperature", -1),
        ("top_logprobs", 21),
        ("logit_bias", {"99999": 1}),
        ("stop", ["a"] * 17),
        ("tool_choice", "required"),
        ("tools", [{"type": "custom"}]),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"unevaluatedProperties": False}}}),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, field, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(scripted, "@count", stream=True, extra_body={field: value})
    assert field in refusal.value.body["message"] and refusal.value.type == "invalid_request_error"


def test_what_changes_nothing_is_accepted(scripted):
    reply = chat(scripted, "@count", n=1, user="u", store=False, metadata={"a": "b"}, seed=None, audio=None)
    assert reply.choices[0].message.content == "one two"


def test_a_wrong_key_and_a_large_body(scripted):
    with pytest.raises(openai.AuthenticationError) as refusal:
        chat(scripted.with_options(api_key="wrong"), "@count")
    assert refusal.value.code == "invalid_api_key"
    with pytest.raises(openai.APIStatusError, match="10000 bytes") as refusal:
        chat(scripted, "x" * 10000)
    assert refusal.value.status_code == 413


def test_the_context_is_never_cut_silently(scripted_model):
    with serving(scripted_model, "-c", "64") as client:
        with pytest.raises(openai.BadRequestError, match="65 tokens.* 64") as refusal:
            client.completions.create(model="", prompt=[65] * 65)
        assert refusal.value.code == "context_length_exceeded"
        reply = client.completions.create(model="", prompt=[65] * 60, max_tokens=20, logit_bias={"65": 100})
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("AAAA", "length")


def test_a_full_queue_keep_alives_and_leaving(scripted_model):
    flags = ["--parallel", "1", "--queue", "1", "--keep-alive", "0.01", "-c", "200000"]
    with serving(scripted_model, *flags) as client:
        endless = chat(client, "Go", stream=True, logit_bias={"65": 100})
        waiting = chat(client, "@count", stream=True)
        with pytest.raises(openai.RateLimitError):
            chat(client, "@count")
        lines = waiting.response.iter_lines()
        assert ": keep-alive" in lines
        endless.close()
        assert "data: [DONE]" in lines
