"""The installed package, against the command that it ships. tools/test-python runs these."""

import hashlib
import json
import logging
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
import pytest
import widelane

MODEL = Path(__file__).parents[2] / "tests/fixtures/oracle/llama.gguf"
# The comment tells widelane which form of call the model writes.
TEMPLATE = (
    "{# <tool_call> #}{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{% endfor %}"
)
SEEDED: widelane.Options = {"temperature": 1, "seed": 3, "max_tokens": 12}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("WIDELANE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def model() -> widelane.Model:
    return widelane.Model(MODEL, chat_template=TEMPLATE, threads=1, context=512, batch=16)


def command(*arguments: object) -> str:
    line = [sys.executable, "-m", "widelane", *map(str, arguments)]
    return subprocess.run(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True, encoding="utf-8").stdout


def test_logits_have_the_commands_hash(model: widelane.Model, tmp_path: Path) -> None:
    ids = np.arange(40) * 7 % 256
    (tmp_path / "ids.json").write_text(json.dumps(ids.tolist()))
    logits = model.logits(ids)
    assert logits.dtype == np.float32 and logits.shape[0] == 40 and logits.flags.writeable
    assert (
        hashlib.sha256(logits.tobytes()).hexdigest()
        == command("logits", "-m", MODEL, "--ids", tmp_path / "ids.json").strip()
    )


def test_chat_gives_the_commands_answer_whole_or_streamed(model: widelane.Model, tmp_path: Path) -> None:
    (tmp_path / "template").write_text(TEMPLATE)
    flags = ["--chat-template-file", tmp_path / "template", "--temp", 1, "--seed", 3, "-n", 12, "--json"]
    expected = json.loads(command("run", "-m", MODEL, *flags, "Hello"))
    answer = model.chat([{"role": "user", "content": "Hello"}], **SEEDED)
    assert (answer.text, answer.ids) == (expected["content"], expected["ids"])
    assert answer.message == {"role": "assistant", "content": answer.text}

    stream = model.stream("Hello", **SEEDED)
    pieces = list(stream)
    assert len(pieces) > 1 and "".join(pieces) == answer.text and stream.answer().cached_tokens > 0

    raw = json.loads(command("run", "-m", MODEL, "--raw", "--temp", 0, "-n", 5, "--json", "Hello"))
    assert model.complete("Hello", temperature=0, max_tokens=5).ids == raw["ids"]
    assert model.detokenize(model.tokenize("Grüß <s>")) == "Grüß <s>"


def test_batches_threads_and_interleaved_streams_change_no_answer(model: widelane.Model) -> None:
    questions = [f"Question {'?' * number}" for number in range(20)]
    options: widelane.Options = {**SEEDED, "stop": ["e", "1"]}
    alone = [model.chat(question, **options).ids for question in questions]
    assert len(set(map(len, alone))) > 1
    assert [answer.ids for answer in model.batch(questions, parallel=3, **options)] == alone
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda question: model.chat(question, **options).ids, questions)) == alone

    first, second = model.stream("Hello", **SEEDED), model.stream(questions[1], **options)
    next(first)
    first.close()
    assert second.answer().ids == alone[1]
    with pytest.raises(widelane.Error, match="closed"):
        first.answer()


def test_a_schema_and_a_required_call_are_followed(model: widelane.Model) -> None:
    class Rating(pydantic.BaseModel, extra="forbid"):
        mood: Literal["good", "bad"]

    assert Rating.model_validate(model.chat("Rate it", schema=Rating, seed=1).json())
    assert model.chat("Rate it", schema={"enum": [7]}, seed=1).json() == 7
    tool = {"type": "function", "function": {"name": "rate", "parameters": Rating.model_json_schema(), "strict": True}}
    [call, *_] = model.chat("Rate it", tools=[tool], tool_choice="rate", seed=1).tool_calls
    assert Rating.model_validate_json(call["function"]["arguments"])


def test_bad_input_is_named_and_spares_the_model(model: widelane.Model) -> None:
    wrong_options: list[tuple[dict[str, Any], str]] = [
        ({"temprature": 0}, "no option `temprature`"),
        ({"top_k": "many"}, "top_k: invalid type"),
        ({"top_p": 7}, "top"),
    ]
    for options, words in wrong_options:
        with pytest.raises(widelane.InputError, match=words):
            model.chat("Hello", **options)
    with pytest.raises(widelane.ContextFullError):
        model.batch(["Hello", "x" * 600])
    for ids in ([-1], [99_999], [1] * 513):
        with pytest.raises(ValueError):
            model.logits(ids)
    with pytest.raises(widelane.InputError, match="no file or folder"):
        widelane.Model("absent")
    with pytest.raises(widelane.InputError, match="isa must be one of"):
        widelane.Model(MODEL, isa="sse")
    assert len(model.chat("Hello", **SEEDED).ids) == 12


def test_the_cache_the_plugins_and_the_log_are_reached(tmp_path: Path, caplog: pytest.LogCaptureFixture) -> None:
    with caplog.at_level(logging.INFO, "widelane"):
        path = widelane.pull(f"{MODEL.parents[1] / 'import/llama'}:F16")
    assert "converting" in caplog.text
    [cached] = widelane.cached_models()
    assert cached.path == path == widelane.pull(cached.name)
    with pytest.raises(widelane.Error, match="found: cuda, npu"):
        widelane.Model(MODEL, offload="absent")
    report = json.loads(command("dispatch-report", "--json", "--widest", "--offload", "none"))
    assert [plugin["name"] for plugin in report["plugins"]] == ["cuda", "npu"]


@pytest.fixture
def no_forced_switches() -> Iterator[None]:
    """Another thread then runs only if this one gives up the GIL."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(3600)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def ctrl_c_is_heard() -> Iterator[None]:
    """A shell starts a background job with SIGINT ignored, and Python leaves it so."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("no_forced_switches", "ctrl_c_is_heard")
@pytest.mark.parametrize("job", ["chat", "logits"])
def test_another_thread_runs_meanwhile_and_ctrl_c_ends_the_work(job: str) -> None:
    # Left alone, either job would take minutes.
    length = 200_000
    model = widelane.Model(MODEL, chat_template=TEMPLATE, threads=1, context=length + 99, batch=4)
    model.logits([1])
    has_begun = threading.Event()
    interrupter = threading.Thread(target=lambda: has_begun.wait() and signal.raise_signal(signal.SIGINT))
    interrupter.start()
    with pytest.raises(KeyboardInterrupt):
        has_begun.set()
        model.chat("x" * length, max_tokens=1) if job == "chat" else model.logits([1] * length)
    interrupter.join()
    assert len(model.chat("Hello", **SEEDED).ids) == 12


def test_embeddings_and_scores_are_those_of_transformers() -> None:
    folder = MODEL.parents[1] / "encoders"
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    texts, results = expected["texts"], expected["results"]
    embedder, reranker = widelane.Model(folder / "bert-mean.gguf"), widelane.Model(folder / "qwen3-reranker.gguf")
    np.testing.assert_allclose(embedder.embed(texts), results["bert-mean"], atol=1e-3)
    np.testing.assert_allclose(reranker.rank(expected["query"], texts), np.ravel(results["qwen3-reranker"]), atol=1e-3)
    with pytest.raises(widelane.ContextFullError):
        embedder.embed("the " * 200)
    assert embedder.embed("the " * 200, truncate=True).shape == (32,)
