"""The files that a release leaves on a user's disk, and the plugins that were built for it."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from .cases import CACHED_MODELS, CACHED_PROMPTS
from .program import FIXTURES, Program

PLUGIN_SOURCES = ["csrc/widelane_plugin.h", "csrc/example_plugin.c", "tests/fixtures/mock_plugin.c"]
# What stands in the record for the part of a name that depends on the scratch folder's path.
PATH_HASH = "PATH-HASH"


def path_hash(program: Program) -> str:
    """A converted folder is cached under this hash of its path."""
    return hashlib.sha256(os.fsencode((program.folder / "checkpoint").resolve())).hexdigest()[:16]


def lay_out_sources(program: Program) -> None:
    """A safetensors folder with fixed times, and two repositories in a cache of Hugging Face's tools."""
    checkpoint = shutil.copytree(FIXTURES / "import/llama", program.folder / "checkpoint")
    for file in checkpoint.iterdir():
        os.utime(file, (1_000_000_000, 1_000_000_000))
    for name in ("safetensors", "gguf"):
        repository = program.folder / f"hf/hub/models--owner--{name}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text("commit")
        (repository / "snapshots/commit").mkdir(parents=True)
    shutil.copytree(
        checkpoint, program.folder / "hf/hub/models--owner--safetensors/snapshots/commit", dirs_exist_ok=True
    )
    shutil.copy(FIXTURES / "import/llama.gguf", program.folder / "hf/hub/models--owner--gguf/snapshots/commit")
    (program.folder / "hf/token").write_text("saved")


def record(program: Program, source: Path, release: Path) -> None:
    """Has the program fill its caches, and keeps them in `release`."""
    lay_out_sources(program)
    for model in CACHED_MODELS:
        program.output(f"HF_HOME=hf inspect -m {model}")
    for line in CACHED_PROMPTS:
        program.output(line)
    for entry in (program.folder / "cache/models-v1").iterdir():
        kept = release / "cache/models-v1" / entry.name.replace(path_hash(program), PATH_HASH)
        shutil.copytree(entry, kept, ignore=shutil.ignore_patterns(".lock"))
    shutil.copytree(program.folder / "prompts", release / "prompts")
    (release / "plugins").mkdir()
    for path in PLUGIN_SOURCES:
        shutil.copy(source / path, release / "plugins")


def restore(program: Program, release: Path) -> None:
    """Puts a release's caches in the program's folder, and compiles its plugins against its own header."""
    lay_out_sources(program)
    for entry in (release / "cache/models-v1").iterdir():
        shutil.copytree(entry, program.folder / "cache/models-v1" / entry.name.replace(PATH_HASH, path_hash(program)))
    shutil.copytree(release / "prompts", program.folder / "prompts")
    (program.folder / "plugins").mkdir()
    for name in ("example", "mock"):
        source, library = release / f"plugins/{name}_plugin.c", program.folder / f"plugins/libwidelane_{name}.so"
        subprocess.run(["cc", "-O1", "-ffp-contract=off", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
