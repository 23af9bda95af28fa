"""Compare the real MiniLM embedder and reranker with transformers, and time batched embedding against llama.cpp.

    python tools/check_encoders.py WIDELANE [LLAMA_SERVER --results rounds.jsonl]

The texts are the sentences of the GPL 3. For the timing, both servers get them in one request, on the same files, in
alternating rounds. Needs torch and transformers.
"""

import argparse
import contextlib
import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "May I charge money for a copy?"
TEXTS = re.split(r"(?<=\.) ", " ".join(Path("/usr/share/common-licenses/GPL-3").read_text().split()))
TEXTS += ["Ça va? Ångström naïve façade, 東京 と ΟΔΟΣ \N{LLAMA}"]
LEAST_COSINE = 0.9999


def ours(program: str, model: str, *flags: str) -> np.ndarray:
    output = subprocess.check_output([program, "embed", "-m", model, *flags], input="\n".join(TEXTS), text=True)
    return np.array([json.loads(line) for line in output.splitlines()])


def agrees(program: str) -> bool:
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)
    rows = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in TEXTS]
    wanted = torch.nn.functional.normalize(torch.stack(rows)).numpy()
    cosines = {kind: (ours(program, f"{EMBEDDER}:{kind}") * wanted).sum(1).min() for kind in ("F16", "Q8_0")}
    print(f"{len(TEXTS)} texts; the least cosine:", *(f"{kind} {value:.6f}" for kind, value in cosines.items()))

    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    logits = np.array([model(**tokenizer(QUERY, text, return_tensors="pt")).logits.item() for text in TEXTS])
    error = np.abs(ours(program, f"{RERANKER}:F16", "--query", QUERY) - logits).max()
    print(f"scores from {logits.min():.1f} to {logits.max():.1f} differ by at most {error:.4f}")
    return bool(cosines["F16"] > LEAST_COSINE and error < 0.05)


def seconds_to_embed(port: int) -> float:
    body = json.dumps({"input": TEXTS, "encoding_format": "base64"}).encode()
    address = f"http://127.0.0.1:{port}/v1/embeddings"
    request = urllib.request.Request(address, body, {"Content-Type": "application/json"})
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        reply.read()
    return time.perf_counter() - started


@contextlib.contextmanager
def serving(*command: str) -> Iterator[int]:
    """The port of a server that has answered once."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command, "-t", "2", "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    seconds_to_embed(port)
                    break
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def compare_speed(program: str, peer: str, kind: str, results: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        model = f"{folder}/model.gguf"
        subprocess.run([program, "quantize", EMBEDDER, "--type", kind, "-o", model], check=True)
        ports = {"widelane": servers.enter_context(serving(program, "serve", "-m", model))}
        for slots in (1, 4, 16):
            flags = ["--embeddings", "-np", str(slots), "-c", str(512 * slots), "-b", "512", "-ub", "512"]
            ports[f"llama.cpp, {slots} slots"] = servers.enter_context(serving(peer, "-m", model, *flags))
        rounds = []
        for _ in range(7):
            rounds.append({name: seconds_to_embed(port) for name, port in ports.items()})
            with results.open("a") as out:
                print(json.dumps({"type": kind} | rounds[-1]), file=out)
    rates = {name: len(TEXTS) / median(times[name] for times in rounds) for name in ports}
    best = max(list(rates)[1:], key=rates.__getitem__)
    ratios = [times[best] / times["widelane"] for times in rounds]
    print(f"{kind}: {rates['widelane']:.0f} texts a second, and {rates[best]:.0f} for {best}", end="; ")
    print(f"{rates['widelane'] / rates[best]:.2f} times ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("widelane")
    parser.add_argument("llama_server", nargs="?")
    parser.add_argument("--results", type=Path, default=Path("rounds.jsonl"))
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    is_right = agrees(args.widelane)
    for kind in ("F16", "Q8_0") if args.llama_server else ():
        compare_speed(args.widelane, args.llama_server, kind, args.results)
    raise SystemExit(not is_right)


if __name__ == "__main__":
    main()
