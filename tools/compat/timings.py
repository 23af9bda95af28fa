"""The stored kernel timings. Only a CPU with two sets of kernels has any, so the program runs under Bochs.

Timings belong to one build, and any other measures again. What must last is the file's name and its form: a later
build has to replace the release's file, and has to use it once it bears that build's stamp.
"""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from .facts import Facts, add_json, differences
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


def timings_in(report: str) -> Facts:
    facts: Facts = {}
    add_json(facts, [{"timings": row["timings"]} for row in json.loads(report)["tensors"]], ["timings"])
    return facts


def record(program: Program, release: Path) -> None:
    report, path, contents = emulate(program, "report; echo timings/*; $busybox cat timings/*")
    (release / "timings").mkdir()
    (release / path).write_text(contents)
    (release / "timings/reported").write_text(json.dumps(timings_in(report)) + "\n")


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
    recorded = json.loads((release / "timings/reported").read_text())
    return [f"with this build's stamp, {fault}" for fault in differences(recorded, timings_in(report))]
