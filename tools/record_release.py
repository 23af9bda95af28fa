#!/usr/bin/env python3
"""Records a release in tests/compat/VERSION, for later builds to be checked against. See docs/compatibility.md."""

import argparse
import json
import shutil
from pathlib import Path

from compat import cases, stored, timings
from compat.api import ApiTest
from compat.facts import Facts
from compat.observe import Case, Observer
from compat.program import RECORDS, in_scratch_folder
from compat.rustdoc import document


def as_json(observed: list[tuple[Case, Facts]]) -> str:
    """A line for each case and each fact, so that two records can be compared by eye."""
    entries = []
    for case, facts in observed:
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(values)}" for name, values in facts.items())
        entries.append(f'{{"case": {json.dumps(case)}, "facts": {{\n{lines}\n}}}}')
    return "[\n" + ",\n".join(entries) + "\n]\n"


def add_to_the_rust_test(version: str) -> None:
    test, opening, line = RECORDS / "main.rs", "\nreleases! {\n", f'    "{version}",\n'
    if line not in test.read_text():
        test.write_text(test.read_text().replace(opening, opening + line))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a checkout of the release")
    parser.add_argument("binary", type=Path, help="the program, built from it for x86-64 Linux")
    parser.add_argument("--replace", action="store_true", help="record again a version that is already there")
    args = parser.parse_args()

    with in_scratch_folder(args.binary) as first, in_scratch_folder(args.binary) as second:
        version = first.output("--version").split()[1]
        if (RECORDS / version).exists() and not args.replace:
            parser.error(f"{version} is already recorded; raise the version, or give --replace")
        # The record takes its place only once it is whole.
        release = first.folder / "record"
        release.mkdir()
        (release / "api.rs").write_text(ApiTest(document(args.source.resolve())).text(version))
        stored.record(first, args.source, release)
        timings.record(first, release)

        # The cases run where only the record's files are, as they will in the check.
        stored.restore(second, release)
        for name, group in cases.groups(second).items():
            with Observer(second) as observer:
                (release / f"{name}.json").write_text(as_json([(case, observer.observe(case)) for case in group]))
        shutil.rmtree(RECORDS / version, ignore_errors=True)
        shutil.move(release, RECORDS / version)
    add_to_the_rust_test(version)
    print(f"recorded {RECORDS / version}")


if __name__ == "__main__":
    main()
