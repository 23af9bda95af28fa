"""What to ask of a release when it is recorded; observe.py explains the keys.

A record holds its own copy of each case, so a change here touches only the releases that are recorded after it.
"""

from collections.abc import Iterator
from typing import Any

from .flags import commands
from .program import FIXTURES, Program

Case = dict[str, Any]

EVERY_TYPE = "fixtures/every-type.gguf"
PLAIN = "--widest --offload none -t 1"
TINY = f"-m {EVERY_TYPE} {PLAIN}"
CHAT = f"-m chat.gguf {PLAIN}"
FILE_TYPES = "Q4_K_M Q4_K_S Q5_K_M Q5_K_S Q6_K Q8_0 Q4_0 F16 BF16 F32".split()

CACHED_MODELS = ["owner/safetensors:Q8_0", "owner/gguf", "checkpoint:F16"]
# A dense model, one with windows and a recurrent one, and the other type of cache.
CACHED_PROMPTS = [
    f"run --raw --json -f prompt.txt --temp 0 -n 8 --prompt-cache prompts -m fixtures/oracle/{model} {PLAIN}"
    for model in ("llama.gguf", "gemma4.gguf", "qwen35.gguf", "llama.gguf --kv q8")
]


def help_cases(program: Program) -> Iterator[Case]:
    yield {"help": ""}
    yield from ({"help": command} for command in commands(program.output("--help")) if command != "help")


def logit_cases() -> Iterator[Case]:
    models = [EVERY_TYPE, *sorted(f"fixtures/oracle/{path.name}" for path in FIXTURES.glob("oracle/*.gguf"))]
    for model in models:
        for kv in ("f16", "q8"):
            yield {"run": f"logits --ids ids.json -m {model} --kv {kv} {PLAIN}", "output": "text"}
    yield {"run": f"logits --ids ids.json -o logits.npy {TINY}", "writes": "logits.npy"}


def command_cases() -> Iterator[Case]:
    answer = ["ids", "text", "finish_reason", "prompt_tokens"]
    sampling = "--temp 1.5 --top-k 20 --top-p 0.9 --min-p 0.01 --repeat-penalty 1.1 --seed 7 --stop never"
    speed = "--speculate auto --draft chat.gguf --cache-memory 10 --cache-disk 10"
    sizes = "-c 512 --batch 7 --isa scalar --memory 4000"
    for line in [
        f"run --json --raw -p abc -n 12 {sampling} {TINY} {sizes}",
        f"run --json --raw -p abc -n 40 --seed 7 {TINY}",
        f"run --json -f prompt.txt --system brief --thinking off -n 6 --temp 0 {speed} {CHAT}",
    ]:
        yield {"run": line, "output": "json", "exact": answer}
    yield {"run": f"run --raw -n 6 --temp 0 {TINY}", "stdin": "from a pipe", "output": "text"}
    yield {"run": f"run --raw -p abc -n 6 --temp 0 {TINY}", "stdin": "left alone", "output": "text"}
    yield {"run": f"chat --system brief -n 4 --temp 0 --history history {CHAT}", "stdin": "Hello\n"}
    yield {"run": f"tokenize -f prompt.txt {TINY}", "output": "text"}
    yield {"run": f"tokenize -p Hello --chat --system brief --thinking on {CHAT}", "output": "text"}
    for line in [
        f"dispatch-report --json --strict {TINY}",
        f"dispatch-report --json {PLAIN}",
        f"bench --json -p 8 -n 4 -d 3 -r 1 --profile --passes 2 --against '--isa scalar' {TINY}",
        f"perplexity --json -f prompt.txt -c 16 --chunks 2 {TINY}",
        f"inspect --json -c 64 {TINY}",
        "inspect --json -m fixtures/import/llama.gguf",
    ]:
        yield {"run": line, "output": "json"}
    for name in FILE_TYPES:
        yield {"run": f"quantize {EVERY_TYPE} --type {name} -o {name}.gguf"}
    for line in ["--version", "help run", "completions bash", "man", "man -o manual", f"-v inspect {TINY}"]:
        yield {"run": line}


def failure_cases() -> Iterator[Case]:
    """Each exit status but 0."""
    for line in [
        "run -p x -m absent.gguf",
        f"run --raw -f prompt.txt {TINY} -c 8",
        f"run --raw -p x {TINY} --offload absent",
        "logits",
        "run --no-such-flag",
        f"run --raw -p x {TINY} --batch 0",
        f"dispatch-report --strict {TINY} --batch 1",
        f"WIDELANE_WITHOUT_KERNELS=Q6_K:prefill:avx2 dispatch-report --strict {TINY} --isa avx2",
    ]:
        yield {"run": line}


def hub_cases() -> Iterator[Case]:
    """The variables that say where models come from."""
    online = "HF_ENDPOINT={hub} HF_HUB_OFFLINE=0"
    for variables in ("HF_ENDPOINT={hub} HF_HUB_OFFLINE=1", f"{online} HF_TOKEN=given", f"{online} HF_HOME=hf"):
        yield {"hub": f"{variables} inspect -m owner/absent"}
    for index, variable in enumerate(("HF_HOME=hf", "HF_HUB_CACHE=hf/hub")):
        yield {"run": f"WIDELANE_CACHE=empty-{index} {variable} inspect -m owner/gguf"}


def stored_cases() -> Iterator[Case]:
    """The hub is off and its cache is not named, so these succeed only by using what the release stored."""
    for model in CACHED_MODELS:
        exact = ["file_bytes"] if model.startswith("checkpoint") else ["file_bytes", "path"]
        yield {"run": f"inspect --json -m {model}", "output": "json", "exact": exact, "keeps": "cache/*/*/*/*.gguf"}
    for line in CACHED_PROMPTS:
        yield {"run": line, "output": "json", "exact": ["cached_tokens", "ids"]}


def plugin_cases() -> Iterator[Case]:
    llama = "-m fixtures/oracle/llama.gguf --widest -t 1 --offload-head device"
    for line in [
        f"WIDELANE_PLUGIN_DIR=plugins {{}} {llama} --offload example",
        f"{{}} {llama} --plugin-dir plugins --offload mock --offload-layers all --offload-device free=100000",
    ]:
        yield {"run": line.format("logits --ids ids.json"), "output": "text"}
        yield {"run": line.format("dispatch-report --json"), "output": "json", "exact": ["device"]}


def request_cases() -> Iterator[Case]:
    limits = "--parallel 2 --queue 4 --max-body 2000 --keep-alive 5 --grace 1"
    server = f"WIDELANE_API_KEY=secret serve --host 127.0.0.1 --port 0 --name tiny {limits} {CHAT} -c 512"
    exact = ["object", "role", "type", "code", "param", "model", "name", "status", "finish_reason", "prompt_tokens"]
    # The bias leaves the random model only the letter a, whose id is 64.
    options = {"model": "any", "max_tokens": 4, "seed": 1, "logit_bias": {"64": 100}}
    sampling = {"temperature": 1, "top_p": 0.9, "top_k": 9, "min_p": 0.1, "stop": ["z"], "ignore_eos": True, "n": 1}
    penalties = {"presence_penalty": 0.1, "frequency_penalty": 0.1, "repeat_penalty": 1.1, "user": "someone"}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    chat = options | {"messages": [{"role": "user", "content": "Hello"}]}
    # Whitespace is barred, so that a schema with one answer is soon met.
    held = chat | {"max_tokens": 80, "logit_bias": dict.fromkeys(["197", "198", "201", "220"], -100)}
    schema = {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": False}
    tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    after_call = [
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]

    def case(request: str, **more: Any) -> Case:
        return {"request": request, **more, "server": server, "exact": exact}

    for request in ("GET /health", "GET /v1/models", "GET /v1/models/tiny", "GET /v1/models/other", "GET /nowhere"):
        yield case(request)
    yield case("GET /health", key="wrong")
    yield case("GET /v1/models", key="wrong")
    yield case("GET /v1/completions")
    answered = {
        "POST /v1/completions": [options | {"prompt": "abc", "logprobs": 1}, options | {"prompt": [5, 6, 7]}],
        "POST /v1/chat/completions": [
            chat | sampling | penalties | {"logprobs": True, "top_logprobs": 1},
            chat | {"chat_template_kwargs": {"enable_thinking": True}},
            chat | {"messages": after_call, "reasoning_effort": "none", "max_completion_tokens": 2},
            held | {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}},
            held | tools | {"tool_choice": "required", "parallel_tool_calls": False},
        ],
    }
    for request, bodies in answered.items():
        yield from (case(request, body=body | manner) for body in bodies for manner in ({}, streamed))
    for wrong in ("no object", options, chat | {"temperature": "hot"}):
        yield case("POST /v1/chat/completions", body=wrong)
    for length in (1000, 2000):
        yield case("POST /v1/completions", body={"prompt": "a" * length})
    yield case("GET /metrics")


def groups(program: Program) -> dict[str, Iterator[Case]]:
    """Each group is a file of the record."""
    return {
        "flags": help_cases(program),
        "commands": command_cases(),
        "failures": failure_cases(),
        "hub": hub_cases(),
        "logits": logit_cases(),
        "plugins": plugin_cases(),
        "routes": request_cases(),
        "stored": stored_cases(),
    }
