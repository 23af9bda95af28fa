"""Checks that each chat template in a folder either has its own tool calls parsed, or has tools refused.

    python3 tools/census_templates.py target/release/widelane llama.cpp/models/templates

Jinja2 renders a call through each template, and a made-up model with that template recites it to the server. A template
that renders no call has nothing to recite, so the model is made to call, and must do so in a form that is read back.
It needs jinja2, numpy and gguf.
"""

import argparse
import collections
import contextlib
import http.client
import io
import json
import logging
import os
import re
import runpy
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from jinja2.sandbox import SandboxedEnvironment
from serving import Json, server

reciting = runpy.run_path(str(Path(__file__).parents[1] / "tests/openai/made_up.py"))["reciting"]

QUESTION: Json = {"role": "user", "content": "Light the lamp."}
ARGUMENTS = {"level": 3, "room": "12 Attic Lane"}
PROPERTIES = {
    "level": {"type": "integer", "description": "How bright."},
    "room": {"type": "string", "description": "Where."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["room"]}
TOOL: Json = {
    "type": "function",
    "function": {"name": "lamp", "description": "Lights a lamp.", "parameters": PARAMETERS},
}


def render(source: str, messages: list[Json], add_generation_prompt: bool) -> str:
    """What the template writes after the question."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, indent: int | None = None, **_: Any) -> str:
        return json.dumps(value, indent=indent, default=list)

    jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = to_json
    jinja.globals.update(raise_exception=refuse, strftime_now=str, bos_token="", eos_token="", tools=[TOOL])
    template = jinja.from_string(re.sub(r"\{%-? *(end)?generation *-?%\}", "", source))
    return template.render(messages=messages, add_generation_prompt=add_generation_prompt).split(QUESTION["content"])[
        -1
    ]


def own_call(source: str) -> str | None:
    """What a model with this template writes to call the tool, up to and with the end of its turn."""
    for arguments in [ARGUMENTS, json.dumps(ARGUMENTS)]:
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "lamp", "arguments": arguments}}
        with contextlib.suppress(Exception):
            opening = render(source, [QUESTION], True)
            turn = render(source, [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], False)
            # The two may part in the middle of a marker.
            shared = re.sub(r"<[^<>]*$", "", os.path.commonprefix([opening, turn]))
            written = turn[len(shared) :]
            closing = "</think>" if opening.rstrip().endswith("<think>") and "</think>" not in written else ""
            return closing + written if "Attic" in written else None
    return None


def ask(port: int, **fields: Any) -> tuple[int, Json]:
    body = {"messages": [QUESTION], "tools": [TOOL], "temperature": 0, "max_tokens": 300} | fields
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


def calls_of(reply: Json) -> list[tuple[str, Json]]:
    calls = reply["choices"][0]["message"].get("tool_calls") or [] if "choices" in reply else []
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def judge(binary: str, source: str, model: Path) -> tuple[str, str]:
    """The verdict on one template, and its reason."""
    call = own_call(source)
    # The made-up vocabulary is SentencePiece's, in which only a control token keeps DeepSeek's "▁".
    pieces = re.split("(<｜[^<>]*▁[^<>]*｜>)", call or "No call.")
    script = list(dict.fromkeys(piece for piece in pieces if len(piece) > 1))
    control = [piece for piece in script if "▁" in piece]
    reciting(model, script, source, control, keys={"llama.context_length": 65536})
    with contextlib.redirect_stdout(io.StringIO()), server(binary, str(model), "--widest", "-t", "1") as (port, _):
        status, reply = ask(port)
        if status != 200:
            return "refused" if status == 400 else "WRONG", reply["error"]["message"]
        if call is None:
            status, reply = ask(port, tool_choice="required", tools=[{**TOOL, "function": {"name": "lamp"}}])
            return ("known by its instructions", "") if calls_of(reply) == [("lamp", {})] else ("WRONG", str(reply))
    if calls_of(reply) != [("lamp", ARGUMENTS)]:
        return "WRONG", str(reply["choices"][0]["message"])
    return "parsed", f"leaving {reply['choices'][0]['message']['content']!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    # gguf warns that the context's length is set twice.
    logging.disable(logging.WARNING)
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(arguments.folder.glob("*.jinja")):
            verdict, reason = judge(arguments.binary, path.read_text(encoding="utf-8"), Path(scratch, "model.gguf"))
            counts[verdict] += 1
            print(f"{path.stem}: {verdict}{reason and ': '}{reason}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if not counts or "WRONG" in counts:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
