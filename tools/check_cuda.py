"""Check the CUDA plugin on this machine's GPU, and measure its speed.

    python3 tools/check_cuda.py [--model REAL.gguf ...] [--only STAGE,...]

small      tiny models of every tensor type and head shape, the transformers oracles, and each --model: the logits' hash
           with the head, half the layers and everything on the GPU must be the CPU's, in prefill and in decode
sequences  forks, roll-back and shared passes on those models
sanitize   compute-sanitizer's memcheck, racecheck, initcheck and synccheck
faults     a missing GPU, and layers that the plugin declines
full       as small, on files with the shapes of SmolLM2-1.7B, Qwen3.5-2B and Llama-3-8B (8 GB of temporary files)
speed      tokens a second on those files

Needs numpy, cargo, the NVIDIA driver and the CUDA toolkit.
"""

import argparse
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import synth_gguf as synth

ROOT = Path(__file__).resolve().parent.parent
STAGES = ["small", "sequences", "sanitize", "faults", "full", "speed"]
FULL_SIZE = ["smollm2-1.7b", "qwen35-2b", "llama3-8b"]
ORACLES = ["llama", "qwen2", "qwen3", "qwen35", "smollm3"]
TYPES = {12: "q4_k", 13: "q5_k", 14: "q6_k", 8: "q8_0", 2: "q4_0", 6: "q5_0", 1: "f16", 30: "bf16", 0: "f32"}
KINDS = [kind for kind in synth.EVERY_KIND if kind.id in TYPES]
# Between them: each head size's layout, partial groups and tiles, and 1 to 12 query heads for a KV head.
SMALL = {
    **{TYPES[kind.id]: (synth.Shape("llama", 2, 512, 768, 8, 2, 64, 301, False), [kind]) for kind in KINDS},
    "mixed-hybrid": (synth.Shape("qwen35", 4, 256, 512, 2, 1, 256, 301, True, delta=(2, 6, 128)), KINDS),
    "mixed-qwen3": (synth.Shape("qwen3", 3, 512, 256, 12, 1, 128, 301, True), KINDS),
    "ragged": (synth.Shape("llama", 3, 288, 352, 6, 6, 80, 301, False), [k for k in KINDS if k.values <= 32]),
}
Argument = str | int | Path


def run(*command: Argument, **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | variables)


def output(*command: Argument) -> str:
    done = run(*command)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def build() -> tuple[Path, Path]:
    """The program, which has the plugin beside it, and the test of sequences."""
    cargo = ["cargo", "build", "--release", "--message-format=json", f"--manifest-path={ROOT}/Cargo.toml"]
    output(*cargo, "-p", "widelane-cuda")
    messages = map(json.loads, output(*cargo, "--bin", "widelane", "--test", "offload_gpu").splitlines())
    built = {
        message["target"]["name"]: Path(message["executable"]) for message in messages if message.get("executable")
    }
    return built["widelane"], built["offload_gpu"]


class Checks:
    def __init__(self, folder: Path, programs: tuple[Path, Path], real: Sequence[Path]) -> None:
        self.folder, (self.widelane, self.sequence_test), self.real = folder, programs, real
        self.failures = 0

    def note(self, passed: bool, what: str, details: str = "") -> None:
        self.failures += not passed
        print(f"ok      {what}" if passed else f"FAILED  {what}\n{details[-1500:]}", flush=True)

    @functools.cached_property
    def small_models(self) -> list[Path]:
        for name, (shape, kinds) in SMALL.items():
            synth.SHAPES[name], turns = shape, itertools.cycle(kinds)
            table = [(n, dims, kind if kind == synth.F32 else next(turns)) for n, dims, kind in synth.tensors(name)]
            with mock.patch.object(synth, "tensors", return_value=table):
                synth.main(name, str(self.folder / f"{name}.gguf"))
        oracles = [ROOT / f"tests/fixtures/oracle/{name}.gguf" for name in ORACLES]
        return [*(self.folder / f"{name}.gguf" for name in SMALL), *oracles, *self.real]

    @functools.cached_property
    def full_models(self) -> list[Path]:
        paths = [self.folder / f"{name}.gguf" for name in FULL_SIZE]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda path: output(sys.executable, ROOT / "tools/synth_gguf.py", path.stem, path), paths))
        return paths

    def logits(self, model: Path, tokens: int, *flags: Argument) -> list[Argument]:
        ids = self.folder / f"{model.stem}-{tokens}.json"
        ids.write_text(json.dumps([(7 * i * i + 31 * i + 5) % 256 for i in range(tokens)]))
        return [self.widelane, "logits", "-m", model, "--ids", ids, "-c", tokens, *flags]

    def report(self, model: Path, *flags: Argument) -> Any:
        return json.loads(output(self.widelane, "dispatch-report", "--json", "--strict", "-m", model, *flags))

    def parity(self, model: Path, tokens: int, threads: int) -> None:
        rows = self.report(model, "-t", threads, "--offload", "cuda", "--offload-head", "device")["tensors"]
        layers = len({row["name"].split(".")[1] for row in rows if row["name"].startswith("blk.")})
        problems = [f"{row['name']} stayed on the CPU: {row['reason']}" for row in rows if row["device"] == "cpu"][:1]
        files = [self.folder / f"{model.stem}-{side}.npy" for side in ("cpu", "gpu")]
        expected = output(*self.logits(model, tokens, "-t", threads, "--offload", "none", "-o", files[0]))
        splits = [(0, "device"), (layers // 2, "host"), (layers, "device")]
        for (count, head), batch in [*itertools.product(splits, (512, 1)), (splits[2], 5), (splits[2], 41)]:
            flags: list[Argument] = ["--offload-layers", count, "--offload-head", head, "--batch", batch]
            command = self.logits(model, tokens, "-t", threads, "--offload", "cuda", *flags)
            done = run(*command)
            if done.stdout != expected:
                problem = done.stderr if run(*command, "-o", files[1]).returncode else difference(*files)
                problems.append(f"{count} layers, head on the {head}, batch {batch}: {problem}")
        self.note(not problems, f"{model.stem}: {expected[:16]} in every split and batch", "\n".join(problems))

    def small(self) -> None:
        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
            list(pool.map(lambda model: self.parity(model, 150, 2), self.small_models))

    def full(self) -> None:
        threads = max(1, (os.cpu_count() or 1) // len(FULL_SIZE))
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda model: self.parity(model, 80, threads), self.full_models))

    def sequences(self, models: Sequence[Path] = (), tool: str | None = None) -> None:
        wrapper = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"] if tool else []
        paths = os.pathsep.join(map(str, models or self.small_models))
        plugins = str(self.widelane.parent)
        done = run(*wrapper, self.sequence_test, "--ignored", WIDELANE_GPU_MODELS=paths, WIDELANE_PLUGIN_DIR=plugins)
        passed = done.returncode == 0 and "1 passed" in done.stdout
        what = f"{tool} on {models[0].stem}" if tool else "forks, roll-back and shared passes"
        self.note(passed, what, done.stdout[:1200] + done.stderr[:300])

    def sanitize(self) -> None:
        models = [model for model in self.small_models if model.stem in ("mixed-hybrid", "ragged", "qwen2")]
        jobs = itertools.product(("racecheck", "memcheck", "initcheck", "synccheck"), models)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda job: self.sequences([job[1]], job[0]), jobs))

    def faults(self) -> None:
        model = self.small_models[0]
        done = run(*self.logits(model, 9, "--offload", "cuda", "--offload-device", 999))
        self.note(done.returncode == 1 and "there is no GPU 999" in done.stderr, "a wrong GPU is an error", done.stderr)
        expected = output(*self.logits(model, 9, "--offload", "none"))
        done = run(*self.logits(model, 9), CUDA_VISIBLE_DEVICES="")
        passed = done.stdout == expected and done.stderr.count("\n") == 1 and "no GPU" in done.stderr
        self.note(passed, "with no GPU, auto says one line and uses the CPU", done.stderr)
        done = run(*self.logits(model, 9))
        self.note(done.stdout == expected and "holds 2 of 2" in done.stderr, "auto uses the GPU", done.stderr)
        hybrid = self.folder / "mixed-hybrid.gguf"
        cpu, gpu = (run(*self.logits(hybrid, 70, "--kv", "q8", "--offload", name)) for name in ("none", "cuda"))
        passed = cpu.stdout == gpu.stdout and "holds 3 of 4" in gpu.stderr and "f16 KV" in gpu.stderr
        self.note(passed, "a declined layer stays on the CPU, with the reason", gpu.stderr)

    def speed(self) -> None:
        everything: list[Argument] = ["--offload-layers", "all", "-n", 128, "-r", 9]
        half: list[Argument] = ["--offload-layers", 16, "--offload-head", "device", "-n", 32, "-r", 5]
        runs = [(model, "", everything) for model in self.full_models]
        runs += [(model, " at depth 8192", [*everything, "-d", 8192, "-r", 3]) for model in self.full_models]
        for model, label, flags in [*runs, (self.full_models[-1], " half on the CPU", half)]:
            rates = json.loads(output(self.widelane, "bench", "--json", "-m", model, "--offload", "cuda", *flags))
            print(f"{model.stem + label:32} prefill {rates['prefill_tok_s']:7.0f}  decode {rates['decode_tok_s']:7.1f}")


def difference(expected_file: Path, found_file: Path) -> str:
    expected, found = np.load(expected_file), np.load(found_file)
    rows = np.flatnonzero((expected.view(np.uint32) != found.view(np.uint32)).any(axis=1))
    if not len(rows):
        return "a second run agreed, so there is a race"
    error = np.linalg.norm(found[rows[0]] - expected[rows[0]]) / np.linalg.norm(expected[rows[0]])
    return f"{len(rows)} rows differ, first row {rows[0]} by {error:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, action="append", default=[], help="also check this file")
    parser.add_argument("--only", type=lambda text: text.split(","), default=STAGES, help="the stages to run")
    parser.add_argument("--built", type=Path, help="a folder with widelane, the plugin and offload_gpu; no cargo")
    args = parser.parse_args()
    if not set(args.only) <= set(STAGES):
        parser.error(f"the stages are {', '.join(STAGES)}")
    programs = (args.built.resolve() / "widelane", args.built.resolve() / "offload_gpu") if args.built else build()
    host = json.loads(output(programs[0], "dispatch-report", "--json", "--offload", "cuda"))
    print(host["host"]["cpu"], "and", next(row["device"] for row in host["plugins"] if row["device"]), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(Path(folder), programs, args.model)
        for stage in args.only:
            getattr(checks, stage)()
    sys.exit(f"{checks.failures} checks failed" if checks.failures else 0)


if __name__ == "__main__":
    main()
