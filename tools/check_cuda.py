"""Check the CUDA plugin on this machine's GPU, and measure its speed.

    python3 tools/check_cuda.py [--model REAL.gguf ...] [--only STAGE,...]

small      tiny models of every tensor type and head shape, the transformers oracles, and each --model: the logits' hash
           must be the CPU's with the head, half the layers and everything on the GPU, in several batches, with both
           kinds of KV cache, and with a mixture's experts cached, streamed and left to the CPU
sequences  forks, roll-back and shared passes on those models
drafts     each kind of draft block, beside layers and a head on the GPU
stored     prompts that one side stores and the other goes on from
sanitize   compute-sanitizer's memcheck, racecheck, initcheck and synccheck
faults     a missing GPU, too little memory, and layers that the plugin declines
context    a whole context fits under a cap, whatever the size of a page
full       as small, on files with the shapes of SmolLM2-1.7B, Qwen3.5-2B and Llama-3-8B (8 GB of temporary files)
speed      tokens a second on those files
caps       the hash on Qwen3-30B-A3B's shapes (19 GB more), and on each --model, whole and under three memory caps
mixture    tokens a second on those shapes, whole and under a cap, and the most memory that the driver saw in use

Needs numpy, cargo, the NVIDIA driver and the CUDA toolkit.
"""

import argparse
import functools
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import synth_gguf as synth
from synth_kinds import EVERY_KIND, F32, SMALL_KINDS, Kind

ROOT = Path(__file__).resolve().parent.parent
STAGES = ["small", "sequences", "drafts", "stored", "sanitize", "faults", "context", "full", "speed", "caps", "mixture"]
KINDS = [*dict.fromkeys([*EVERY_KIND, *SMALL_KINDS.values()])]
FULL_SIZE = ["smollm2-1.7b", "qwen35-2b", "llama3-8b"]
ORACLES = [
    *["llama", "qwen2", "qwen3", "qwen35", "smollm3", "granite", "gemma4"],
    *["qwen3moe", "qwen35moe", "gemma4-experts", "granitemoe", "granitemoe-shared"],
    *["gemma3", "phi3", "gpt-oss", "qwen3vlmoe"],
]
# Of these, the plugin is offered all but the mixers that the interface cannot describe.
SPLIT_ORACLES = [
    *["mistral3", "qwen3next", "lfm2", "lfm2moe", "deepseek2", "deepseek2-lite", "deepseek2-glm", "granitehybrid"],
    *["nemotron_h", "nemotron_h_moe"],
]
# How many of a mixture's experts are cached, and how many more are streamed.
FORCED_EXPERTS = ["0,0", "2,0", "0,999", "1,2"]
# Between them: each head size's layout, partial groups and tiles, and 1 to 12 query heads for a KV head.
SMALL = {
    **{f"type-{kind.id}": (synth.Shape("llama", 2, 512, 768, 8, 2, 64, 301, False), [kind]) for kind in KINDS},
    "mixed-experts": (synth.Shape("qwen3moe", 4, 256, 256, 4, 2, 64, 301, False, experts=24), KINDS),
    "mixed-hybrid": (synth.Shape("qwen35", 4, 256, 512, 2, 1, 256, 301, True, delta=(2, 6, 128)), KINDS),
    "mixed-qwen3": (synth.Shape("qwen3", 3, 512, 256, 12, 1, 128, 301, True), KINDS),
    "ragged-low-bits": (
        synth.Shape("llama", 3, 384, 640, 6, 6, 64, 301, False),
        [k for k in KINDS if 32 < k.values < 256],
    ),
    "ragged": (synth.Shape("llama", 3, 288, 352, 6, 6, 80, 301, False), [k for k in KINDS if k.values <= 32]),
}
Argument = str | int | Path
# Flags, and the value of WIDELANE_CUDA_EXPERTS.
Trial = tuple[Sequence[Argument], str]
Job = TypeVar("Job")


def run(*command: Argument, **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | variables)


def output(*command: Argument) -> str:
    done = run(*command)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def in_parallel(work: Callable[[Job], None], jobs: Iterable[Job]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(work, jobs))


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

    def synthesize(self, name: str, shape: synth.Shape, kinds: Sequence[Kind]) -> Path:
        """A file whose matrices take turns among these types."""
        synth.SHAPES[name], turns = shape, itertools.cycle(kinds)
        table = [(n, dims, kind if kind == F32 else next(turns)) for n, dims, kind in synth.tensors(name)]
        with mock.patch.object(synth, "tensors", return_value=table):
            synth.main(name, str(self.folder / f"{name}.gguf"))
        return self.folder / f"{name}.gguf"

    @functools.cached_property
    def small_models(self) -> list[Path]:
        oracles = [ROOT / f"tests/fixtures/oracle/{name}.gguf" for name in ORACLES + SPLIT_ORACLES]
        return [*(self.synthesize(name, *SMALL[name]) for name in SMALL), *oracles, *self.real]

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

    def compare(self, model: Path, tokens: int, common: Sequence[Argument], trials: Sequence[Trial]) -> list[str]:
        """What went wrong in those of the trials on the GPU that did not give the CPU's hash."""
        files = [self.folder / f"{model.stem}-{side}.npy" for side in ("cpu", "gpu")]
        expected = output(*self.logits(model, tokens, *common, "--offload", "none", "-o", files[0]))
        problems = []
        for flags, experts in trials:
            command = self.logits(model, tokens, *common, "--offload", "cuda", *flags)
            done = run(*command, WIDELANE_CUDA_EXPERTS=experts)
            if done.stdout != expected:
                failed = done.returncode or run(*command, "-o", files[1], WIDELANE_CUDA_EXPERTS=experts).returncode
                problem = done.stderr[-400:] if failed else difference(*files)
                problems.append(f"{' '.join(map(str, [*common, *flags]))} {experts}: {problem}")
        return problems

    def parity(self, model: Path, tokens: int, threads: int) -> None:
        try:
            rows = self.report(model, "-t", threads, "--offload", "cuda", "--offload-head", "device")["tensors"]
        except SystemExit as failure:
            return self.note(False, f"{model.stem}: the report", str(failure))
        layers = len({row["name"].split(".")[1] for row in rows if row["name"].startswith("blk.")})
        stayed = [row for row in rows if row["device"] == "cpu" and row["name"] != "per_layer_model_proj.weight"]
        if model.stem in SPLIT_ORACLES:
            stayed = [row for row in stayed if ".ffn_" in row["name"]]
        problems = [f"{row['name']} stayed on the CPU: {row['reason']}" for row in stayed[:1]]

        def trial(count: int, batch: int, experts: str = "") -> Trial:
            head = "device" if count in (0, layers) else "host"
            return ["--offload-layers", count, "--offload-head", head, "--batch", batch], experts

        half = max(1, layers // 2)
        trials = [trial(layers, 512), trial(layers, 1), trial(layers, 5), trial(half, 41)]
        if any("_exps" in row["name"] for row in rows):
            trials += [trial(layers, batch, experts) for experts in FORCED_EXPERTS for batch in (41, 1)]
        if not model.stem.startswith("type-"):
            trials += [trial(0, 512), trial(half, 1)]
            problems += self.compare(model, tokens, ["-t", threads, "--kv", "q8"], trials[1:4])
        problems += self.compare(model, tokens, ["-t", threads], trials)
        self.note(not problems, f"{model.stem}: the CPU's hash in every split and batch", "\n".join(problems))

    def small(self) -> None:
        in_parallel(lambda model: self.parity(model, 150, 2), self.small_models)

    def full(self) -> None:
        threads = max(1, (os.cpu_count() or 1) // len(FULL_SIZE))
        in_parallel(lambda model: self.parity(model, 80, threads), self.full_models)

    @property
    def varied_models(self) -> list[Path]:
        return [model for model in self.small_models if not model.stem.startswith("type-")]

    def converse(self, model: Path, experts: str, tool: str | None = None) -> None:
        wrapper = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"] if tool else []
        variables = {"WIDELANE_PLUGIN_DIR": str(self.widelane.parent), "WIDELANE_CUDA_EXPERTS": experts}
        done = run(*wrapper, self.sequence_test, "--ignored", "sequences", WIDELANE_GPU_MODELS=str(model), **variables)
        passed = done.returncode == 0 and "1 passed" in done.stdout
        what = f"{tool or 'forks, roll-back and shared passes'} on {model.stem} {experts}"
        self.note(passed, what, done.stdout[:1200] + done.stderr[:300])

    def sequences(self) -> None:
        mixtures = [model for model in self.varied_models if re.search("moe|experts|gpt-oss|deepseek", model.stem)]
        jobs = [*((model, "") for model in self.varied_models), *((model, "2,1") for model in mixtures)]
        in_parallel(lambda job: self.converse(*job), jobs)

    def drafts(self) -> None:
        done = run(self.sequence_test, "--ignored", "draft_blocks", WIDELANE_PLUGIN_DIR=str(self.widelane.parent))
        passed = done.returncode == 0 and "1 passed" in done.stdout
        self.note(passed, "draft blocks guess as on the CPU, and change no answer", done.stdout + done.stderr[-300:])

    def sanitize(self) -> None:
        chosen = {"mixed-hybrid": "", "mixed-experts": "6,9", "ragged": "", "gemma4-experts": "", "gemma4": ""}
        chosen |= {"ragged-low-bits": "", "gpt-oss": "2,1", "deepseek2": "2,1", "nemotron_h_moe": "2,1"}
        models = [model for model in self.small_models if model.stem in chosen]
        jobs = itertools.product(("racecheck", "memcheck", "initcheck", "synccheck"), models)
        in_parallel(lambda job: self.converse(job[1], chosen[job[1].stem], job[0]), jobs)

    def stored(self) -> None:
        def check(model: Path, writer: str, reader: str) -> None:
            def answer(prompt: str, *flags: Argument) -> Any:
                settings: list[Argument] = ["--json", "--raw", "-p", prompt, "-n", 8, "--temp", 1, "--seed", 1, "-t", 2]
                return json.loads(output(self.widelane, "run", "-m", model, *settings, "--batch", 40, *flags))

            start, folder = "the thin path " * 12, self.folder / f"{model.stem}-{writer}"
            first = answer(start, "--offload", writer, "--prompt-cache", folder)
            resumed = answer(start + "then on", "--offload", reader, "--prompt-cache", folder)
            same = resumed["ids"] == answer(start + "then on", "--offload", "none")["ids"]
            passed = same and resumed["cached_tokens"] > first["prompt_tokens"] // 2
            self.note(passed, f"{model.stem}: stored with {writer}, resumed with {reader}", json.dumps(resumed))

        models = [model for model in self.small_models if model.stem in ("mixed-hybrid", "ragged", "gemma4")]
        in_parallel(lambda job: check(job[0], *job[1]), itertools.product(models, [("cuda", "none"), ("none", "cuda")]))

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
        done = run(*self.logits(model, 9, "--offload", "cuda", "--offload-memory", 50))
        passed = done.returncode == 1 and "--offload-memory" in done.stderr
        self.note(passed, "a cap below what CUDA itself takes is an error", done.stderr)
        declined = self.synthesize("long-heads", synth.Shape("llama", 2, 256, 256, 1, 1, 768, 301, True), KINDS[:1])
        cpu, gpu = (run(*self.logits(declined, 70, "--offload", name)) for name in ("none", "cuda"))
        passed = cpu.stdout == gpu.stdout and "0 of 2 layers, part of 2" in gpu.stderr and "heads of 768" in gpu.stderr
        self.note(passed, "a declined sublayer stays on the CPU, with the reason", gpu.stderr)

    def context(self) -> None:
        """Each cap takes another number of layers, so that most pages are no multiple of what the driver allocates."""
        model = self.synthesize("wide-cache", synth.Shape("llama", 17, 1024, 256, 8, 8, 128, 301, True), KINDS[:1])
        for cap in range(1200, 2200, 200):
            flags: list[Argument] = ["--offload", "cuda", "--offload-memory", cap, "-p", 16384, "-n", 0, "-r", 1]
            done = run(self.widelane, "bench", "-m", model, *flags)
            self.note(done.returncode == 0, f"the context is filled within {cap} MB", done.stderr)

    @functools.cached_property
    def mixture_model(self) -> Path:
        path = self.folder / "qwen3-30b-a3b.gguf"
        synth.main(path.stem, str(path))
        return path

    def caps(self) -> None:
        """The first passes meet a cold cache, and in decode the later ones meet what it has learnt."""
        for model in [*self.real, self.mixture_model]:
            whole = self.report(model, "--offload", "cuda", "-c", 96)["plugins"][0]
            weights, peak = whole["weight_bytes_loaded"] // 10**6, whole["decode"]["peak_bytes"] // 10**6
            caps = [peak - weights * tenths // 10 for tenths in (2, 6, 8)]
            flags: list[list[Argument]] = [[], *(["--offload-memory", cap] for cap in caps)]
            problems = self.compare(
                model, 96, [], [([*it, "--batch", batch], "") for it in flags for batch in (1, 512)]
            )
            self.note(not problems, f"{model.stem}: the CPU's hash, whole and within {caps} MB", "\n".join(problems))

    def bench(self, model: Path, label: str, *flags: Argument) -> None:
        result = json.loads(output(self.widelane, "bench", "--json", "-m", model, "--offload", "cuda", *flags))
        rates = [f"{phase} {rate:7.1f}" for phase in ("prefill", "decode") if (rate := result[f"{phase}_tok_s"])]
        print(f"{model.stem + label:40}", *rates, f"(host: {result['read_gb_s']:.0f} GB/s)", flush=True)
        for phase, traffic in result["device"].items():
            if traffic["bytes_streamed"]:
                print(f"    {phase}:", json.dumps(traffic), flush=True)

    def mixture(self) -> None:
        capped: list[Argument] = ["--offload-memory", 8000]
        for label, flags in (("", []), (" in 8000 MB", capped)):
            self.bench(self.mixture_model, label, *flags, "-n", 128, "-r", 5)
            self.bench(self.mixture_model, f"{label}, 4096", *flags, "-p", 4096, "-n", 0, "-r", 3)
        # Watching takes a core from the host's threads, so this run is not timed.
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-i", "0", "-lms", "50"]
        with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as watcher:
            output(self.widelane, "bench", "-m", self.mixture_model, "--offload", "cuda", *capped, "-p", 4096, "-r", 1)
            watcher.terminate()
            mebibytes = [int(line) for line in watcher.communicate()[0].split()]
        most = (max(mebibytes) - min(mebibytes)) * 2**20 // 10**6
        self.note(0 < most <= 8000, f"the driver saw at most {most} MB in use under a cap of 8000")

    def speed(self) -> None:
        everything: list[Argument] = ["--offload-layers", "all", "-n", 128, "-r", 9]
        half: list[Argument] = ["--offload-layers", 16, "--offload-head", "device", "-n", 32, "-r", 5]
        runs = [(model, "", everything) for model in self.full_models]
        runs += [(model, " at depth 8192", [*everything, "-d", 8192, "-r", 3]) for model in self.full_models]
        for model, label, flags in [*runs, (self.full_models[-1], " half on the CPU", half)]:
            self.bench(model, label, *flags)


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
