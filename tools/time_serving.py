#!/usr/bin/env python3
"""Time the prompt cache, eight streams and speculation. Run it on a quiet machine, with a release build."""

import argparse
import json
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from serving import Json, chunks, server, text

PASSAGE = (
    "The ferry leaves the north quay at seven each morning and reaches the island before nine. Anna has taken it for "
    "eleven years, always with a flask of tea and a bag of letters for the lighthouse. In winter the crossing is bad, "
    "and the cook ties the pans to the stove. In summer the deck is full of walkers who ask Anna where the seals are. "
    "She points to the flat rocks beyond the old harbour, and goes back to sorting the post."
)
TASKS = {
    "edit": f"Copy this text, changing the name Anna to Maria. Change nothing else.\n\n{PASSAGE}",
    "free": "Write a short story about a clockmaker who moves to the desert.",
}


def user(content: str) -> Json:
    return {"role": "user", "content": content}


def cache(args: argparse.Namespace) -> None:
    """From sending a request to its first token, cold and then with new questions."""
    system = {"role": "system", "content": " ".join([PASSAGE] * 11)[:4600]}
    with server(args.binary, args.model) as (port, _):
        list(chunks(port, [user("Warm up.")], max_tokens=2))
        times = []
        for question in [
            "When does the ferry leave?",
            "Who ties the pans?",
            "Where are the seals?",
            "What is in the bag?",
        ]:
            started = time.perf_counter()
            reply = [(time.perf_counter(), chunk) for chunk in chunks(port, [system, user(question)], max_tokens=2)]
            times.append(next(at for at, chunk in reply if text(chunk)) - started)
            print(f"first token after {times[-1]:.3f} s: {reply[-1][1]['usage']}")
    print(f"cache: {times[0] / statistics.median(times[1:]):.1f} times sooner")


def streams(args: argparse.Namespace) -> None:
    """Tokens a second over HTTP, with no speculation. The time is that of whole requests, with cached prompts."""
    with server(args.binary, args.model, "--speculate", "off") as (port, _), ThreadPoolExecutor(8) as pool:

        def rate(count: int, tokens: int) -> float:
            def usage(index: int) -> Json:
                question = [user(f"Tell story number {index}.")]
                return dict(list(chunks(port, question, max_tokens=tokens, ignore_eos=True))[-1]["usage"])

            started = time.perf_counter()
            written = sum(int(each["completion_tokens"]) for each in pool.map(usage, range(count)))
            return written / (time.perf_counter() - started)

        rate(8, 1)
        rounds = [(rate(1, 64), rate(8, 64)) for _ in range(args.rounds)]
    one, eight = map(statistics.median, zip(*rounds, strict=True))
    print(f"streams: one {one:.1f}, eight {eight:.1f} tokens a second, {eight / one:.2f} times; rounds {rounds}")
    if args.batched_bench:
        flags = ["-c", "2048", "-npp", "36", "-ntg", "64", "-npl", "8", "--output-format", "jsonl"]
        output = subprocess.run([args.batched_bench, "-m", args.model, *flags], capture_output=True, text=True).stdout
        peer = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        print(f"llama-batched-bench: {peer['speed_tg']:.1f} on {peer['n_threads']} threads")


def speculation(args: argparse.Namespace) -> None:
    compare_speculation(args, {task: ["-p", prompt, "-n", "100"] for task, prompt in TASKS.items()})


def drafting(args: argparse.Namespace) -> None:
    """For a file from synth_drafting.py."""
    compare_speculation(args, {"chain": ["--raw", "-p", "a", "-n", "256"]})


def compare_speculation(args: argparse.Namespace, tasks: dict[str, list[str]]) -> None:
    """Decode time of `run`, with and without, in turns."""
    for task, words in tasks.items():

        def run(mode: str, words: list[str] = words) -> Json:
            flags = ["--temp", "0", "--json", "--speculate", mode]
            return dict(json.loads(subprocess.check_output([args.binary, "run", "-m", args.model, *words, *flags])))

        rounds = [(run("off"), run("auto")) for _ in range(args.rounds)]
        assert all(off["ids"] == auto["ids"] for off, auto in rounds)
        off, auto = ([round(each["timings"]["decode_tok_s"], 1) for each in runs] for runs in zip(*rounds, strict=True))
        last, gain = rounds[-1][1], statistics.median(auto) / statistics.median(off)
        guesses = f"{last['accepted_tokens']} of {last['drafted_tokens']} guesses right in {len(last['ids'])} tokens"
        print(f"speculation, {task}: {gain:.3f} times; off {off}, auto {auto}; {guesses}: {last['text'][:150]!r}")


def main() -> None:
    parts = {part.__name__: part for part in [cache, streams, speculation, drafting]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batched-bench", help="the path of llama-batched-bench, to compare eight streams with")
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
