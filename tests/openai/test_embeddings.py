"""Embeddings and reranking, against what transformers makes of the random models in tests/fixtures/encoders."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import ollama
import openai
import pytest
from clients import HELLO, as_ollama, fetch, send
from conftest import serving
from made_up import PLAIN, reciting

FIXTURES = Path(__file__).parents[1] / "fixtures/encoders"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
TEXTS = EXPECTED["texts"]
LONG = "the " * 200


@pytest.fixture(scope="module")
def embedder():
    with serving(FIXTURES / "bert-mean.gguf") as client:
        yield client


def embed(client, texts, model="any", **options):
    # By default the client asks for base64, which its own strict validation does not allow.
    reply = client.with_options(_extra_kwargs={"_strict_response_validation": False}).embeddings
    return np.float32([item.embedding for item in reply.create(model=model, input=texts, **options).data])


def test_every_form_gives_the_same_bits(embedder):
    rows = embed(embedder, TEXTS)
    np.testing.assert_allclose(rows, EXPECTED["results"]["bert-mean"], atol=1e-3)
    reply = embedder.embeddings.create(model="any", input=TEXTS, encoding_format="float")
    assert np.array_equal(rows, np.float32([item.embedding for item in reply.data]))
    assert np.array_equal(rows, np.float32(as_ollama(embedder).embed("any", TEXTS).embeddings))
    assert np.array_equal(rows[0], np.float32(as_ollama(embedder).embeddings("any", TEXTS[0]).embedding))
    assert np.array_equal(rows[2:3], embed(embedder, TEXTS[2]))
    assert np.array_equal(embed(embedder, TEXTS * 100), np.tile(rows, (100, 1)))

    ids = [[2, *fetch(embedder, "/tokenize", {"content": text})["tokens"], 3] for text in TEXTS]
    assert np.array_equal(rows, embed(embedder, ids))
    assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert as_ollama(embedder).show("any").capabilities == ["embedding"]


def test_fewer_dimensions_are_of_unit_length_again(embedder):
    start = embed(embedder, TEXTS)[:, :8]
    np.testing.assert_allclose(
        embed(embedder, TEXTS, dimensions=8), start / np.linalg.norm(start, axis=1)[:, None], 1e-5
    )


def test_a_long_input_is_refused_or_cut_as_the_dialect_says(embedder):
    with pytest.raises(openai.BadRequestError, match="item 1 has .* maximum context length is 96"):
        embed(embedder, ["is", LONG])
    with pytest.raises(ollama.ResponseError, match="maximum context length"):
        as_ollama(embedder).embed("any", LONG, truncate=False)
    reply = fetch(embedder, "/api/embed", {"input": ["is", LONG]})
    assert (reply["truncated"], reply["prompt_eval_count"]) == ([1], 3 + 96)


@pytest.mark.parametrize(
    "body",
    [{}, {"input": []}, {"input": [[]]}, {"input": [99999]}, {"input": [{"image": "x"}]}, {"input": ["a"] * 2049}]
    + [{"input": "a", "dimensions": 33}, {"input": "a", "dimensions": 0}, {"input": "a", "encoding_format": "hex"}],
)
def test_a_bad_body_gets_a_400(embedder, body):
    assert send(embedder, "/v1/embeddings", body)[0] == 400


def test_a_model_refuses_the_work_of_another_kind(embedder, scripted):
    assert send(embedder, "/v1/rerank", {"query": "a", "documents": ["b"]})[0] == 400
    assert send(embedder, "/v1/completions", {"prompt": "a"})[0] == 400
    assert send(scripted, "/v1/embeddings", {"input": "a"})[0] == 400


def test_reranking_puts_the_best_first():
    scores = np.ravel(EXPECTED["results"]["qwen3-reranker"])
    body = {"query": EXPECTED["query"], "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]}
    with serving(FIXTURES / "qwen3-reranker.gguf") as client:
        results = fetch(client, "/v1/rerank", body)["results"]
        best = fetch(client, "/v2/rerank", body | {"top_n": 1, "return_documents": True})["results"]
    assert [result["index"] for result in results] == list(np.argsort(-scores))
    np.testing.assert_allclose([result["relevance_score"] for result in results], -np.sort(-scores), atol=1e-3)
    assert best == [results[0] | {"document": {"text": TEXTS[results[0]["index"]]}}]


def test_a_chat_model_and_an_embedder_share_a_cap_and_a_third_displaces_the_idle_one(tmp_path, monkeypatch):
    for name in ("WIDELANE_CACHE", "HOME", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, str(tmp_path))
    files = {name: tmp_path / f"models-v1/owner--{name}/F16/model.gguf" for name in ("chat", "bert-mean", "nomic")}
    for name, path in files.items():
        path.parent.mkdir(parents=True)
        reciting(path, ["Hi"], PLAIN) if name == "chat" else shutil.copy(FIXTURES / f"{name}.gguf", path)

    with serving(None, "--models", "--memory", "225", "-t", "2") as client, ThreadPoolExecutor(4) as pool:

        def use(name):
            if name == "chat":
                return client.chat.completions.create(model=name, messages=HELLO).choices[0].message.content == "Hi"
            return np.allclose(embed(client, TEXTS, name), EXPECTED["results"][name], atol=1e-3)

        def loaded():
            return {model.model for model in as_ollama(client).ps().models}

        assert all(pool.map(use, ["chat", "bert-mean"] * 10)) and use("chat")
        assert loaded() == {"owner/chat:F16", "owner/bert-mean:F16"}
        assert use("nomic") and loaded() == {"owner/chat:F16", "owner/nomic:F16"}
        assert all(pool.map(use, [*files] * 10))
