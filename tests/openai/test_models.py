"""`serve --models`, with a cache of made-up models."""

import http.server
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ollama
import openai
import pytest
from clients import HELLO, as_anthropic, as_ollama, fetch, metric, send
from conftest import serving
from made_up import PLAIN, reciting

NAMES = ["ash", "birch", "cedar"]
# Requests take about 50 MB of this, and each model is allowed 67 MB and a little for its context.
ROOM_FOR_TWO = ["--memory", "225", "-t", "2"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each model answers with its name."""
    monkeypatch.setenv("WIDELANE_CACHE", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.delenv("WIDELANE_MODEL", raising=False)

    def add(name):
        folder = tmp_path / "models-v1" / f"owner--{name}" / "F32"
        folder.mkdir(parents=True)
        return reciting(folder / "model.gguf", [name], PLAIN, context=8192)

    for name in NAMES:
        add(name)
    return add


def ask(client, model, **options):
    return client.chat.completions.create(model=model, messages=HELLO, temperature=0, **options)


def answer(client, model):
    return ask(client, model).choices[0].message.content


def loaded(client):
    return {model.model.removeprefix("owner/").removesuffix(":F32") for model in as_ollama(client).ps().models}


def wait_until(holds):
    """The limit is only so that a hang fails."""
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_any_cached_model_by_name_in_every_dialect(cache):
    with serving(None, "--models") as client:
        names = [f"owner/{name}:F32" for name in NAMES]
        assert (
            [model.id for model in client.models.list()]
            == [it.model for it in as_ollama(client).list().models]
            == names
        )
        assert as_ollama(client).show("ash").details.quantization_level == "F32" and loaded(client) == set()
        assert ask(client, "ash").model == names[0]
        assert client.responses.create(model=names[1], input="x", temperature=0).output_text == "birch"
        assert as_anthropic(client).messages.create(model="cedar", messages=HELLO, max_tokens=1).model == names[2]
        cache("elm")
        assert as_ollama(client).generate("elm:latest", "x", options={"temperature": 0}).response == "elm"
        assert loaded(client) == {*NAMES, "elm"}
        assert send(client, "/tokenize", {"content": "x"})[0] == 400


def test_a_name_is_never_a_path_or_a_download(cache, tmp_path, monkeypatch):
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    outside = reciting(tmp_path / "outside.gguf", ["outside"], PLAIN)
    cache("damaged").write_bytes(b"GGUF")
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        try:
            with serving(None, "--models") as client:
                for name in ["owner/absent", "owner/ash:Q8_0", str(outside)]:
                    with pytest.raises(openai.NotFoundError, match="not found"):
                        ask(client, name)
                with pytest.raises(ollama.ResponseError, match="not found"):
                    as_ollama(client).show("owner/absent")
                with pytest.raises(openai.InternalServerError, match="model.gguf"):
                    ask(client, "damaged")
                assert answer(client, "ash") == "ash" and len(as_ollama(client).list().models) == 3
        finally:
            hub.shutdown()
    assert asked == []
    with serving(outside, "--models") as client:
        assert [answer(client, name) for name in ("", "outside", "ash")] == ["outside", "outside", "ash"]
        assert fetch(client, "/tokenize", {"content": "x"})["count"] == 1


def test_a_third_model_displaces_the_idle_one_and_all_share_one_pool():
    processes = []
    with serving(None, "--models", *ROOM_FOR_TWO, processes=processes) as client:
        # The busy one is the one that was asked for longest ago.
        with ask(client, "ash", stream=True, logit_bias={"65": 100}, n=64) as busy:
            assert answer(client, "birch") == "birch" and loaded(client) == {"ash", "birch"}
            assert answer(client, "cedar") == "cedar" and loaded(client) == {"ash", "cedar"}
            if Path("/proc").exists():
                threads = Path(f"/proc/{processes[0].pid}/task").glob("*/comm")
                assert [name.read_text() for name in threads].count("widelane-1\n") == 1
            written = metric(client, "completion_tokens_total")
            wait_until(lambda: metric(client, "completion_tokens_total") > written)
            assert metric(client, "requests_failed_total") == 0 and next(busy)


def test_a_prompt_cache_gives_way_to_another_model():
    with serving(None, "--models", "-c", "2048", "--cache-memory", "1000", *ROOM_FOR_TWO) as client:
        for first in range(64):
            client.completions.create(model="ash", prompt=[first] * 2000, max_tokens=0)
        alone = metric(client, "cache_bytes")
        assert answer(client, "birch") == "birch" and loaded(client) == {"ash", "birch"}
        assert 0 < metric(client, "cache_bytes") < alone


def test_no_request_fails_while_busy_models_displace_each_other():
    log = []
    with serving(None, "--models", *ROOM_FOR_TWO, log=log) as client:

        def long_answer(name):
            choice = ask(client, name, max_tokens=200, extra_body={"ignore_eos": True}).choices[0]
            assert metric(client, "models_loaded") <= 2
            return choice.message.content[: len(name)], choice.finish_reason

        with ThreadPoolExecutor(9) as pool:
            assert list(pool.map(long_answer, NAMES * 12)) == [(name, "length") for name in NAMES * 12]
    assert any("its memory is needed" in line for line in log)


def test_a_model_is_unloaded_when_it_is_idle_or_is_told_to_be():
    with serving(None, "--models", "--unload-after", "0.05") as client:
        generate = as_ollama(client).generate
        assert generate("birch", keep_alive=-1).done_reason == "load"
        assert answer(client, "birch") == "birch" and answer(client, "ash") == "ash"
        wait_until(lambda: metric(client, "models_loaded") == 1)
        assert loaded(client) == {"birch"}
        assert generate("birch", keep_alive=0).done_reason == "unload"
        wait_until(lambda: metric(client, "models_loaded") == metric(client, "cache_bytes") == 0)
        assert answer(client, "ash") == "ash"


def test_the_environment_names_the_default_model(monkeypatch):
    monkeypatch.setenv("WIDELANE_MODEL", "birch")
    with serving(None, "--models") as client:
        assert answer(client, "") == "birch"


def test_a_single_model_is_not_named_by_its_files_hash(cache):
    path = Path(cache("damson"))
    path.rename(path.with_name("0123456789abcdef.gguf"))
    with serving("damson") as client:
        assert [model.id for model in client.models.list()] == ["owner/damson:F32"]
