#!/usr/bin/env python3
"""Checks that a real thinking model is of use to an agent through `widelane serve`, on loopback.

usage: tools/check_agents.py BINARY MODEL [SERVE FLAGS...]

First the model must think, call a tool, take its result and answer. Then OpenAI's Agents SDK, with its defaults but for
the chat-completions model class, must complete a typed agent with two tools. The SDK sets no seed and no temperature,
so that part can vary from run to run. It needs the packages of tests/openai/requirements.txt.
"""

import asyncio
import json
import sys
import time
from typing import Any

import agents
import openai
import pydantic
from serving import server

MOST_ROUNDS_OF_CALLS = 3
CELSIUS, KNOTS = {"Tromso": -17}, {"Tromso": 23}


class CheckFailed(Exception):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


async def check_a_turn_with_a_tool(client: openai.AsyncOpenAI) -> None:
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "temperature", "description": "A city's temperature now.", "parameters": parameters}
    messages: list[Any] = [{"role": "user", "content": "What is the temperature in Tromso now?"}]

    async def next_turn() -> Any:
        tools: Any = [{"type": "function", "function": function}]
        reply = await client.chat.completions.create(
            model="any", messages=messages, tools=tools, seed=1, max_tokens=1500, reasoning_effort="medium"
        )
        print(reply.choices[0].message.model_dump_json(exclude_none=True), flush=True)
        messages.append(reply.choices[0].message)
        return reply.choices[0].message

    turn = await next_turn()
    require(getattr(turn, "reasoning_content", None), "the model did not think")
    require(turn.tool_calls, "the model called no tool")
    for _ in range(MOST_ROUNDS_OF_CALLS):
        for call in turn.tool_calls:
            require(json.loads(call.function.arguments).get("city", "").startswith("Troms"), "the city is wrong")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "-17 degrees Celsius"})
        turn = await next_turn()
        if not turn.tool_calls:
            break
    require(not turn.tool_calls, "the model kept calling the tool")
    require("17" in (turn.content or ""), "the answer does not use the tool's result")


class Report(pydantic.BaseModel):  # type: ignore[misc, unused-ignore]
    celsius: int
    knots: int


async def check_a_typed_agent(client: openai.AsyncOpenAI) -> None:
    called: list[str] = []

    def wind(city: str) -> str:
        """The wind's speed in a city now, in knots."""
        print(f"wind({city!r})", flush=True)
        called.append("wind")
        return f"{KNOTS[city]} knots" if city in KNOTS else "There is no such city."

    def temperature(city: str) -> str:
        """The temperature in a city now, in degrees Celsius."""
        print(f"temperature({city!r})", flush=True)
        called.append("temperature")
        return f"{CELSIUS[city]} degrees Celsius" if city in CELSIUS else "There is no such city."

    agent = agents.Agent(
        name="Weather",
        instructions='Use the tools. When you have their results, answer as {"celsius": ..., "knots": ...}.',
        model=agents.OpenAIChatCompletionsModel("any", client),
        tools=[agents.function_tool(wind), agents.function_tool(temperature)],
        output_type=Report,
    )
    result = await agents.Runner.run(agent, "How cold and how windy is Tromso now?")
    print(repr(result.final_output), flush=True)
    require(set(called) == {"wind", "temperature"}, f"the agent called {called}")
    require(result.final_output == Report(celsius=-17, knots=23), "the report is wrong")


async def main(binary: str, model: str, *flags: str) -> None:
    agents.set_tracing_disabled(True)
    failures = []
    with server(binary, model, *flags) as (port, _):
        url, direct = f"http://127.0.0.1:{port}/v1", openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=url, api_key="none", http_client=direct, timeout=3600) as client:
            for check in [check_a_turn_with_a_tool, check_a_typed_agent]:
                started = time.monotonic()
                try:
                    await check(client)
                    print(f"{check.__name__}: passed in {time.monotonic() - started:.0f} s", flush=True)
                except CheckFailed as problem:
                    failures.append(f"{check.__name__}: failed: {problem}")
                    print(failures[-1], flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
