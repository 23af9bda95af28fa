"""Each family's form of call through the server, with its markers as control tokens, as real vocabularies have them."""

import itertools
import json

import numpy as np
import pytest
from conftest import serving
from made_up import BYTE, CONTROL, END, JSON_CALL, NORMAL, XML_CALL, template, write_model
from test_api import both_ways, chat

EACH = "{% for key, value in f.arguments | items %}"
NAME, ARGUMENTS = "{{ f.name }}", "{{ f.arguments | tojson }}"
# How a template renders a call, and two calls as tokens. A token can come only once, so the second call is one token,
# and its argument is left to fill in.
FAMILIES = {
    "hermes": (
        JSON_CALL,
        ["<tool_call>", '\n{"name": "lamp", "arguments": {"level": 1}}\n', "</tool_call>"],
        '\n<tool_call>\n{"name": "lamp", "arguments": {"level": @}}\n</tool_call>',
    ),
    "qwen": (
        XML_CALL,
        ["<tool_call>", "\n<function=lamp>\n<parameter=level>\n1\n</parameter>\n</function>\n", "</tool_call>"],
        "\n<tool_call>\n<function=lamp>\n<parameter=level>\n@\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm": (
        f"<tool_call>{NAME}{EACH}<arg_key>{{{{ key }}}}</arg_key><arg_value>{{{{ value }}}}</arg_value>"
        "{% endfor %}</tool_call>",
        ["<tool_call>", "lamp", "<arg_key>", "level</arg_key><arg_value>1", "</arg_value>", "</tool_call>"],
        "<tool_call>lamp<arg_key>level</arg_key><arg_value>@</arg_value></tool_call>",
    ),
    "gemma": (
        f"<|tool_call>call:{NAME}{{{{ '{{' }}}}{EACH}{{{{ key }}}}:"
        "{{ '<|\"|>' ~ value ~ '<|\"|>' if value is string else value }}"
        "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>",
        ["<|tool_call>", "call:lamp{level:1}", "<tool_call|>"],
        "<|tool_call>call:lamp{level:@}<tool_call|>",
    ),
    "mistral": (
        f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}",
        ["[TOOL_CALLS]", "lamp", "[ARGS]", '{"level": 1}'],
        '[TOOL_CALLS]lamp[ARGS]{"level": @}',
    ),
    "granite": (
        "{# Answer with <|tool_call|> and a list. #}",
        ["<|tool_call|>", '[{"name": "lamp", "arguments": {"level": 1}}'],
        ', {"name": "lamp", "arguments": {"level": @}}]',
    ),
    "llama": (
        f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
        ["<|python_tag|>", '{"name": "lamp", "parameters": {"level": 1}}'],
        '; {"name": "lamp", "parameters": {"level": @}}',
    ),
}


def lamp(strict):
    level = {"type": "integer", "maximum": 5}
    parameters = {
        "type": "object",
        "properties": {"level": level},
        "required": ["level"],
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": "lamp", "parameters": parameters, "strict": strict}}


@pytest.mark.parametrize("family", FAMILIES)
def test_strict_holds_the_second_call_too_in_the_models_own_form(recite, family):
    rendered, first, second = FAMILIES[family]
    control = [token for token in first if token[0] + token[-1] in ("<>", "[]")]
    client = recite([*first, second.replace("@", "9")], template(rendered), control=control)
    mended = recite([*first, second.replace("@", "2")], template(rendered), control=control)

    def levels(client, **fields):
        message = both_ways(client, "Light, please.", max_tokens=80, **fields).choices[0].message
        assert not message.content
        return [json.loads(call.function.arguments)["level"] for call in message.tool_calls]

    assert levels(client, tools=[lamp(False)]) == [1, 9]
    assert levels(client, tools=[lamp(True)]) == [1]
    assert levels(mended, tools=[lamp(True)]) == [1, 2]
    assert levels(mended, tools=[lamp(False)], tool_choice="required") == [1, 2]
    assert levels(mended, tools=[lamp(True)], parallel_tool_calls=False) == [1]


@pytest.mark.parametrize("family", ["qwen", "glm", "gemma"])
def test_a_long_bounded_string_fits_the_lexers_limits_on_a_large_vocabulary(tmp_path, family):
    # The lexer's work grows with the number of different tokens that it must try.
    words = ["".join(letters) for letters in itertools.product("<>/|abceflmnoprtu_\n", repeat=3)]
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + [END, *words, *("x" * length for length in range(4, 60))]
    head = np.zeros((len(tokens), 64), np.float32)
    head[[ord("}"), *(tokens.index(word) for word in ["</p", "</a"])]] = 1
    model = tmp_path / "model.gguf"
    kinds = [BYTE] * 256 + [CONTROL] + [NORMAL] * (len(tokens) - 257)
    write_model(model, tokens, kinds, np.ones_like(head), head, template(FAMILIES[family][0]))
    properties = {"text": {"type": "string", "minLength": 5, "maxLength": 2000}}
    function = {"name": "f", "parameters": {"properties": properties, "required": ["text"]}, "strict": True}
    with serving(model, "-t", "1") as client:
        tools = [{"type": "function", "function": function}]
        reply = chat(client, "Write.", tools=tools, tool_choice="required", max_tokens=150)
    assert reply.choices[0].finish_reason in ("length", "tool_calls") and reply.usage.completion_tokens > 20
