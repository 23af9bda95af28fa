"""Prove that the release binaries reach their wide kernels, and give the same logits, on emulated CPUs.

    python3 tools/reachability.py X86_64_BINARY AARCH64_BINARY [--only CPU ...]

Runs on x86-64 Linux; tools/emulate installs the emulators. What each CPU must detect and use is written out here,
apart from the program's own tables.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# Between them these have every tensor type and every float loop.
FIXTURES = ("every-type", "small-types", "oracle/deepseek2", "oracle/nemotron_h", "oracle/qwen4exp")
MODELS = [str(ROOT / f"tests/fixtures/{name}.gguf") for name in FIXTURES]
FLOAT_TYPES = {"F32", "F16", "BF16"}
TYPES = FLOAT_TYPES | set("Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4 Q3_K IQ3_S IQ3_XXS Q2_K".split())
TYPES |= set("IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0 Q2_0 Q1_0 NVFP4".split())
LOOPS = {"attention", "convolution", "delta_rule", "elementwise", "indexer", "latent_attention", "state_scan"}
AVX2 = "sse4.2 avx avx2 fma f16c"
AVX512 = "avx512f avx512bw avx512vl"


class Cpu(NamedTuple):
    emulator: str
    features: str
    gemm: str
    matvec: str
    floats: str
    refused: str = ""
    """An instruction set that the CPU has and the guest's Linux withholds, which the report must say."""


CPUS = {
    "Nehalem": Cpu("qemu-x86", "sse4.2", "scalar", "scalar", "scalar"),
    "Haswell": Cpu("qemu-x86", AVX2, "avx2", "avx2", "avx2"),
    "arrow_lake": Cpu("bochs", f"{AVX2} avxvnni", "avxvnni", "avxvnni", "avx2"),
    "corei7_skylake_x": Cpu("bochs", f"{AVX2} {AVX512}", "avx512", "avx512", "avx512"),
    "tigerlake": Cpu("bochs", f"{AVX2} {AVX512} avx512vnni", "avx512vnni", "avx512vnni", "avx512"),
    # Linux grants AMX only on a CPU that can trap its first use, which Bochs cannot.
    "sapphire_rapids": Cpu("bochs", f"{AVX2} avxvnni {AVX512} avx512vnni", "avx512vnni", "avx512vnni", "avx512", "amx"),
    "cortex-a53": Cpu("qemu-arm", "neon", "neon", "neon", "neon"),
    "neoverse-n1": Cpu("qemu-arm", "neon dotprod", "dotprod", "dotprod", "neon"),
    "max": Cpu("qemu-arm", "neon dotprod i8mm", "i8mm", "dotprod", "neon"),
}


def commands(binary: str, ids: Path) -> list[list[str]]:
    """Each model's report, then its logits by GEMM, then by matvec."""
    jobs = [["dispatch-report", "--json"], *(["logits", "--ids", str(ids), "--batch", size] for size in ("61", "1"))]
    flags = ["--widest", "--threads", "1", "--offload", "none"]
    return [[binary, *job, "-m", model, *flags] for job in jobs for model in MODELS]


def emulate(name: str, binary: str, ids: Path) -> list[str]:
    """The line that each command prints."""
    runs, environment = commands(binary, ids), dict(os.environ)
    if CPUS[name].emulator == "bochs":
        # One boot serves them all. The binary's libraries are not the shell's, so they are listed too.
        libraries = [
            word for word in subprocess.check_output(["ldd", binary], text=True).split() if word.startswith("/")
        ]
        environment |= {"EMU_CPU": name, "EMU_FILES": ":".join([binary, *MODELS, str(ids), *libraries])}
        runs = [[str(ROOT / "tools/emulate/run-on-bochs"), "/bin/sh", "-ec", "; ".join(map(shlex.join, runs))]]
    elif CPUS[name].emulator == "qemu-x86":
        runs = [[str(ROOT / "tools/emulate/run-on-x86"), name, *run] for run in runs]
    else:
        runs = [["qemu-aarch64", "-cpu", name, "-L", "/usr/aarch64-linux-gnu", *run] for run in runs]
    return [line for run in runs for line in subprocess.check_output(run, env=environment, text=True).splitlines()]


def faults(name: str, binary: str, ids: Path, native_hashes: list[str]) -> list[str]:
    cpu = CPUS[name]
    try:
        lines = emulate(name, binary, ids)
    except subprocess.CalledProcessError as error:
        return [f"exit status {error.returncode}"]
    reports, hashes = [json.loads(line) for line in lines[: len(MODELS)]], lines[len(MODELS) :]
    report = {key: [row for each in reports for row in each[key]] for key in ("faults", "tensors", "operations")}
    found: list[str] = report["faults"]
    if (features := reports[0]["host"]["features"]) != cpu.features.split():
        found.append(f"detected {features}")
    if cpu.refused and not any(f"has {cpu.refused}, but" in row["reason"] for row in report["tensors"]):
        found.append(f"the report does not say that {cpu.refused} was refused")
    if hashes != native_hashes:
        found.append(f"the logits' hashes are {hashes}, not {native_hashes}")
    expected = {(loop, phase, f"{loop}_{cpu.floats}") for loop in LOOPS for phase in ("prefill", "decode")}
    for phase, shape, isa in (("prefill", "gemm", cpu.gemm), ("decode", "matvec", cpu.matvec)):
        expected |= {
            (kind, phase, f"{kind.lower()}_{shape}_{cpu.floats if kind in FLOAT_TYPES else isa}") for kind in TYPES
        }
    ran = {(row["type"], row["phase"], row["kernel"]) for row in report["tensors"] if row["calls"]}
    ran |= {(row["name"], row["phase"], row["kernel"]) for row in report["operations"] if row["calls"]}
    return found + [
        f"{kernel} {'did not run' if (job, phase, kernel) in expected else 'ran'} in {phase}"
        for job, phase, kernel in sorted(ran ^ expected)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("x86_64", type=os.path.abspath)
    parser.add_argument("aarch64", type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=CPUS, default=list(CPUS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ids = Path(folder) / "ids.json"
        ids.write_text(json.dumps([index * 37 % 256 for index in range(70)]))
        by_gemm = commands(args.x86_64, ids)[len(MODELS) : 2 * len(MODELS)]
        hashes = [subprocess.check_output(command, text=True).strip() for command in by_gemm] * 2

        def check(name: str) -> bool:
            found = faults(name, args.aarch64 if CPUS[name].emulator == "qemu-arm" else args.x86_64, ids, hashes)
            print(f"{'FAILED' if found else 'ok':7} {name}", *found[:6], sep="\n    ", flush=True)
            return not found

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            passed = sum(pool.map(check, args.only))
    print(f"reachability: {passed} passed, {len(args.only) - passed} failed")
    sys.exit(passed != len(args.only))


if __name__ == "__main__":
    main()
