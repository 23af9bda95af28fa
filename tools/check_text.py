#!/usr/bin/env python3
"""Check the tokenizers against llama.cpp, and the chat templates against Python's jinja2.

Needs a llama.cpp checkout, for its vocabularies, vectors and templates. With its llama-tokenize program, more ids are
compared.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

Json = dict[str, Any]

# Each vocabulary of llama.cpp's, and the templates that are rendered with it.
FAMILIES = {
    "llama-bpe": ["meta-llama-*"],
    "llama-spm": ["mistralai-*", "Mistral-*", "unsloth-mistral-*"],
    "qwen2": ["Qwen-*", "Qwen3-Coder*", "HuggingFaceTB-*"],
    "qwen35": ["Qwen3.5-*"],
    "gemma-4": ["google-gemma-4-*"],
    "gpt-2": [],
    "starcoder": [],
    "refact": [],
    "command-r": [],
    "mpt": [],
    "phi-3": ["microsoft-Phi-*"],
    "deepseek-llm": [],
    "bert-bge": [],
}
SEPARATOR = "\n__ggml_vocab_test__\n"
FRAGMENTS = [
    *" \t\n\r/.'aZ7<|>\u00a0\u3000\u0301\u2581²éЖ中🦙",
    *["  ", "\r\n", "'s", "'LL", " the", "HTTPServer", "2024", "नमस्ते", "สวัสดี", "<s>", "<think>", "<|im_end|>"],
]
# At these characters llama.cpp departs from the published tokenizer, which widelane follows.
DEPARTURES = {"ggml-vocab-deepseek-llm": "\u3000", "ggml-vocab-bert-bge": "\u2581"}
PROPERTIES = {
    "city": {"type": "string", "description": "A city, such as <Zürich> & 'others'"},
    "days": {"type": "integer", "description": "How many", "minimum": 1e-7, "default": None},
    "units": {"type": "array", "description": "Units", "items": {"type": "string", "enum": ["C", "F"]}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": PARAMETERS}}]
ARGUMENTS = {"city": 'Zü"rich\n', "days": 2, "units": ["C", "it's"], "exact": True, "near": {"km": 1.0, "by": None}}
SYSTEM = {"role": "system", "content": "Be brief. "}
QUESTION = {"role": "user", "content": "\nIs 1 < 2 in Zürich? 🦙\n"}
ANSWER = {"role": "assistant", "content": "Yes."}
CALL = {"type": "function", "id": "call12345", "function": {"name": "weather", "arguments": ARGUMENTS}}
CALLER = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": '{"sky": "clear"}', "tool_call_id": "call12345"}
CONVERSATIONS: list[list[Json]] = [
    [QUESTION],
    [SYSTEM, QUESTION, ANSWER, QUESTION],
    [QUESTION, QUESTION],
    [QUESTION, {**ANSWER, "reasoning_content": "Compare them."}, QUESTION],
    [QUESTION, {**ANSWER, "content": "<think>\nCompare them.\n</think>\n\nYes."}, QUESTION],
    [QUESTION, {**CALLER, "content": "One moment.", "reasoning_content": "Ask.", "tool_calls": [CALL, CALL]}, RESULT],
    [SYSTEM, QUESTION, CALLER, RESULT, ANSWER, QUESTION],
]
# Histories as clients send them back, a letter for each message. `history` gives the letters' meanings.
HISTORIES = ["sucr", "suCrr", "sutrau", "sutrcr", "ucru", "ssu", "suasu", "suu", "auaau", "sur", "ubr", "sua"]


def history(letters: str) -> list[Json]:
    """Each text in the conversation is a word of its own, which starts with `word`.

    s, u and a are the system, the user and the assistant; c is a call, C two calls, t a call after text, and b a call
    whose arguments are cut short; r is the next result.
    """
    words = (f"word{number:03}" for number in itertools.count())
    ids = (f"call_{number}" for number in itertools.count())
    messages: list[Json] = []
    unanswered: list[str] = []
    for letter in letters:
        if letter in "sua":
            messages.append({"role": {"s": "system", "u": "user", "a": "assistant"}[letter], "content": next(words)})
        elif letter == "r":
            call_id = unanswered.pop(0) if unanswered else next(ids)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": next(words)})
        else:
            unanswered = [next(ids) for _ in range(2 if letter == "C" else 1)]
            arguments = ('{"city": "' + next(words) + ("" if letter == "b" else '"}') for _ in unanswered)
            functions = [{"name": "weather", "arguments": text} for text in arguments]
            calls = [
                {"type": "function", "id": id_, "function": it} for id_, it in zip(unanswered, functions, strict=True)
            ]
            messages.append(
                {"role": "assistant", "content": next(words) if letter == "t" else None, "tool_calls": calls}
            )
    return messages


def probe(program: Path, vocabulary: Path, requests: list[Json]) -> list[Json]:
    """The probe's description of the file, then its reply to each request."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.run([program, vocabulary], input=lines.encode(), stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def peer_ids(program: Path, vocabulary: Path, text: str, *flags: str) -> list[int]:
    command = [str(program), "-m", str(vocabulary), "--stdin", "--ids", "--no-escape", "--log-disable", *flags]
    ids: list[int] = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    return ids


def check_tokenizer(args: argparse.Namespace, vocabulary: Path) -> Iterator[tuple[str, bool]]:
    cases: list[tuple[str, list[int]]] = []
    if vocabulary not in args.model:
        texts = Path(f"{vocabulary}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        rows = Path(f"{vocabulary}.out").read_text().splitlines()
        cases = [(text, [int(word) for word in row.split()]) for text, row in zip(texts, rows, strict=True)]
    fragments = [fragment for fragment in FRAGMENTS if fragment != DEPARTURES.get(vocabulary.stem)]
    texts = ["".join(random.Random(1).choices(fragments, k=30_000))]
    if args.long_runs:
        texts += [character * 131_072 for character in "Z .\n"]
    for text in texts if args.llama_tokenize else []:
        try:
            cases.append((text, peer_ids(args.llama_tokenize, vocabulary, text, "--no-bos", "--no-parse-special")))
        except subprocess.CalledProcessError as error:
            print(f"  no reference for {text[:8]!r}...: llama-tokenize ended with status {error.returncode}")
    _, *replies = probe(args.probe, vocabulary, [{"text": text} for text, _ in cases])
    for (text, expected), reply in zip(cases, replies, strict=True):
        yield f"ids of {text[:40]!r}", reply.get("ids") == expected


def python_template(source: str) -> jinja2.Template:
    """The template as transformers sets it up."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=refuse, strftime_now=datetime.now(UTC).strftime)
    return environment.from_string(source)


def python_render(template: jinja2.Template, variables: Json) -> str | None:
    try:
        return template.render(variables)
    except (jinja2.TemplateError, TypeError):
        return None


def shows_all(prompt: str | None, messages: list[Json]) -> bool:
    """Whether the prompt has the last line of each message and each call's city, and leaves the model's turn open."""
    texts = [message["content"].strip().split("\n")[-1] for message in messages]
    calls = sum(len(message.get("tool_calls", [])) for message in messages)
    if prompt is None or prompt.endswith("<turn|>\n"):
        return False
    return all(text in prompt or json.dumps(text) in prompt for text in texts) and prompt.count('"rich') >= calls


def as_api(message: Json) -> Json:
    """The message as a client sends it, with each call's arguments as a string."""
    calls = [
        {**call, "function": {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return {**message, "tool_calls": calls}


def check_templates(args: argparse.Namespace, vocabulary: Path, paths: list[Path]) -> Iterator[tuple[str, bool]]:
    sources = {path.name: path.read_text() for path in paths}
    if not sources and vocabulary not in args.model:
        return
    [file] = probe(args.probe, vocabulary, [])
    if file["template"]:
        sources["the file's template"] = file["template"]
    tokens = {name: file[name] for name in ("bos_token", "eos_token")}
    for name, source in sources.items():
        tool_sets = [[], TOOLS] if "tools" in source else [[]]
        cases = list(itertools.product(CONVERSATIONS, tool_sets, [None, False, True]))
        requests = [
            {"template": source, "messages": list(map(as_api, messages)), "tools": tools, "thinking": thinking}
            for messages, tools, thinking in cases
        ]
        _, *replies = probe(args.probe, vocabulary, requests)
        template = python_template(source)
        for (messages, tools, thinking), reply in zip(cases, replies, strict=True):
            variables = {"messages": messages, "tools": tools or None, "add_generation_prompt": True, **tokens}
            expected = python_render(template, variables | ({} if thinking is None else {"enable_thinking": thinking}))
            case = f"{name}, conversation {CONVERSATIONS.index(messages)}, tools {bool(tools)}, thinking {thinking}"
            # What jinja2 refuses or leaves out is rearranged, so there the two differ.
            same = reply.get("text") == expected if shows_all(expected, messages) else "text" in reply
            yield f"{case}:\n    {expected!r}\n    {reply.get('text', reply)!r}", same
        if args.llama_tokenize:
            fullest = max((reply for reply in replies if "text" in reply), key=lambda reply: len(reply["text"]))
            ids = peer_ids(args.llama_tokenize, vocabulary, fullest["text"])
            yield f"ids of {name}", fullest["ids"] == (ids[1:] if ids[:2] == [file["bos"]] * 2 else ids)


def check_histories(args: argparse.Namespace, vocabulary: Path, paths: list[Path]) -> Iterator[tuple[str, bool]]:
    """Each template must show every word of each history, with tools if it has a place for them."""
    sources = {path.name: path.read_text() for path in paths}
    if vocabulary in args.model:
        sources["the file's template"] = probe(args.probe, vocabulary, [])[0]["template"]
    cases = list(itertools.product(sources, HISTORIES))
    requests = [
        {"template": sources[name], "messages": history(letters), "tools": TOOLS if "tools" in sources[name] else []}
        for name, letters in cases
    ]
    _, *replies = probe(args.probe, vocabulary, requests)
    for (name, letters), request, reply in zip(cases, requests, replies, strict=True):
        words = re.findall(r"word\d+", json.dumps(request["messages"])) + ["Forecast"] * len(request["tools"])
        missing = [word for word in words if word not in reply.get("text", "")]
        if needs := re.search(r"`\w+` is undefined", reply.get("error", "")):
            # A template that needs a variable of its own has failed well if the error names it.
            yield f"{name}: {needs[0]}", needs[0] == "`functions` is undefined" and "firefunction" in name
            continue
        yield f"{name}, history {letters}: {reply.get('error') or f'no {missing}'}", not missing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the llama.cpp checkout")
    parser.add_argument("llama_tokenize", type=Path, nargs="?", help="its llama-tokenize program")
    parser.add_argument("--probe", type=Path, default=Path("target/debug/examples/text_probe"))
    parser.add_argument("--model", type=Path, action="append", default=[], help="also check this GGUF file")
    parser.add_argument("--only", nargs="*", choices=FAMILIES, default=list(FAMILIES), help="which vocabularies")
    parser.add_argument("--long-runs", action="store_true", help="also check 131,072 repeats of single characters")
    parser.add_argument("--show", type=int, default=3, help="how many failures of each kind to print")
    args = parser.parse_args()

    models = args.llama_cpp / "models"
    vocabularies = {models / f"ggml-vocab-{name}.gguf": FAMILIES[name] for name in args.only}
    vocabularies.update((model, []) for model in args.model)
    failures = 0
    for vocabulary, patterns in vocabularies.items():
        templates = [path for pattern in patterns for path in sorted((models / "templates").glob(pattern))]
        # Any vocabulary will do for the histories, so the smallest takes every template.
        every_template = sorted((models / "templates").glob("*.jinja")) if "llama-spm" in vocabulary.name else []
        for kind, checks in [
            ("tokenizer", check_tokenizer(args, vocabulary)),
            (f"template ({len(templates)} files)", check_templates(args, vocabulary, templates)),
            (f"history ({len(every_template)} files)", check_histories(args, vocabulary, every_template)),
        ]:
            results = list(checks)
            failed = [what for what, passed in results if not passed]
            if results:
                print(f"{vocabulary.name}: {len(results) - len(failed)} of {len(results)} {kind} checks pass")
            for what in failed[: args.show]:
                print(f"  differs: {what}")
            failures += len(failed)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
