"""Vercel's SDK, LangChain and lm-evaluation-harness, with only the address changed. Run by tools/check-clients."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal

import errand
import pydantic
import pytest
from clients import root
from conftest import REAL_MODEL, serving
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI

QUESTIONS = [
    ("The capital of France is", ["Paris", "Tuesday", "a banana"]),
    ("Two plus two equals", ["four", "France", "swimming"]),
    ("On a clear day the sky is", ["blue", "seven", "Paris and London"]),
    ("A baby cat is called a", ["kitten", "bicycle", "volcano"]),
    ("Water freezes and turns into", ["ice", "Monday", "a small piano"]),
]


@pytest.mark.parametrize("provider", ["default", "chat", "anthropic"])
def test_vercels_sdk(recite, provider):
    client = errand.start(recite, "read", name="note")
    script = shutil.copy(Path(__file__).with_name("vercel.mjs"), os.environ["WIDELANE_NODE_FOLDER"])
    command = ["node", script, root(client) + "/v1", provider, errand.SECRET]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout
    outcome = json.loads(printed.splitlines()[-1])
    # For chats, the SDK reads no reasoning.
    thought = "" if provider == "chat" else errand.THOUGHT
    steps = [[thought, "Let me look.", "tool-calls"], ["", errand.REPORT, "stop"]]
    assert outcome == {"whole": steps, "streamed": steps, "object": {"city": "Oslo"}}


@tool
def read(name: str) -> str:
    """Reads a note."""
    return f"{name}: {errand.SECRET}"


class Place(pydantic.BaseModel):
    city: Literal["Oslo"]


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic", "ollama"])
def test_langchain(recite, dialect):
    address = root(errand.start(recite, "read", name="note"))
    if dialect == "anthropic":
        model = ChatAnthropic(model="any", base_url=address, api_key="secret")
    elif dialect == "ollama":
        model = ChatOllama(model="any", base_url=address, client_kwargs={"headers": {"Authorization": "Bearer secret"}})
    else:
        model = ChatOpenAI(model="any", base_url=address + "/v1", api_key="secret", use_responses_api=dialect != "chat")

    agent, question = model.bind_tools([read]), HumanMessage("What is in the note?")
    first, *rest = agent.stream([question])
    for turn in (agent.invoke([question]), sum(rest, first)):
        (call,) = turn.tool_calls
        answer = agent.invoke([question, turn, read.invoke(call)])
        assert (answer.text, answer.usage_metadata["output_tokens"]) == (errand.REPORT, 1)
    assert model.with_structured_output(Place, method="json_schema").invoke("Name a city.") == Place(city="Oslo")


def test_lm_evaluation_harness_scores_the_same_in_any_batch(tmp_path):
    rows = []
    for index, (question, (right, *wrong)) in enumerate(QUESTIONS):
        wrong.insert(index % 3, right)
        rows.append(json.dumps({"question": question, "choices": wrong, "answer": index % 3}))
    (tmp_path / "questions.jsonl").write_text("\n".join(rows))
    task = {
        "task": "plain_facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))

    def scores(address, batch):
        model = ["--model", "local-completions", "--model_args", f"model=any,base_url={address}/v1/completions"]
        output = ["--log_samples", "--output_path", batch]
        command = [sys.executable, "-m", "lm_eval", *model, "--tasks", "task.yaml", "--batch_size", batch, *output]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_HOME": str(tmp_path)}, check=True, timeout=600)
        (samples,) = (tmp_path / batch).rglob("samples_*.jsonl")
        return [(it["acc"], it["filtered_resps"]) for it in map(json.loads, samples.read_text().splitlines())]

    with serving(REAL_MODEL, "-c", "2048", key=None) as client:
        alone, batched = scores(root(client), "1"), scores(root(client), "15")
    assert alone == batched and [right for right, _ in alone] == [1] * len(QUESTIONS)
