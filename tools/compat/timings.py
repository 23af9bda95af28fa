"""The stored kernel timings. Only a CPU with two sets of kernels has any, so the program runs under Bochs.

Timings belong to one build, and any other measures again. What must last is the file's name and its form: a later
build has to replace the release's file, and has to use it once it bears that build's stamp.
"""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .program import FIXTURES, ROOT, Program

CPU = "arrow_lake"
MODEL = "small.gguf"


def emulate(program: Program, script: str) -> list[str]:
    """Runs a script in which `report` prints a dispatch report, and gives the lines that it prints."""
    shutil.copy(FIXTURES / "oracle/llama.gguf", program.folder / "source.gguf")
    program.output(f"quantize source.gguf --type Q8_0 -o {MODEL}")
    (program.folder / "timings").mkdir(exist_ok=True)
    binary = str(program.binary)
    libraries = [word for word in subprocess.check_output(["ldd", binary], text=True).split() if word.startswith("/")]
    files = [binary, str(program.folder / MODEL), str(program.folder / "timings"), *libraries]
    start = f"""
        busybox=/.emu/busybox
        report() {{ WIDELANE_CACHE=timings {shlex.quote(binary)} dispatch-report --json --offload none -m {MODEL}; }}
    """
    command = [str(ROOT / "tools/emulate/run-on-bochs"), "/bin/sh", "-ec", start + script]
    environment = os.environ | {"EMU_CPU": CPU, "EMU_FILES": ":".join(files)}
    return subprocess.check_output(command, cwd=program.folder, env=environment, text=True).splitlines()


def rates(lists: Iterable[list[dict[str, Any]]]) -> set[str]:
    """Reading a number from JSON may change its last digit."""
    return {f"{timing['isa']} {timing['gmacs']:.9g}" for timings in lists for timing in timings}


def record(program: Program, release: Path) -> None:
    path, contents = emulate(program, "report >/dev/null; echo timings/*; $busybox cat timings/*")
    (release / "timings").mkdir()
    (release / path).write_text(contents)


def faults(program: Program, release: Path) -> list[str]:
    [old] = release.glob("timings/*.json")
    (program.folder / "timings").mkdir()
    shutil.copy(old, program.folder / "timings")
    # The stamp is a JSON string with no quote within it.
    stamp = '"build":"[^"]*"'
    before, report, after = emulate(
        program,
        f"""
        file=timings/{old.name}
        $busybox cp $file old
        report >/dev/null
        $busybox sed "s/$($busybox grep -o '{stamp}' old)/$($busybox grep -o '{stamp}' $file)/" old >restamped
        $busybox mv restamped $file
        echo $($busybox ls -i timings)
        report
        echo $($busybox ls -i timings)
        """,
    )
    # An emulator may well measure the same rates twice, so the file's inode must also show that it did not.
    if after != before or after.split()[1:] != [old.name]:
        return [f"the release's file was not used: the folder held {before}, and then {after}"]
    stored = rates(json.loads(old.read_text())["timings"].values())
    reported = rates(row["timings"] for row in json.loads(report)["tensors"])
    return [] if reported == stored else [f"the release stored {sorted(stored)}, and the report has {sorted(reported)}"]
