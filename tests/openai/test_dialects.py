"""One conversation in every dialect."""

import json

import pytest
from clients import CITY, HELLO, as_anthropic, as_ollama, metric, opened
from conftest import serving
from made_up import JSON_CALL, THINKS, template

SYSTEM, SAMPLING = "Be brief.", {"temperature": 0.8, "top_k": 30, "seed": 7}
FUNCTION = {"name": "weather", "description": "Tells the weather.", "parameters": CITY}


def answers(client, conversations, tools=()):
    """Each dialect's text, and its counts of tokens: in the prompt, and written."""
    chat, responses, anthropic, ollama = conversations
    functions = [{"type": "function", "function": function} for function in tools]
    system = [{"role": "system", "content": SYSTEM}]

    reply = client.chat.completions.create(
        model="any", messages=system + chat, tools=functions, max_tokens=12, extra_body=SAMPLING
    )
    usage = reply.usage
    yield reply.choices[0].message.content, usage.prompt_tokens, usage.completion_tokens

    flat = [{"type": "function", "strict": False, **function} for function in tools]
    reply = client.responses.create(
        model="any", instructions=SYSTEM, input=responses, tools=flat, max_output_tokens=12, extra_body=SAMPLING
    )
    # Only the very same tokens are found in the cache.
    assert reply.usage.input_tokens_details.cached_tokens == usage.prompt_tokens - 1
    yield reply.output_text, reply.usage.input_tokens, reply.usage.output_tokens

    own = [{"name": it["name"], "description": it["description"], "input_schema": it["parameters"]} for it in tools]
    reply = as_anthropic(client).messages.create(
        model="any", system=SYSTEM, messages=anthropic, tools=own, max_tokens=12, extra_body=SAMPLING
    )
    assert reply.usage.input_tokens == 1
    yield reply.content[0].text, 1 + reply.usage.cache_read_input_tokens, reply.usage.output_tokens

    before = metric(client, "cached_tokens_total")
    reply = as_ollama(client).chat("any", system + ollama, tools=functions, options=SAMPLING | {"num_predict": 12})
    assert metric(client, "cached_tokens_total") - before == usage.prompt_tokens - 1
    yield reply.message.content, reply.prompt_eval_count, reply.eval_count


def test_a_real_model_gives_the_same_tokens(real):
    conversation = [*HELLO, {"role": "assistant", "content": "Hi!"}, {"role": "user", "content": "Name a fish."}]
    first, *others = answers(real, [conversation] * 4)
    assert others == [first] * 3 and first[2] > 3


def test_reasoning_calls_and_results_make_the_same_prompt(recite):
    shows_all = template(JSON_CALL).replace("{{ m.content }}", "{{ m.reasoning_content or '' }}|{{ m.content }}")
    client, city, said = recite(["Take a", " coat."], shows_all), {"city": "Oslo"}, "Let me look."
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": json.dumps(city)}}
    chat = [
        {"role": "assistant", "content": said, "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    responses = [
        {"type": "reasoning", "id": "b", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": said}]},
        {"type": "function_call", "call_id": "a", **call["function"]},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": said},
        {"type": "tool_use", "id": "a", "name": "weather", "input": city},
    ]
    anthropic = [
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Rain"}]},
    ]
    own_call = {"function": {"name": "weather", "arguments": city}}
    ollama = [
        {"role": "assistant", "content": said, "thinking": "Hm.", "tool_calls": [own_call]},
        {"role": "tool", "tool_name": "weather", "content": "Rain"},
    ]
    # ollama's client writes a schema's keys in this order, whatever it is given.
    function = FUNCTION | {"parameters": {key: CITY[key] for key in ("type", "required", "properties")}}
    first, *others = answers(client, [HELLO + turns for turns in (chat, responses, anthropic, ollama)], [function])
    assert others == [first] * 3 and first[0] == "Take a coat."


def test_arguments_that_are_an_object_keep_the_models_own_digits(recite):
    arguments = {"id": 89833000331541382329, "$verbatim": "{"}
    client = recite(
        [f'<tool_call>\n{{"name": "f", "arguments": {json.dumps(arguments, indent=1)}}}\n</tool_call>'], THINKS
    )
    tools = [{"name": "f", "input_schema": {"type": "object"}}]
    message = as_anthropic(client).messages.create(model="any", messages=HELLO, tools=tools, max_tokens=9)
    *_, line, _ = as_ollama(client).chat("any", HELLO, tools=[{"function": {"name": "f"}}], stream=True)
    assert message.content[0].input == line.message.tool_calls[0].function.arguments == arguments


def test_a_stamp_that_a_proxy_has_passed_on_is_left_out(scripted):
    def prompt_tokens(system):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "@count"}]
        return scripted.chat.completions.create(model="any", messages=messages).usage.prompt_tokens

    stamp = "x-anthropic-billing-header: cc_version=2.1; cch=defa0;"
    assert prompt_tokens(stamp + SYSTEM) == prompt_tokens(f"{stamp}\n\n{SYSTEM}") == prompt_tokens(SYSTEM)
    assert prompt_tokens(SYSTEM + stamp) == prompt_tokens(SYSTEM) + len(stamp)


@pytest.mark.parametrize(
    ("path", "body", "sign_of_life"),
    [
        ("/v1/responses", {"input": "x"}, "event: response.in_progress"),
        ("/v1/messages", {"messages": HELLO}, "event: ping"),
        ("/api/chat", {"messages": HELLO}, '"content":""},"done":false'),
    ],
)
def test_a_stream_that_waits_is_kept_alive_in_its_own_way(scripted_model, path, body, sign_of_life):
    with serving(scripted_model, "--parallel", "1", "--keep-alive", "0.01", "-c", "200000") as client:
        with client.completions.create(model="any", prompt="Go", stream=True, logit_bias={"65": 100}):
            with opened(client, path, body | {"stream": True}) as lines:
                signs = (line for line in lines if sign_of_life in line.decode())
                assert next(signs) and next(signs)
