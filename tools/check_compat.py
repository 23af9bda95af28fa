#!/usr/bin/env python3
"""Checks that a binary still does all that each release in tests/compat was recorded doing.

`cargo test --test compat` checks the library. See docs/compatibility.md.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from compat import stored, timings
from compat.facts import Facts, differences
from compat.observe import Case, Observer
from compat.program import RECORDS, Broken, in_scratch_folder


def faults_of(observer: Observer, case: Case, recorded: Facts) -> list[str]:
    try:
        return list(differences(recorded, observer.observe(case)))
    except (Broken, OSError, ValueError) as error:
        return [str(error)]


def check(binary: Path, release: Path, emulate: bool) -> Iterator[tuple[str, list[str]]]:
    """The name and the faults of each case."""
    with in_scratch_folder(binary) as program:
        stored.restore(program, release)
        for group in sorted(release.glob("*.json")):
            with Observer(program) as observer:
                for entry in json.loads(group.read_text()):
                    case = entry["case"]
                    name = f"{group.stem}: {next(iter(case.values()))} {json.dumps(case.get('body', ''))[:200]}"
                    yield name.removesuffix(' ""'), faults_of(observer, case, entry["facts"])
        if emulate:
            yield "kernel timings", timings.faults(program, release)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--no-emulator", action="store_true", help="leave out the kernel timings, which need Bochs")
    args = parser.parse_args()
    passed = failed = 0
    for release in sorted(path for path in RECORDS.iterdir() if path.is_dir()):
        for name, faults in check(args.binary, release, not args.no_emulator):
            passed, failed = passed + (not faults), failed + bool(faults)
            if faults:
                print(f"FAILED {release.name} {name}", *faults, sep="\n    ", flush=True)
    print(f"compatibility: {passed} passed, {failed} failed")
    sys.exit(failed > 0 or passed == 0)


if __name__ == "__main__":
    main()
