"""ollama's paths, through its client."""

import json

import ollama
import pytest
from clients import STRICT_CITY, as_ollama, fetch, send
from made_up import BROKEN_CALL, THINKS

GREEDY = {"temperature": 0}


def weather(city: str) -> str:
    """Tells the weather.

    Args:
        city: Where.
    """
    return f"Rain in {city}"


def both_ways(client, question, **fields):
    """The whole reply, once the streamed one has been found to agree with it."""
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
    fields = {"model": "any", "messages": messages, "options": GREEDY} | fields
    whole, lines = as_ollama(client).chat(**fields), list(as_ollama(client).chat(stream=True, **fields))
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]

    def essence(replies):
        text, thinking = ("".join(reply.message.get(key) or "" for reply in replies) for key in ("content", "thinking"))
        calls = [call for reply in replies for call in reply.message.tool_calls or []]
        logprobs = [token for reply in replies for token in reply.logprobs or []]
        last = replies[-1]
        return text, thinking, calls, logprobs, last.done_reason, last.prompt_eval_count, last.eval_count

    assert essence(lines) == essence([whole])
    return whole


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"num_ctx": 8192, "num_predict": -1, "seed": -1, "mirostat": 0}, "one two", "stop"),
        ({"num_predict": 1}, "one", "length"),
        ({"stop": ["tw"]}, "one ", "stop"),
    ],
)
def test_text_options_and_times(scripted, options, text, reason):
    reply = both_ways(scripted, "@count", options=GREEDY | options, logprobs=True, top_logprobs=2, keep_alive="10m")
    assert (reply.message.content, reply.done_reason, reply.logprobs[0].token) == (text, reason, "one")
    assert reply.total_duration == reply.load_duration + reply.prompt_eval_duration + reply.eval_duration > 0


def test_thinking_and_a_call_that_is_answered(agent):
    reply = both_ways(agent, "Weather?", tools=[weather], think=True)
    assert (reply.message.thinking, reply.message.content) == ("Two and two.", "Let me look.")
    (call,) = reply.message.tool_calls
    result = {"role": "tool", "tool_name": call.function.name, "content": weather(**call.function.arguments)}
    after = both_ways(agent, [{"role": "user", "content": "Weather?"}, reply.message, result], tools=[weather])
    assert after.prompt_eval_count > reply.prompt_eval_count + len("Let me look.Rain in Oslo")


def test_even_a_stream_gives_a_malformed_call_as_text(recite):
    message = both_ways(recite(BROKEN_CALL, THINKS), "x", tools=[weather]).message
    assert (message.content, message.tool_calls) == ("".join(BROKEN_CALL), None)


def test_formats(scripted):
    assert json.loads(both_ways(scripted, "@count", format=STRICT_CITY).message.content)["city"] in ("Oslo", "Rome")
    assert json.loads(both_ways(scripted, "@count", format="json").message.content) == {}


def test_generate_with_and_without_the_template(scripted):
    def generate(**fields):
        return as_ollama(scripted).generate(model="any", options=GREEDY, **fields)

    thought = generate(prompt="@think", system="Add.")
    assert (thought.thinking, thought.response, thought.prompt_eval_count) == ("Two and two.", "Four.", 7)
    assert generate(prompt="@count", raw=True).prompt_eval_count == 1
    assert "".join(line.response for line in generate(prompt="@count", stream=True)) == "one two"
    assert (generate().done_reason, generate(keep_alive=0).done_reason) == ("load", "unload")


def test_it_streams_unless_told_not_to(scripted):
    _, text = send(scripted, "/api/generate", {"prompt": "@count", "options": GREEDY})
    lines = [json.loads(line) for line in text.splitlines()]
    assert len(lines) > 1 and "".join(line["response"] for line in lines) == "one two"


def test_what_it_tells_of_models(real, agent):
    client = as_ollama(real)
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("smol")
    assert (listed.model, running.model, running.context_length) == ("smol", "smol", 1024)
    assert (listed.details.family, listed.details.parameter_size) == ("llama", "134.52M")
    assert shown.modelinfo["llama.context_length"] == 8192 and "<|im_start|>" in shown.template
    assert shown.capabilities == ["completion"]
    assert as_ollama(agent).show("any").capabilities == ["completion", "tools", "thinking"]
    assert [part.isdigit() for part in fetch(real, "/api/version")["version"].split(".")] == [True] * 3


def test_errors(scripted):
    client, picture = as_ollama(scripted), [{"role": "user", "content": "What is it?", "images": [b"png"]}]
    for ask, status, words in [
        (lambda: as_ollama(scripted, key="wrong").list(), 401, "API key"),
        (lambda: client.chat("any", picture), 400, "only text"),
        (lambda: client.generate("any", "What is it?", images=[b"png"]), 400, "only text"),
        (lambda: client.generate("any", "x", options={"mirostat": 2}), 400, "mirostat"),
        (lambda: client.generate("any", "x", template="{{ .Prompt }}"), 400, "template"),
        (lambda: client.generate("any", "x", keep_alive="soon"), 400, "keep_alive"),
        (lambda: client.generate("any", "x", suffix="y"), 400, "filling in the middle"),
        (lambda: list(client.generate("any", "x" * 3000, stream=True)), 400, "context"),
        (lambda: client.pull("owner/model"), 403, "widelane pull"),
    ]:
        with pytest.raises(ollama.ResponseError, match=words) as refusal:
            ask()
        assert refusal.value.status_code == status and isinstance(refusal.value.error, str)
