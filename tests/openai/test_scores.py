"""What evaluations and editors use: a prompt's probabilities, several answers at once, tokens, and filling a gap."""

import json
import math

import openai
import pytest
from clients import HELLO, as_ollama, fetch, send
from made_up import PLAIN

STORY = "Once upon a time, a café on the harbour sold \N{LLAMA} wool, and tea. " * 3
MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


def scored(client, prompt, **options):
    options = {"echo": True, "logprobs": 1, "max_tokens": 0, "temperature": 0} | options
    return client.completions.create(model="any", prompt=prompt, **options)


@pytest.fixture(scope="module")
def lenient(real):
    """The client's types have no room for the first token's null, which OpenAI gives too."""
    client = real.with_options()
    client._strict_response_validation = False
    return client


def test_a_prompts_scores_are_those_that_its_tokens_were_written_with(lenient):
    written = lenient.completions.create(model="any", prompt="Once upon", max_tokens=40, logprobs=1, temperature=0)
    # This prompt is now cached, and is longer than one pass can score.
    text = "Once upon" + written.choices[0].text
    reply = scored(lenient, text)
    choice, scores = reply.choices[0], reply.choices[0].logprobs
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (text, "length", 0)
    assert (scores.token_logprobs[0], scores.top_logprobs[0], "".join(scores.tokens)) == (None, None, text)
    assert scores.token_logprobs[2:] == written.choices[0].logprobs.token_logprobs
    assert scores.top_logprobs[2:] == written.choices[0].logprobs.top_logprobs


def test_scores_are_the_same_in_a_list_as_ids_and_in_a_stream(lenient):
    prompts = [STORY, "A", "Two and two make four."]
    alone = [scored(lenient, prompt, max_tokens=1).choices[0] for prompt in prompts]
    ids = [fetch(lenient, "/tokenize", {"prompt": prompt})["tokens"] for prompt in prompts]
    for given in (prompts, ids):
        reply = scored(lenient, given, max_tokens=1)
        assert [(it.text, it.logprobs) for it in reply.choices] == [(it.text, it.logprobs) for it in alone]
        assert [it.index for it in reply.choices] == [0, 1, 2] and reply.usage.prompt_tokens == sum(map(len, ids))
    streamed = [[], [], []]
    for chunk in scored(lenient, prompts, max_tokens=1, stream=True):
        streamed[chunk.choices[0].index] += getattr(chunk.choices[0].logprobs, "token_logprobs", [])
    assert streamed == [choice.logprobs.token_logprobs for choice in alone]
    scores = alone[0].logprobs
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert "\ufffd" in token or alone[0].text.startswith(token, offset)


def test_a_scored_prompt_is_followed_by_a_score_even_if_the_model_ends(scripted):
    body = {"prompt": "@countone two", "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    choice = fetch(scripted, "/v1/completions", body)["choices"][0]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("@countone two", ["@count", "one", " two", "<|im_end|>"])
    assert math.isclose(sum(choice["logprobs"]["token_logprobs"][1:]), 0, abs_tol=1e-3)


def test_n_answers_have_seeds_that_follow_each_other(real):
    def chat(**options):
        return real.chat.completions.create(model="any", messages=HELLO, max_tokens=6, temperature=1.5, **options)

    reply, alone = chat(n=3, seed=5), [chat(seed=seed) for seed in (5, 6, 7)]
    texts = [choice.message.content for choice in reply.choices]
    assert texts == [it.choices[0].message.content for it in alone] and len(set(texts)) > 1
    assert reply.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert reply.usage.completion_tokens == sum(it.usage.completion_tokens for it in alone)
    streamed = [""] * 3
    for chunk in chat(n=3, seed=5, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_a_list_is_answered_prompt_by_prompt_up_to_a_limit(scripted):
    def complete(prompt, n):
        return scripted.completions.create(model="any", prompt=prompt, n=n, temperature=0, max_tokens=1).choices

    assert [choice.text for choice in complete(["@count", "@call"], 64)] == ["one"] * 64 + ["Let me"] * 64
    for prompt, n, words in [(["a", "b"], 65, "n: "), (["a"] * 129, 1, "prompt: "), (["a", "x" * 3000], 1, "context")]:
        with pytest.raises(openai.BadRequestError, match=words):
            complete(prompt, n)


def test_tokens_in_the_forms_of_llama_cpp_and_vllm(real):
    text = "<|im_start|>Hello \N{LLAMA}"
    ids = fetch(real, "/tokenize", {"content": text})["tokens"]
    assert fetch(real, "/tokenize", {"prompt": text}) == {"tokens": ids, "count": len(ids), "max_model_len": 1024}
    assert fetch(real, "/detokenize", {"tokens": ids}) == {"content": text, "prompt": text}
    assert ids[0] == 1 and 1 not in fetch(real, "/tokenize", {"content": text, "parse_special": False})["tokens"]
    pieces = [token["piece"] for token in fetch(real, "/tokenize", {"content": text, "with_pieces": True})["tokens"]]
    assert b"".join(bytes(it) if isinstance(it, list) else it.encode() for it in pieces) == text.encode()
    usage = real.chat.completions.create(model="any", messages=HELLO, max_tokens=0).usage
    assert fetch(real, "/tokenize", {"messages": HELLO})["count"] == usage.prompt_tokens
    assert fetch(real, "/tokenizer_info")["eos_token"] == "<|im_end|>"
    for path, body in [("/detokenize", {"tokens": [49152]}), ("/detokenize", {"tokens": [-1]}), ("/tokenize", {})]:
        assert send(real, path, body)[0] == 400


def test_a_gap_is_filled_in_three_dialects(recite):
    # The last marker begins the answer, and the others only have to be in the vocabulary.
    after = {MARKERS[2]: ["a + ", "b\n"]} | {marker: [] for marker in MARKERS if marker != MARKERS[2]}
    client, prefix, suffix = recite(["Prose."], PLAIN, control=MARKERS, after=after), "return ", "# <|fim_middle|>"
    body = {"input_prefix": "ret", "prompt": "urn ", "input_suffix": suffix, "temperature": 0}
    reply, length = fetch(client, "/infill", body), 3 + len(prefix + suffix)
    assert (reply["content"], reply["stop_type"], reply["tokens_evaluated"]) == ("a + b\n", "eos", length)

    completion = client.completions.create(model="any", prompt=prefix, suffix=suffix, temperature=0)
    assert (completion.choices[0].text, completion.usage.prompt_tokens_details.cached_tokens) == ("a + b\n", length - 1)
    assert as_ollama(client).generate("any", prefix, suffix, options={"temperature": 0}).response == "a + b\n"

    more = {"input_extra": [{"filename": "a.py", "text": "a = 1"}], "stop": ["\n"], "stream": True}
    chunks = [json.loads(line[6:]) for line in send(client, "/infill", body | more)[1].splitlines() if line]
    assert ("".join(chunk["content"] for chunk in chunks), chunks[-1]["stopping_word"]) == ("a + b", "\n")
    assert chunks[-1]["tokens_evaluated"] == length + 2 + len("a.py\na = 1\nfile\n")
