"""Tables of the rounds that compare_speed.py records. No ratio is rounded in widelane's favour."""

import re
from decimal import ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from pathlib import Path
from statistics import median
from typing import TypedDict

PHASES = ("prefill", "decode")
Rates = dict[str, float]


class Round(TypedDict):
    case: str
    conditions: dict[str, str]
    widelane: Rates
    bandwidth_share: float | None
    peers: dict[str, dict[str, Rates]]  # By name, and then by setting.
    commits: dict[str, str]


def two_digits(value: float | Decimal, rounding: str = ROUND_HALF_EVEN) -> Decimal:
    exact = Decimal(str(value))
    return exact.quantize(Decimal(1).scaleb(exact.adjusted() - 1), rounding)


def own_rates(rounds: list[Round], phase: str) -> list[float]:
    return [it["widelane"][phase] for it in rounds]


def peer_rates(rounds: list[Round], phase: str, peer: str) -> list[float]:
    """The rates of the peer's best setting for the phase, among those that ran in every round."""
    settings = rounds[-1]["peers"][peer]
    return max(([it["peers"][peer][setting][phase] for it in rounds] for setting in settings), key=median)


def ratio(rounds: list[Round], phase: str) -> str:
    """The ratio of the medians, or of their printed forms if that is less, and the range of the rounds' own ratios."""
    own = own_rates(rounds, phase)
    best = max((peer_rates(rounds, phase, peer) for peer in rounds[-1]["peers"]), key=median)
    printed = two_digits(median(own)) / two_digits(median(best))
    each = [ours / theirs for ours, theirs in zip(own, best, strict=True)]
    middle = min(two_digits(it, ROUND_FLOOR) for it in (median(own) / median(best), printed))
    return f"{middle:f} ({two_digits(min(each), ROUND_FLOOR):f} to {two_digits(max(each), ROUND_FLOOR):f})"


def markdown(head: list[str], rows: list[list[str]], text_columns: int) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(head) - text_columns)
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, rule, *rows])


def tables(rounds: list[Round]) -> dict[str, str]:
    """`rates` has every figure; `headlines` has the ratios of the models that fit in memory."""
    cases = {it["case"]: [other for other in rounds if other["case"] == it["case"]] for it in rounds}
    peers, conditions = list(rounds[0]["peers"]), rounds[0]["conditions"]
    rates, headlines = [], []
    for label, own in cases.items():
        shares = [it["bandwidth_share"] for it in own if it["bandwidth_share"]]
        for phase in PHASES:
            series = [own_rates(own, phase), *(peer_rates(own, phase, peer) for peer in peers)]
            share = f"{median(shares):.0%}" if shares and phase == "decode" else ""
            rates.append([label, phase, *(f"{two_digits(median(it)):f}" for it in series), ratio(own, phase), share])
        if shares:
            headlines.append([label, *(ratio(own, phase) for phase in PHASES)])
    host = f"{conditions['cpu']}, {conditions['work']}"
    builds = ", ".join(f"{name} {commit}" for name, commit in rounds[0]["commits"].items())
    return {
        "rates": markdown(["File", "Phase", "widelane", *peers, "Times the better peer", "Bandwidth"], rates, 2)
        + f"\n{host}; {min(map(len, cases.values()))} rounds.\nBuilds: {builds}.\n",
        "headlines": markdown(["File", "Reading a prompt", "Decoding"], headlines, 1) + f"\n{host}.\n",
    }


def write_tables(page: Path, by_name: dict[str, str]) -> None:
    """Replaces what lies between `<!-- speed: NAME -->` and `<!-- end -->`."""
    marked = re.compile(r"(<!-- speed: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    text, count = marked.subn(lambda found: f"{found[1]}{by_name[found[2]]}{found[3]}", page.read_text("utf-8"))
    if not count:
        raise SystemExit(f"{page} marks no place for a table")
    page.write_text(text, "utf-8")
