"""Servers for the tests: one with a real model, and one whose model recites a script."""

import contextlib
import itertools
import os
import subprocess

import numpy as np
import openai
import pytest
from made_up import THINKS, reciting, write_model

BINARY = os.environ["WIDELANE_BINARY"]
REAL_MODEL = os.environ.get("WIDELANE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")

# A prompt that ends in the first token of a script is answered by the rest of it. All are whole tokens.
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
SCRIPTS = [
    ["@call", "Let me", " look.\n", "<tool_call>", CALL[:20], CALL[20:], "</tool_call>"],
    ["@twice", "Both. <tool_call>" + CALL + "</tool_call>", "\n<tool_call>" + CALL.replace("Oslo", "Rome")],
    ["@broken", "<tool", '_call>{"name": "weather", ', "oops</tool_call>"],
    ["@think", "<think>", "Two and", " two.", "</think>", "\n\nFour."],
    ["@count", "one", " two"],
]
CONTROL = ["<|im_end|>", "<tool_call>", "</tool_call>", "<think>", "</think>"]
# The markers in the comment tell the server which forms the model writes.
TEMPLATE = """{# <tool_call> </think> #}{{ tools | tojson if tools }}
{%- for message in messages %}<|im_end|>{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}
{%- endfor %}{{ '<think>' if enable_thinking }}"""
LLAMA_BYTES = "\N{LLAMA}".encode()


def write_scripted_model(path):
    """A llama whose layers add nothing, so that the head alone maps each token to the next."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["<|im_end|>", "@llama"] + sum(SCRIPTS, [])
    kinds = [6] * 256 + [3 if token in CONTROL else 4 for token in tokens[256:]]
    scripts = [[tokens.index(token) for token in script] for script in SCRIPTS] + [[257, *LLAMA_BYTES]]
    width = 320
    head = np.zeros((len(tokens), width), np.float32)
    head[256] = 1
    # Under a schema, the script may be barred. These close a string, an object and an answer soonest.
    head[ord('"')], head[ord("}")] = 0.4, 0.5
    head[list(b" \n\t")] = -1
    for script in scripts:
        head[script[1:], script[:-1]] = 3

    write_model(path, tokens, kinds, np.eye(len(tokens), width, dtype=np.float32), head, TEMPLATE)


@contextlib.contextmanager
def serving(model, *flags, log=None, processes=None, key="secret"):
    """A client of a new server. Once it has stopped, `log` has the lines of its standard error.

    Its process is added to `processes`.
    """
    log = [] if log is None else log
    command = [BINARY, "serve", "--port", "0", "--widest", *flags]
    command += (["-m", model] if model else []) + (["--api-key", key] if key else [])
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        if processes is not None:
            processes.append(server)
        try:
            for line in server.stderr:
                if line.startswith("listening on "):
                    break
                log.append(line)
            else:
                pytest.fail("".join(log))
            direct = openai.DefaultHttpxClient(trust_env=False)
            url = line.split()[-1] + "/v1"
            # Strict validation checks every reply against the client's own types.
            options = {"max_retries": 0, "timeout": 60, "_strict_response_validation": True}
            with openai.OpenAI(base_url=url, api_key="secret", http_client=direct, **options) as client:
                yield client
        finally:
            server.terminate()
        log.extend(server.stderr)
    assert server.returncode == 0


@pytest.fixture
def recite(tmp_path):
    """Makes a model as `made_up.reciting` does, and serves it until the test ends."""
    names = (tmp_path / f"{number}.gguf" for number in itertools.count())
    with contextlib.ExitStack() as servers:

        def start(script, template, *flags, **options):
            model = reciting(next(names), script, template, **options)
            return servers.enter_context(serving(model, "-t", "1", *flags))

        yield start


@pytest.fixture(scope="session")
def real():
    with serving(REAL_MODEL, "--name", "smol", "-c", "1024") as client:
        yield client


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "scripted.gguf"
    write_scripted_model(path)
    return path


@pytest.fixture(scope="session")
def scripted(scripted_model):
    with serving(scripted_model, "--max-body", "10000") as client:
        yield client


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """Its model reasons, says something, and calls a tool."""
    call = ["<tool_call>\n", CALL[:-7], CALL[-7:], "\n</tool_call>"]
    script = ["<think>", "Two and", " two.", "</think>", "Let me", " look.", *call]
    with serving(reciting(tmp_path_factory.mktemp("model") / "agent.gguf", script, THINKS), "-t", "1") as client:
        yield client
