"""`widelane chat` in a terminal. It is here for the scripted model."""

import json
from pathlib import Path

import pexpect
from conftest import BINARY


def test_editing_history_and_ctrl_c(scripted_model, tmp_path, monkeypatch):
    def start(*flags):
        command = ["chat", "-v", "-m", str(scripted_model), "--history", str(tmp_path / "history"), *flags]
        return pexpect.spawn(BINARY, command, encoding="utf-8", codec_errors="replace", timeout=60)

    def type_line(chat, keys):
        # The editor turns bracketed paste on when it is ready for keys.
        chat.expect_exact("\x1b[?2004h")
        chat.send(keys + "\r")

    monkeypatch.setenv("TERM", "xterm")
    chat = start("--temp", "0")
    type_line(chat, "count\x01@")
    chat.expect_exact("one two")
    type_line(chat, "/exit")
    chat.expect(pexpect.EOF)

    chat = start("--temp", "0")
    type_line(chat, "\x1b[A\x1b[A")
    chat.expect_exact("one two")
    chat.close()

    # A question this long takes many passes of one token, and Ctrl-C comes among them.
    chat = start("--temp", "0", "--batch", "1", "-c", "200000", "--system", "x" * 100_000)
    type_line(chat, "@count")
    chat.expect_exact("\x1b[?2004l")
    for _ in range(2):
        chat.sendintr()
        chat.expect(r"(\d+) of the prompt's (\d+) tokens were cached")
        cached, length = map(int, chat.match.groups())
        type_line(chat, "@count")
        chat.expect_exact("\x1b[?2004l")
    # The system message and both questions, each after its separator, and the empty answer between them.
    assert cached > 0 and length == 100_001 + 2 + 1 + 2
    chat.close(force=True)


def test_a_full_context_is_made_room_in_only_by_consent(scripted_model: Path, tmp_path: Path) -> None:
    command = ["chat", "-v", "-m", str(scripted_model), "--temp", "0", "-c", "100", "--system", "Terse"]
    chat = pexpect.spawn(BINARY, command, encoding="utf-8", timeout=60, env={"TERM": "xterm", "HOME": str(tmp_path)})

    def type_line(keys: str, expected: str) -> None:
        chat.expect_exact("\x1b[?2004h")
        chat.send(keys + "\r")
        chat.expect_exact(expected)

    type_line("a" * 50 + "@count", "one two")
    # The editor shows a question just after it turns bracketed paste on, so the reply follows at once.
    type_line("b" * 50 + "@count", "Drop the oldest 1 turn(s)? [Y/n]")
    chat.send("n\r")
    chat.expect_exact("The conversation is as it was")
    type_line("/set temp warm", "takes a number")
    type_line("c" * 50 + "@count", "[Y/n]")
    chat.send("\r")
    chat.expect_exact("one two")
    # The system message and the last question, each after its separator.
    chat.expect_exact(f"of the prompt's {1 + 5 + 1 + 51} tokens")

    # This question fits, and leaves room for one token of its answer.
    type_line("d" * 36 + "@count", "and answer again? [Y/n]")
    chat.send("y\r")
    chat.expect_exact("one two")
    type_line(f"/save {tmp_path / 'chat.json'}", "saved as")
    chat.close(force=True)
    messages = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert "".join(message["content"][0] for message in messages) == "Taocodo"
    assert messages[-1]["content"] == "one two"
