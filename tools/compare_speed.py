"""Time widelane against any llama-bench programs, by alternating runs, and write a table and a chart.

    python3 tools/compare_speed.py MODEL.gguf... --results results.json --table table.md --chart chart.svg \\
        --peer llama.cpp PATH/llama-bench "--repack 0" "--repack 1" \\
        --peer ik_llama.cpp PATH/llama-bench "" "-rtr 1 -thp 1"

Each round runs widelane and then each of each peer's settings once. Every run reads a prompt and then decodes, since
a process that has only just started decodes more slowly. After --drop-after rounds, a setting is dropped if it was more
than 15% behind the same peer's best in both phases. A figure is a median over the rounds; a ratio is the median of each
round's ratio to the best setting of the best peer. Results are added to --results, and the table and the chart (which
needs matplotlib) are of all that it holds.
"""

import argparse
import importlib
import json
import operator
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

PHASES = ("prefill", "decode")
Record = dict[str, Any]
Rates = dict[str, float]
Setting = tuple[str, str, str]  # A peer's name, its program and its flags.
Runs = dict[Setting, list[Rates]]


def output_of(command: list[str]) -> Any:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout)


def common_flags(args: argparse.Namespace, model: Path) -> list[str]:
    sizes = ["-p", str(args.prompt), "-n", str(args.decode), *(["-d", str(args.depth)] if args.depth else [])]
    return ["-m", str(model), "-t", str(args.threads), "-r", "1", *sizes]


def run_widelane(args: argparse.Namespace, model: Path) -> Rates:
    result = output_of([args.widelane, "bench", "--json", "--offload", "none", *common_flags(args, model)])
    share = result["decode_gb_s"] / result["read_gb_s"]
    return {"prefill": result["prefill_tok_s"], "decode": result["decode_tok_s"], "bandwidth_share": share}


def run_peer(args: argparse.Namespace, model: Path, program: str, setting: str) -> tuple[Rates, str]:
    """Its rates and its commit."""
    rows = output_of([program, "-o", "json", *common_flags(args, model), *shlex.split(setting)])
    return {phase: row["avg_ts"] for phase, row in zip(PHASES, rows, strict=True)}, rows[0]["build_commit"]


def contenders(runs: Runs) -> Runs:
    def best(phase: str, among: list[Setting]) -> float:
        return max(rates[phase] for setting in among for rates in runs[setting])

    def is_close(setting: Setting) -> bool:
        same_peer = [other for other in runs if other[0] == setting[0]]
        return any(best(phase, [setting]) >= 0.85 * best(phase, same_peer) for phase in PHASES)

    return {setting: rounds for setting, rounds in runs.items() if is_close(setting)}


def measure(args: argparse.Namespace, model: Path) -> Record:
    runs: Runs = {(name, program, flags): [] for name, program, *rest in args.peer for flags in rest or [""]}
    ours, commits = [], {}
    for index in range(args.rounds):
        ours.append(run_widelane(args, model))
        print(model.name, ours[-1], file=sys.stderr)
        for (name, program, flags), rounds in runs.items():
            rates, commits[name] = run_peer(args, model, program, flags)
            rounds.append(rates)
            print(f"  {name} {flags}: {rates}", file=sys.stderr)
        if index + 1 == args.drop_after:
            runs = contenders(runs)

    record: Record = {"model": model.stem, "depth": args.depth, "rounds": args.rounds, "commits": commits}
    record["bandwidth_share"] = median(rates["bandwidth_share"] for rates in ours)
    for phase in PHASES:
        own = [rates[phase] for rates in ours]
        theirs = {name: [[rates[phase] for rates in runs[key]] for key in runs if key[0] == name] for name in commits}
        ratios = {name: min(median(map(operator.truediv, own, rates)) for rates in theirs[name]) for name in commits}
        peers = {name: max(map(median, theirs[name])) for name in commits}
        record[phase] = {"widelane": median(own), "peers": peers, "ratios": ratios, "ratio": min(ratios.values())}
    return record


def label(record: Record) -> str:
    return f"{record['model']}" + (f", depth {record['depth']}" if record["depth"] else "")


def table(records: list[Record]) -> str:
    commits = {name: commit for record in records for name, commit in record["commits"].items()}
    rows = [
        ["Model", "Phase", "widelane", *commits, "Ratio to the best"],
        ["---", "---", *["---:"] * (len(commits) + 2)],
    ]
    for phase in PHASES:
        for record in records:
            figures = record[phase]
            peers = [f"{figures['peers'][name]:.1f}" if name in figures["peers"] else "" for name in commits]
            rows.append([label(record), phase, f"{figures['widelane']:.1f}", *peers, f"{figures['ratio']:.2f}"])
    builds = ", ".join(f"{name} {commit}" for name, commit in commits.items())
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{records[-1]['host']}; {builds}.\n"


def chart(records: list[Record], path: Path) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, sharey=True, figsize=(9, 1.2 + 0.35 * len(records)), layout="constrained")
    for panel, phase in zip(panels, PHASES, strict=True):
        bars = panel.barh([label(record) for record in records], [record[phase]["ratio"] for record in records])
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=f"{phase}, times the best peer", xmargin=0.15)
    panels[0].invert_yaxis()
    figure.supxlabel(records[-1]["host"], fontsize=8)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--peer", nargs="+", action="append", default=[], metavar="NAME PROGRAM SETTING")
    parser.add_argument("--widelane", default="target/release/widelane")
    for name, default in dict(prompt=512, decode=128, depth=0, threads=2, rounds=5, drop_after=2).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    for name in ("results", "table", "chart"):
        parser.add_argument(f"--{name}", type=Path)
    args = parser.parse_args()
    if args.models and not args.peer:
        parser.error("name at least one --peer")

    records: list[Record] = json.loads(args.results.read_text()) if args.results and args.results.exists() else []
    for model in args.models:
        cpu = output_of([args.widelane, "dispatch-report", "--json"])["host"]["cpu"]
        commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], capture_output=True, text=True).stdout.strip()
        record = measure(args, model) | {"host": f"{cpu}, {args.threads} threads; widelane {commit}"}
        records = [old for old in records if label(old) != label(record)] + [record]
        if args.results:
            args.results.write_text(json.dumps(records, indent=1))
    print(table(records))
    if args.table:
        args.table.write_text(table(records))
    if args.chart:
        chart(records, args.chart)


if __name__ == "__main__":
    main()
