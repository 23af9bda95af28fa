"""Time widelane against any llama-bench programs, by alternating runs, and write the manual's tables.

    python3 tools/compare_speed.py MODEL.gguf... --results rounds.jsonl --write README.md docs/benchmarks.md \\
        --peer llama.cpp PATH/llama-bench "--repack 0" "--repack 1" \\
        --peer ik_llama.cpp PATH/llama-bench "" "-rtr 1 -thp 1"

Each round runs widelane and then each of each peer's settings once. Every run reads a prompt and then decodes, since
a process that has only just started decodes more slowly. After --drop-after rounds, a setting is dropped if it was more
than 15% behind the same peer's best in both phases. A round is added to --results as it ends, and the same command
goes on from there.

--tight MODEL ROOM LIMIT adds two cases of a model that does not fit, in which each peer takes only its first setting.
In one widelane has `--memory ROOM`, and the file stays in the page cache. In the other every program starts with the
file out of the page cache, in a cgroup of LIMIT MB. That takes --cgroup, an empty memory cgroup that you may write.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speed_tables import PHASES, Rates, Round, tables, write_tables


@dataclass
class Case:
    label: str
    model: Path
    room_mb: int | None = None
    limit_mb: int | None = None


def output_of(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{shlex.join(command)} failed with status {result.returncode}:\n{result.stderr[-2000:]}")
    return result.stdout


def confine(cgroup: Path, limit_mb: int, model: Path) -> list[str]:
    """Sets the limit, and returns the words that start a command under it."""
    limits = [path for name in ("memory.max", "memory.limit_in_bytes") if (path := cgroup / name).exists()]
    if not limits:
        sys.exit(f"{cgroup} is not a memory cgroup")
    limits[0].write_text(str(limit_mb * 10**6))
    # Pages that are cached already would be charged to whoever first read them.
    with model.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(cgroup / "cgroup.procs")]


def run(args: argparse.Namespace, case: Case, command: list[str]) -> Any:
    sizes = ["-p", str(args.prompt), "-n", str(args.decode), *(["-d", str(args.depth)] if args.depth else [])]
    start = confine(args.cgroup, case.limit_mb, case.model) if case.limit_mb else []
    return json.loads(output_of([*start, *command, "-m", str(case.model), "-t", str(args.threads), "-r", "1", *sizes]))


def contenders(settings: list[str], rounds: list[dict[str, Rates]]) -> list[str]:
    """Those of one peer's settings that came near its best in these rounds."""

    def best(phase: str, among: list[str]) -> float:
        return max(runs[setting][phase] for runs in rounds for setting in among)

    return [it for it in settings if any(best(phase, [it]) >= 0.85 * best(phase, settings) for phase in PHASES)]


def measure(args: argparse.Namespace, case: Case, earlier: list[Round], conditions: dict[str, str]) -> Round:
    room = ["--memory", str(case.room_mb)] if case.room_mb else []
    own = run(args, case, [args.widelane, "bench", "--json", "--offload", "none", *room])
    is_tight = bool(case.room_mb or case.limit_mb)
    result: Round = {
        "case": case.label,
        "conditions": conditions,
        "widelane": {phase: own[f"{phase}_tok_s"] for phase in PHASES},
        "bandwidth_share": None if is_tight else own["decode_gb_s"] / own["read_gb_s"],
        "peers": {},
        "commits": {},
    }
    for name, program, *settings in args.peer:
        settings = (settings or [""])[: 1 if is_tight else None]
        if len(earlier) >= args.drop_after:
            settings = contenders(settings, [it["peers"][name] for it in earlier[: args.drop_after]])
        for setting in settings:
            rows = run(args, case, [program, "-o", "json", *shlex.split(setting)])
            rates = {phase: row["avg_ts"] for phase, row in zip(PHASES, rows, strict=True)}
            result["peers"].setdefault(name, {})[setting] = rates
            result["commits"][name] = rows[0]["build_commit"]
    return result


def conditions_of(args: argparse.Namespace) -> dict[str, str]:
    """What all the rounds of one table must share."""
    depth = f" at a depth of {args.depth}" if args.depth else ""
    return {
        "cpu": json.loads(output_of([args.widelane, "dispatch-report", "--json"]))["host"]["cpu"],
        "work": f"{args.threads} threads, a prompt of {args.prompt} tokens and {args.decode} decoded{depth}",
        "binary": hashlib.sha256(Path(args.widelane).read_bytes()).hexdigest(),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--peer", nargs="+", action="append", required=True, metavar="NAME PROGRAM SETTING")
    parser.add_argument("--widelane", default="target/release/widelane")
    for name, default in dict(prompt=512, decode=32, depth=0, threads=2, rounds=7, drop_after=2).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("--tight", nargs=3, metavar=("MODEL", "ROOM", "LIMIT"))
    parser.add_argument("--cgroup", type=Path)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--write", nargs="+", type=Path, default=[], help="pages whose marked tables are replaced")
    args = parser.parse_args()
    if args.tight and not args.cgroup:
        parser.error("--tight needs --cgroup")
    if not args.models and not args.tight:
        parser.error("name at least one model")
    return args


def main() -> None:
    args = parse_arguments()
    cases = [Case(model.stem, model) for model in args.models]
    if args.tight:
        model, room, limit = Path(args.tight[0]), int(args.tight[1]), int(args.tight[2])
        cases.append(Case(f"{model.stem}, `--memory {room}`", model, room_mb=room))
        cases.append(Case(f"{model.stem}, limited to {limit} MB", model, limit_mb=limit))

    conditions = conditions_of(args)
    args.results.touch()
    rounds: list[Round] = [json.loads(line) for line in args.results.read_text().splitlines()]
    if any(it["conditions"] != conditions for it in rounds):
        sys.exit(f"{args.results} has rounds of another binary, CPU or amount of work; name a new file")
    commit = output_of(["git", "rev-parse", "--short", "HEAD"]).strip()
    for case in cases:
        while len(earlier := [it for it in rounds if it["case"] == case.label]) < args.rounds:
            rounds.append(measure(args, case, earlier, conditions))
            rounds[-1]["commits"]["widelane"] = commit
            with args.results.open("a") as results:
                print(json.dumps(rounds[-1]), file=results)
            print(case.label, rounds[-1]["widelane"], rounds[-1]["peers"], file=sys.stderr)

    written = tables(rounds)
    print(written["rates"])
    for page in args.write:
        write_tables(page, written)


if __name__ == "__main__":
    main()
