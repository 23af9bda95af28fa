"""The fields of other servers, where an answer ends, and whose defaults count."""

import http.client
import json
import subprocess

import numpy as np
import openai
import pytest
from conftest import BINARY, serving
from made_up import BYTE, CONTROL, END, MADE_TO_THINK, PLAIN, THINKS, reciting, template, write_model
from test_api import WEATHER, arguments, both_ways, chat

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}


def content(client, question="Go on.", **fields):
    return both_ways(client, question, extra_body=fields).choices[0].message.content


def post(client, body):
    """The status and the JSON for a body that OpenAI's client would not send."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request("POST", "/v1/chat/completions", body, {"Authorization": "Bearer secret"})
    response = connection.getresponse()
    return response.status, json.load(response)


def run(model, *flags, command="run", **options):
    words = [BINARY, command, "--widest", "-t", "1", "-m", model, *flags]
    return subprocess.run(words, capture_output=True, text=True, timeout=60, **options)


def test_an_unknown_field_is_logged_once_and_the_names_are_bounded(scripted_model):
    log = []
    with serving(scripted_model, log=log) as client:
        for _ in range(2):
            assert (
                content(client, "@count", verbosity="low", thinking={"budget_tokens": 9}, **{"my secret\nplan": 1})
                == "one two"
            )
        assert content(client, "@count", **{f"field_{number}": 0 for number in range(300)}) == "one two"
    warnings = [line for line in log if "unknown field" in line]
    assert sum("verbosity" in line for line in warnings) == 1 and len(warnings) == 100
    assert "thinking.budget_tokens" in warnings[0] + warnings[1] + warnings[2] and "secret" not in "".join(log)


@pytest.mark.parametrize(
    "fields",
    [
        {"cache_prompt": True, "keep_alive": "5m", "prompt_cache_options": {}, "id_slot": -1},
        {"repetition_penalty": 1.0, "repeat_last_n": -1, "top_k": -1, "typical_p": 1.0, "mirostat": 0, "n": 1.0},
        {"mirostat_tau": 5, "dry_multiplier": 0, "dry_base": 1.75, "grammar": "", "min_tokens": 0, "lora": []},
        {"tools": [], "tool_choice": "none", "functions": [], "stop": [], "logit_bias": [], "response_format": {}},
        {"max_tokens": -1},
        {"max_tokens": -2},
        {"max_completion_tokens": -1, "n_predict": -1},
        {"max_tokens": 100.0},
    ],
)
def test_what_asks_for_nothing_is_accepted(scripted, fields):
    assert content(scripted, "@count", **fields) == "one two"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("grammar", 'root ::= "a"'),
        ("guided_regex", "a+"),
        ("structured_outputs", {"choice": ["a"]}),
        ("typical_p", 0.5),
        ("dry_multiplier", 0.8),
        ("min_tokens", 5),
        ("thinking_budget_tokens", 100),
        ("chat_template", "{{ messages }}"),
        ("add_generation_prompt", False),
        ("continue_final_message", True),
        ("max_tokens", 1.5),
    ],
)
def test_what_would_change_the_answer_and_cannot_is_refused(scripted, field, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(scripted, "@count", extra_body={field: value})
    assert refusal.value.param == field


def test_other_names_for_limits_and_biases(scripted):
    assert content(scripted, "@count", n_predict=1) == "one"
    assert content(scripted, "@count", logit_bias=[[65, 100]], max_tokens=2) == "AA"
    assert content(scripted, "@llama", logit_bias=[[0xF0, False]]) == ""
    assert content(scripted, "@llama", stop_token_ids=[0xF0]) == ""
    # vLLM's penalty reaches back over the whole prompt, and llama.cpp's over 64 tokens.
    far = {"question": "A" + "." * 100 + "@count", "logit_bias": {"65": 100}, "max_tokens": 1}
    assert content(scripted, **far, repeat_penalty=10) == "A"
    assert content(scripted, **far, repetition_penalty=10) == "one"
    assert content(scripted, **far, repeat_penalty=10, repeat_last_n=200) == "one"


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": NUMBER}},
        {"json_schema": NUMBER},
        {"guided_json": json.dumps(NUMBER)},
        {"structured_outputs": {"json": NUMBER}},
        {"format": NUMBER},
    ],
)
def test_other_places_for_a_schema(recite, fields):
    client = recite(["Prose."], PLAIN, fallback='{"n": 7}')
    assert content(client, **fields) == '{"n": 7}'
    assert (
        client.completions.create(model="", prompt="x", temperature=0, extra_body=fields).choices[0].text == '{"n": 7}'
    )


def test_each_way_to_switch_thinking_reaches_the_template(recite):
    # The prompt has a token for each byte, so its length shows what the template saw.
    shown = (
        "{{ reasoning_effort }}{{ {true: '1', false: '00'}[enable_thinking] if enable_thinking is defined }}{{ more }}"
    )
    client = recite(["ok"], template(before=shown))
    plain = chat(client, "Hi").usage.prompt_tokens
    for fields, seen in [
        ({"reasoning_effort": "medium"}, "medium1"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "00"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "low00"),
        ({"chat_template_kwargs": {"more": "<|im_end|>"}}, "<|im_end|>"),
        ({"enable_thinking": False}, "00"),
        ({"think": True}, "1"),
        ({"think": "high"}, "high1"),
        ({"reasoning": {"effort": "low"}}, "low1"),
        ({"reasoning": {"enabled": False}}, "00"),
        ({"thinking": {"type": "disabled"}}, "00"),
        ({"thinking": {"type": "enabled"}}, "1"),
        ({"thinking_budget_tokens": 0}, "00"),
    ]:
        assert chat(client, "Hi", extra_body=fields).usage.prompt_tokens == plain + len(seen), fields


def test_reasoning_can_be_left_in_the_content(recite):
    script = ["<think>", "\nHm.\n", "</think>", "\n\nYes."]
    assert content(recite(script, THINKS), reasoning_format="none") == "".join(script)


def continued(client, message, **fields):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant"} | message]
    return both_ways(client, "", messages=messages, extra_body=fields)


def test_the_assistants_message_is_continued_on_request(recite):
    client = recite([" three"], THINKS)
    inside = len("user: Count.") + 1 + len("assistant: one, two, ")
    for mark, fields in [
        ({}, {"continue_final_message": True, "add_generation_prompt": False}),
        ({}, {"continue_final_message": "content"}),
        ({}, {"add_generation_prompt": False}),
        ({"prefix": True}, {}),
        ({"partial": True}, {"tools": []}),
    ]:
        reply = continued(client, {"content": "one, two, "} | mark, **fields)
        assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (inside, " three")
    assert continued(client, {"content": "one, two, "}).usage.prompt_tokens == inside + 1 + len("assistant: ")


@pytest.mark.parametrize("begun", [{"reasoning_content": "Let me see. " * 9}, {"content": "<think>Let me see."}])
def test_reasoning_is_continued_as_reasoning(recite, begun):
    client = recite(["Three.", "</think>", "\n\n3."], MADE_TO_THINK)
    message = continued(client, begun, continue_final_message=True).choices[0].message
    assert (message.reasoning_content, message.content) == ("Three.", "3.")


def test_a_schema_counts_the_text_that_is_continued(recite):
    client, fields = recite(["Prose."], PLAIN, fallback="42}"), {"continue_final_message": True, "json_schema": NUMBER}
    assert continued(client, {"content": '{"n": '}, **fields).choices[0].message.content == "42}"
    with pytest.raises(openai.BadRequestError, match="not the start of a valid answer"):
        continued(client, {"content": "Well, "}, **fields)


@pytest.mark.parametrize("length", [100, 100_000])
def test_an_overflow_has_the_words_that_agents_look_for(recite, length):
    client = recite(["ok"], PLAIN, "-c", "64")
    for ask in [
        lambda text: chat(client, text, stream=True),
        lambda text: client.completions.create(model="", prompt=text),
    ]:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 64 tokens") as refusal:
            ask("x" * length)
        assert "exceeds the available context size" in refusal.value.message
        assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("escapes", "text"),
    [
        (r"\ud83d", "\ufffd"),
        (r"\uDE00a", "\ufffda"),
        (r"\ud83d\ud83d\ude00\ude00", "\ufffd\U0001f600\ufffd"),
        (r"\ud83d\u0041\n", "\ufffdA\n"),
        (r"\\ud83d\\\ud83d", "\\ud83d\\\ufffd"),
    ],
)
def test_half_a_surrogate_pair_is_the_replacement_character(recite, escapes, text):
    client = recite(["ok"], PLAIN)
    chat(client, text)
    status, reply = post(client, f'{{"messages": [{{"role": "user", "content": "{escapes}"}}]}}')
    # Only the very same tokens are all found in the cache.
    tokens = len(f"user: {text}assistant: ".encode()) + 1
    assert (status, reply["usage"]["prompt_tokens"]) == (200, tokens)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == tokens - 1


def test_a_body_of_too_many_values_is_refused(recite):
    client = recite(["ok"], PLAIN)
    status, reply = post(client, json.dumps({"messages": [], "metadata": [{}] * 200_000}))
    assert status == 400 and "JSON values" in reply["error"]["message"]
    in_a_string = {"messages": [{"role": "user", "content": "Hi"}], "metadata": "{}," * 200_000}
    assert post(client, json.dumps(in_a_string))[0] == 200


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "Hello.\n"),
        ("\n<|im_start|>user", "Hello."),
        ("<|im_", "Hello.\n"),
        ("\nuser", "Hello."),
        ("<|im_start|>system", "Hello.\nuser: more"),
        ("start", "Hello.\nuser: more"),
    ],
)
def test_a_stop_string_may_hold_a_control_token(recite, stop, text):
    client = recite(["Hello.\n", "<|im_start|>", "user: more"], PLAIN, control=["<|im_start|>"])
    assert content(client, stop=[stop]) == text
    assert client.completions.create(model="", prompt="Hi", temperature=0, stop=stop).choices[0].text == text


@pytest.mark.parametrize(
    ("stop", "text"), [("RESULT:", "Look.\n"), ("\n", "Look."), (">", "Look.\nRESULT: 4"), ("</think>", "")]
)
def test_stop_strings_apply_to_the_answer_and_not_the_reasoning(recite, stop, text):
    client = recite(["No RESULT:\nyet.\n", "</think>", "\n\nLook.\nRES", "ULT: 4"], MADE_TO_THINK)
    choice = both_ways(client, "Go on.", stop=stop).choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("No RESULT:\nyet.", text)
    assert choice.finish_reason == "stop"


def test_a_stop_string_does_not_cut_a_call(recite):
    client = recite(["<tool_call>", '\n{"name": "weather", "arguments": {"city": "Oslo"}}\n', "</tool_call>"], THINKS)
    choice = both_ways(client, "Go on.", tools=[WEATHER], stop=["\n", "Oslo"]).choices[0]
    assert (arguments(choice), choice.finish_reason) == ([{"city": "Oslo"}], "tool_calls")


def test_every_listed_end_token_ends_the_answer_unless_they_are_ignored(recite):
    keys = {"tokenizer.ggml.eos_token_ids": [256, 258]}
    client = recite(["One.", "<|done|>", "Two."], PLAIN, control=["<|done|>"], fallback="More.", keys=keys)
    assert content(client) == "One."
    assert content(client, ignore_eos=True, max_tokens=3) == "One.More.More."


def test_a_suppressed_token_is_never_drawn(tmp_path):
    keys = {"tokenizer.ggml.suppress_tokens": [257]}
    model = reciting(tmp_path / "model.gguf", ["<audio>"], PLAIN, fallback="Fine.", keys=keys)
    with serving(model) as client:
        assert content(client) == content(client, logit_bias={"257": 100}) == "Fine."
    assert run(model, "-p", "Hi", "--temp", "0").stdout == "Fine.\n"


def babbling(path, keys):
    """A model that draws among 26 letters, each a little less likely than the one before."""
    head = np.full((257, 64), -9, np.float32)
    head[ord("a") : ord("z") + 1] = -np.arange(26)[:, None] / 2000
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + [END]
    write_model(path, tokens, [BYTE] * 256 + [CONTROL], np.ones((257, 64), np.float32), head, PLAIN, keys)
    return path


@pytest.mark.parametrize(
    ("key", "value", "field", "flag", "loose"),
    [
        ("top_k", 1, "top_k", "--top-k", 40),
        ("temp", 0.0, "temperature", "--temp", 0.8),
        ("top_p", 0.01, "top_p", "--top-p", 0.95),
        ("min_p", 1.0, "min_p", "--min-p", 0.05),
    ],
)
def test_the_files_defaults_lie_under_the_users_choices(tmp_path, key, value, field, flag, loose):
    model = babbling(tmp_path / "model.gguf", {f"general.sampling.{key}": value})
    flags = ["--seed", "1", "-n", "12"]
    usual = run(babbling(tmp_path / "plain.gguf", {}), "-p", "Hi", *flags).stdout.strip()
    assert len(set(usual)) > 3
    with serving(model) as client:
        fields = {"temperature": None, "seed": 1, "max_tokens": 12}
        assert (content(client, **fields), content(client, **fields | {field: loose})) == ("a" * 12, usual)
    assert (
        run(model, "-p", "Hi", *flags).stdout
        == run(model, *flags, command="chat", input="Hi").stdout
        == "a" * 12 + "\n"
    )
    assert run(model, "-p", "Hi", *flags, flag, str(loose)).stdout.strip() == usual


def test_the_files_penalty_counts_and_a_bad_default_is_only_warned_of(tmp_path):
    keys = {"temp": 0.0, "penalty_repeat": 1000.0, "penalty_last_n": 2, "top_p": 7.0, "min_p": "low"}
    model = babbling(tmp_path / "model.gguf", {f"general.sampling.{key}": value for key, value in keys.items()})
    result = run(model, "-p", "Hi", "-n", "4", "--raw")
    # The logit of `a` is 0, which no penalty changes.
    assert result.stdout == "aaaa" and "sampling.top_p" in result.stderr and "sampling.min_p" in result.stderr
    with serving(model) as client:
        assert content(client, logit_bias={"97": -100}, max_tokens=6, temperature=None) == "bcdbcd"


@pytest.mark.parametrize("own", [None, "{% if %}", "{{ raise_exception('not this one') }}"])
def test_a_template_can_be_given(tmp_path, own):
    model, given = reciting(tmp_path / "model.gguf", ["ok"], own), tmp_path / "given.jinja"
    given.write_text("{{ messages[0].content }}!")
    flag = ["--chat-template-file", given]
    assert run(model, "-p", "Hi").returncode == 1
    assert run(model, "-p", "Hi", *flag).stdout == run(model, *flag, command="chat", input="Hi").stdout == "ok\n"
    assert json.loads(run(model, "-p", "Hi", "--chat", *flag, command="tokenize").stdout) == list(b"Hi!")
    with serving(model, *flag) as client:
        reply = chat(client, "Hi")
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == ("ok", 3)
    given.write_text("{% if %}")
    for command in [["run", "-p", "Hi"], ["chat"], ["serve", "--port", "0"]]:
        result = run(model, *command[1:], *flag, command=command[0], input="")
        assert result.returncode == 1 and "given.jinja" in result.stderr


def test_run_prints_the_reasoning_unless_there_is_a_schema(tmp_path):
    script = ["<think>", "\nHm.\n", "</think>", "\n\nSeven."]
    model, schema = reciting(tmp_path / "model.gguf", script, THINKS, fallback='{"n": 7}'), tmp_path / "schema.json"
    flags = ["-p", "Hi", "--temp", "0"]
    assert run(model, *flags).stdout == "".join(script) + "\n"
    summary = json.loads(run(model, *flags, "--json", "--stop", ".").stdout)
    assert [summary[key] for key in ["text", "reasoning", "content"]] == ["".join(script)[:-1], "Hm.", "Seven"]

    schema.write_text(json.dumps(NUMBER))
    assert run(model, *flags, "--json-schema", schema).stdout == '{"n": 7}\n'
    assert run(model, *flags, "--json-schema", schema, "-n", "2").returncode == 1
    schema.write_text("{")
    assert "schema.json" in run(model, *flags, "--json-schema", schema).stderr


def test_chat_keeps_reasoning_apart_from_content(tmp_path):
    second_turn = "{{ raise_exception(messages[1].reasoning_content ~ '|' ~ messages[1].content) if messages[1] }}"
    script = ["Hm.\n", "</think>", "\n\nYes."]
    model = reciting(tmp_path / "model.gguf", script, second_turn + MADE_TO_THINK)
    result = run(model, "--temp", "0", command="chat", input="One\nTwo\n")
    assert result.stdout == "".join(script) + "\n" and "Hm.|Yes." in result.stderr
