"""Check real models: that they answer from an empty cache, and that a Q8_0 file is accurate and has one hash.

    python3 tools/check_real_models.py WIDELANE [--files FOLDER] [--only NAME...]

FOLDER holds NAME-Q8_0.gguf from llama.cpp's converter; without it, widelane's own conversion is checked. The f32 copy
of SmolLM3 takes 12 GB of disk and of memory. Needs numpy.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from compare_logits import compare

REPOSITORIES = {
    "granite-3.1-1b-a400m-instruct": "ibm-granite",
    "SmolLM3-3B": "HuggingFaceTB",
}
PASSAGE = Path(__file__).with_name("npu_passage.txt")
LARGEST_DIVERGENCE = 0.01
# Scalar code takes seconds for each token of these models, so instruction sets are compared on few.
TOKENS_FOR_HASHES, TOKENS_FOR_ISAS = 70, 5


class Checks:
    def __init__(self, binary: str, folder: Path) -> None:
        self.binary, self.folder, self.failures = binary, folder, 0

    def output(self, *words: object) -> str:
        environment = os.environ | {"WIDELANE_CACHE": str(self.folder / "cache")}
        return subprocess.check_output([self.binary, *map(str, words)], env=environment, text=True).strip()

    def note(self, passed: bool, what: str) -> None:
        self.failures += not passed
        print(f"{'ok' if passed else 'FAILED':7} {what}", flush=True)

    def logits(self, model: Path, ids: list[int], *flags: object) -> str:
        path = self.folder / "ids.json"
        path.write_text(json.dumps(ids))
        return self.output("logits", "-m", model, "--ids", path, "-c", len(ids), "--offload", "none", *flags)

    def answers(self, repository: str) -> None:
        answer = self.output("run", "-m", repository, "-p", "What is the capital of France?", "--temp", 0, "-n", 400)
        self.note("Paris" in answer, f"{repository} answers {answer[:70]!r}")

    def is_accurate(self, model: Path, ids: list[int]) -> None:
        widened, exact, found = (self.folder / name for name in ("f32.gguf", "f32.npy", "q8.npy"))
        self.output("quantize", model, "--type", "F32", "-o", widened)
        self.logits(widened, ids, "-o", exact)
        widened.unlink()
        self.logits(model, ids, "-o", found)
        divergence = compare(np.load(exact), np.load(found))["mean_kld"]
        what = f"{model.name}: KL divergence {divergence:.4f} from f32, on {len(ids)} tokens"
        self.note(divergence <= LARGEST_DIVERGENCE, what)

    def has_one_hash(self, model: Path, ids: list[int]) -> None:
        isas = json.loads(self.output("dispatch-report", "--json", "--offload", "none"))["host"]["isas"]
        schedules = [("--batch", batch, "--threads", threads) for batch, threads in ((512, 2), (1, 2), (7, 3), (33, 1))]
        for count, runs in ((TOKENS_FOR_HASHES, schedules), (TOKENS_FOR_ISAS, [("--isa", isa) for isa in isas])):
            hashes = {self.logits(model, ids[:count], *flags)[:16] for flags in runs}
            settings = "; ".join(" ".join(map(str, flags)) for flags in runs)
            self.note(len(hashes) == 1, f"{model.name}: {' '.join(hashes)} on {count} tokens with {settings}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("widelane")
    parser.add_argument("--files", type=Path)
    parser.add_argument("--only", nargs="+", choices=REPOSITORIES, default=list(REPOSITORIES))
    args = parser.parse_args()
    failures = 0
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            checks, repository = Checks(args.widelane, Path(folder)), f"{REPOSITORIES[name]}/{name}"
            checks.answers(repository)
            model = (args.files or Path(folder)) / f"{name}-Q8_0.gguf"
            if not args.files:
                checks.output("quantize", repository, "--type", "Q8_0", "-o", model)
            ids = json.loads(checks.output("tokenize", "-m", model, "-f", PASSAGE))
            checks.is_accurate(model, ids)
            checks.has_one_hash(model, ids)
            failures += checks.failures
    sys.exit(f"{failures} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
