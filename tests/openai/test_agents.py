"""What agents rely on, from the request to the reply: calls, schemas beside tools, and histories sent back."""

import asyncio

import agents
import openai
import pydantic
import pytest
from made_up import JSON_CALL, MADE_TO_THINK, PLAIN, THINKS, json_call, template
from test_api import arguments, both_ways, chat

ANY_OBJECT = {"type": "json_object"}


def tool(strict=False, **properties):
    parameters = {"type": "object", "properties": properties or {"room": {"type": "string"}}}
    if strict:
        parameters |= {"required": list(parameters["properties"]), "additionalProperties": False}
    return {"type": "function", "function": {"name": "lamp", "parameters": parameters, "strict": strict}}


class Report(pydantic.BaseModel):
    city: str
    celsius: int


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_completes_a_typed_agent_with_two_tools(recite, streamed):
    # A prompt ends with the last message, so each tool's result is the cue for the next step.
    last_word = template(JSON_CALL, "{{ messages[-1].content }}", before="{# </think> #}")
    after = {
        "Oslo": [json_call("temperature", city="Oslo")],
        "-3 C": ["<think>", "That is all.", "</think>", '{"city": "Oslo", "celsius": -3}'],
    }
    server = recite([json_call("home", person="Ada")], last_word, "-c", "8192", after=after)
    asked = []

    @agents.function_tool
    def home(person: str) -> str:
        """The city in which a person lives."""
        asked.append(person)
        return "Oslo"

    @agents.function_tool
    def temperature(city: str) -> str:
        """The temperature in a city."""
        asked.append(city)
        return "-3 C"

    async def run_agent():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=server.base_url, api_key="secret", http_client=direct) as client:
            model, tools = agents.OpenAIChatCompletionsModel("any", client), [home, temperature]
            agent = agents.Agent("Weather", instructions="Help.", model=model, tools=tools, output_type=Report)
            if not streamed:
                return await agents.Runner.run(agent, "How cold is it where Ada lives?")
            result = agents.Runner.run_streamed(agent, "How cold is it where Ada lives?")
            async for _ in result.stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)
    result = asyncio.run(run_agent())
    assert (asked, result.final_output) == (["Ada", "Oslo"], Report(city="Oslo", celsius=-3))


def test_with_tools_and_a_schema_the_model_calls_or_follows_the_schema(recite):
    options = {"tools": [tool()], "response_format": ANY_OBJECT}
    choice = both_ways(recite([json_call(room="attic")], THINKS), "Go on.", **options).choices[0]
    assert (arguments(choice), choice.finish_reason) == ([{"room": "attic"}], "tool_calls")
    choice = both_ways(recite(["Prose."], THINKS, fallback='{"a": 1}'), "Go on.", **options).choices[0]
    assert (choice.message.content, choice.finish_reason) == ('{"a": 1}', "stop")


@pytest.mark.parametrize("control", [[], ["<think>", "</think>"]])
def test_a_schema_waits_for_reasoning_that_the_model_opens(recite, control):
    client = recite(["<think>", "Count.", "</think>", "Five."], THINKS, control=control, fallback='{"n": 5}')
    message = both_ways(client, "Go on.", response_format=ANY_OBJECT).choices[0].message
    assert (message.reasoning_content, message.content) == ("Count.", '{"n": 5}')


def test_what_the_grammar_cannot_hold_is_checked_at_the_end(recite):
    unique = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    shape = {"type": "json_schema", "json_schema": {"name": "list", "schema": unique}}
    assert chat(recite(["[1, 2]"], PLAIN), "Go on.", response_format=shape).choices[0].message.content == "[1, 2]"
    for script, form, options in [
        ("[1, 1]", PLAIN, {"response_format": shape}),
        (json_call(levels=[1, 1]), THINKS, {"tools": [tool(strict=True, levels=unique)]}),
    ]:
        client = recite([script], form)
        for stream in [False, True]:
            with pytest.raises(openai.APIError, match="uniqueItems"):
                list(chat(client, "Go on.", stream=stream, **options))


def test_strict_calls_may_be_several_or_one(recite):
    client, tools = recite([json_call(room="attic"), "\n" + json_call(room="hall")], THINKS), [tool(strict=True)]
    assert arguments(both_ways(client, "Go on.", tools=tools).choices[0]) == [{"room": "attic"}, {"room": "hall"}]
    only = both_ways(client, "Go on.", tools=tools, parallel_tool_calls=False).choices[0]
    assert arguments(only) == [{"room": "attic"}]


LINES = [f"line {number} of a long file\n" for number in range(40)]
LONG_CALL = ["</think>", "<tool_call>\n<function=lamp>\n<parameter=room>\n", *LINES]


def test_a_long_call_is_streamed(recite):
    client = recite([*LONG_CALL, "</parameter>\n</function>\n</tool_call>"], MADE_TO_THINK, "--speculate", "off")
    assert arguments(both_ways(client, "Go on.", tools=[tool()]).choices[0]) == [{"room": "".join(LINES)[:-1]}]
    assert (
        sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chat(client, "Go on.", tools=[tool()], stream=True))
        > 9
    )


def test_a_long_call_that_is_cut_off_is_never_given_as_a_call(recite):
    client = recite([*LONG_CALL, "</parameter>\n</function>\n</tool_call>"], MADE_TO_THINK)
    choice = chat(client, "Go on.", tools=[tool()], max_tokens=30).choices[0]
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "length") and LINES[20] in choice.message.content
    chunks = list(chat(client, "Go on.", tools=[tool()], max_tokens=30, stream=True))
    assert chunks[-1].choices[0].finish_reason == "length"


def test_a_long_call_that_goes_wrong_is_text_or_an_error(recite):
    opening = '<tool_call>\n{"name": "lamp", "arguments": {"room": "'
    script = [opening, *(line.strip() for line in LINES), '" oops}}\n</tool_call>']
    client = recite(script, THINKS)
    choice = chat(client, "Go on.", tools=[tool()]).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("".join(script), None, "stop")
    with pytest.raises(openai.APIError, match="malformed"):
        list(chat(client, "Go on.", tools=[tool()], stream=True))


def test_a_call_inside_reasoning_with_the_models_own_digits(recite):
    call = "<tool_call>\n<function=lamp>\n<parameter=level>\n89833000331541382329\n</function>\n</tool_call>"
    client = recite(["It is dark.\n", call], MADE_TO_THINK)
    choice = both_ways(client, "Go on.", tools=[tool(level={"type": "integer"})]).choices[0]
    assert (choice.message.reasoning_content, arguments(choice)) == ("It is dark.", [{"level": 89833000331541382329}])


@pytest.mark.parametrize("form", [template("RUN {{ f.name }} WITH {{ f.arguments | tojson }}"), "{{ messages }}"])
def test_a_form_of_call_that_is_not_known_is_refused(recite, form):
    client = recite(["ok"], form)
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, "Go on.", tools=[tool()])
    assert refusal.value.param == "tools"


@pytest.mark.parametrize(
    "choice",
    [
        "any",
        {"type": "function", "name": "lamp"},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"function": {"name": "lamp"}}]}},
    ],
)
def test_other_ways_to_require_a_call(recite, choice):
    client = recite(["Prose."], THINKS, fallback=json_call(room="attic"))
    untyped = {"function": tool()["function"]}
    reply = chat(client, "Go on.", extra_body={"tools": [untyped], "tool_choice": choice, "ignore_eos": True})
    assert arguments(reply.choices[0]) == [{"room": "attic"}]


@pytest.mark.parametrize("given", ['{"room": "at', "null", "", {"room": "attic"}, None, '{"room": "\\ud83d"}'])
def test_a_history_is_made_to_fit_the_template(recite, given):
    one_system = "{{ raise_exception('no') if messages[1:] | selectattr('role', 'eq', 'system') | list }}"
    call = {"id": "call_1", "type": "function", "function": {"name": "lamp", "arguments": given}}
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": "Light, please."},
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "done"},
    ]
    client = recite(["</think>", "ok"], one_system + MADE_TO_THINK)
    assert chat(client, "Thanks.", history, tools=[tool()]).choices[0].message.content == "ok"
