"""A widelane binary, run in a scratch folder with nothing of the user's environment."""

import contextlib
import json
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
RECORDS = ROOT / "tests/compat"
# Only so that a hang fails.
PATIENCE_SECONDS = 600

# The comment tells widelane which forms the model writes.
TEMPLATE = (
    "{# <tool_call> </think> #}{{ tools | tojson if tools }}"
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}"
    "<s>assistant:{{ '<think>' if enable_thinking }}"
)


def with_template(model: bytes) -> bytes:
    """Puts a chat template first in a GGUF file's metadata. Padding the entry keeps the tensors aligned."""
    key, string_type, alignment = b"tokenizer.chat_template", 8, 32
    start = struct.pack("<Q", len(key)) + key + struct.pack("<I", string_type)
    padding = -(len(start) + 8 + len(TEMPLATE) + len("{##}")) % alignment
    text = (TEMPLATE + "{#" + " " * padding + "#}").encode()
    (entries,) = struct.unpack_from("<Q", model, 16)
    return model[:16] + struct.pack("<Q", entries + 1) + start + struct.pack("<Q", len(text)) + text + model[24:]


@dataclass
class Program:
    binary: Path
    folder: Path

    def __post_init__(self) -> None:
        """Lays out the files that the cases name."""
        (self.folder / "fixtures").symlink_to(FIXTURES)
        (self.folder / "chat.gguf").write_bytes(with_template((FIXTURES / "oracle/llama.gguf").read_bytes()))
        (self.folder / "ids.json").write_text(json.dumps([index * index * 7 % 256 for index in range(150)]))
        (self.folder / "prompt.txt").write_text("Pack my box with five dozen liquor jugs. " * 2)

    def invocation(self, line: str) -> tuple[list[str], dict[str, str]]:
        """The arguments and environment for a line such as `NAME=value run --raw`."""
        environment = {"HOME": str(self.folder), "WIDELANE_CACHE": "cache", "HF_HUB_OFFLINE": "1"}
        words = shlex.split(line)
        while "=" in words[0]:
            name, value = words.pop(0).split("=", 1)
            environment[name] = value
        return [str(self.binary), *words], environment

    def run(self, line: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        arguments, environment = self.invocation(line)
        return subprocess.run(
            arguments,
            env=environment,
            cwd=self.folder,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE_SECONDS,
        )

    def output(self, line: str) -> str:
        """Standard output of a command that must succeed."""
        result = self.run(line)
        if result.returncode != 0:
            raise Broken(f"`{line}` exits with {result.returncode}: {result.stderr.strip()}")
        return result.stdout


class Broken(Exception):
    """The program did not get far enough to be observed."""


@contextlib.contextmanager
def in_scratch_folder(binary: Path) -> Iterator[Program]:
    with tempfile.TemporaryDirectory() as folder:
        # A copy finds none of the plugins that lie beside the original.
        copy = Path(folder).resolve() / "bin/widelane"
        copy.parent.mkdir()
        shutil.copy(binary, copy)
        yield Program(copy, copy.parents[1])
