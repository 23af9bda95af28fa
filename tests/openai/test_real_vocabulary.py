"""Prompt files and streamed bytes with SmolLM2's own vocabulary. The ids are those of its published tokenizer."""

import json
import subprocess

import pytest
from conftest import BINARY, REAL_MODEL


def tokenize(tmp_path, data):
    (tmp_path / "prompt").write_bytes(data)
    command = [BINARY, "tokenize", "-m", REAL_MODEL, "--prompt-file", tmp_path / "prompt"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize(
    ("data", "ids"),
    [
        (b"a\x04b", [81, 82]),
        (b"Hi\n", [26843, 198]),
        (b"Hi\r\n", [26843, 2738]),
        (rb"C:\new\table", [51, 19199, 2241, 76, 6413]),
        ("\N{LLAMA}".encode(), [10813, 116, 243]),
    ],
)
def test_a_prompt_file_is_taken_as_it_is(tmp_path, mark, data, ids):
    assert json.loads(tokenize(tmp_path, mark + data).stdout) == ids


def test_half_a_character_is_an_error_with_its_offset(tmp_path):
    result = tokenize(tmp_path, b"ab\xe6\xad")
    assert result.returncode == 1 and "offset 2" in result.stderr


@pytest.mark.parametrize(("tokens", "text"), [(3, "\N{LLAMA}"), (2, "")])
def test_a_character_of_three_tokens_is_streamed_whole_or_not_at_all(real, tokens, text):
    request = {"model": "smol", "prompt": [10813, 116, 243] * 12, "max_tokens": tokens, "temperature": 0}
    # The client's own type has no place for the null finish_reason of a completion's chunks.
    with real.completions.with_streaming_response.create(**request, stream=True) as response:
        choices = [json.loads(line[6:])["choices"][0] for line in response.iter_lines() if line.startswith("data: {")]
    assert [choice["text"] for choice in choices if choice["text"]] == list(text)
    assert choices[-1]["finish_reason"] == "length"
