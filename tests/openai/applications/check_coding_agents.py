"""Codex, opencode and Claude Code, each reading a file for a scripted model. Run by tools/check-clients."""

import json
import os
import subprocess

import errand
import pytest
from clients import metric, root


def run(client, tmp_path, command, **variables):
    """Runs an agent with a home of its own, and checks that its second request went on from its first."""
    (tmp_path / "note.txt").write_text(errand.SECRET)
    (tmp_path / "home").mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home"), "DO_NOT_TRACK": "1"} | variables
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, "timeout": 300}
    printed = subprocess.run(command, cwd=tmp_path, env=environment, check=True, **options).stdout
    assert errand.REPORT in printed
    read, cached = metric(client, "prompt_tokens_total"), metric(client, "cached_tokens_total")
    print(f"{cached} of {read} tokens were cached")
    assert cached > 0.4 * read


def test_codex(recite, tmp_path):
    client = errand.start(recite, "exec_command", cmd="cat note.txt")
    settings = [
        "model_provider=widelane",
        f'model_providers.widelane={{name="widelane", base_url="{root(client)}/v1", env_key="KEY"}}',
        "analytics.enabled=false",
        "feedback.enabled=false",
        "check_for_update_on_startup=false",
    ]
    flags = ["--skip-git-repo-check", "--model", "any", *(f"--config={setting}" for setting in settings)]
    run(client, tmp_path, ["codex", "exec", *flags, "What is in the note?"], KEY="secret")


@pytest.mark.parametrize("package", ["@ai-sdk/openai-compatible", "@ai-sdk/openai", "@ai-sdk/anthropic"])
def test_opencode(recite, tmp_path, package):
    client = errand.start(recite, "read", filePath=str(tmp_path / "note.txt"))
    provider = {"npm": package, "options": {"baseURL": root(client) + "/v1", "apiKey": "secret"}, "models": {"any": {}}}
    settings = {"provider": {"widelane": provider}, "enabled_providers": ["widelane"], "share": "disabled"}
    off = {
        f"OPENCODE_DISABLE_{name}": "1" for name in ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"]
    }
    command = ["opencode", "run", "--model", "widelane/any", "What is in the note?"]
    run(client, tmp_path, command, OPENCODE_CONFIG_CONTENT=json.dumps(settings), **off)


def test_claude_code(recite, tmp_path):
    client = errand.start(recite, "Read", file_path=str(tmp_path / "note.txt"))
    off = dict.fromkeys(["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"], "1")
    command = ["claude", "--model", "any", "--print", "What is in the note?"]
    run(client, tmp_path, command, ANTHROPIC_BASE_URL=root(client), ANTHROPIC_API_KEY="secret", **off)
