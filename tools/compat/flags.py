"""A command's flags, as its `--help` gives them."""

import itertools
import re
from collections.abc import Iterator

from .facts import Facts

OPTION = re.compile(r" {2,6}(?:(-\w), )?(--[\w-]+)( <[^>]+>)?")
# An entry runs from a line that starts with a flag or an argument, to the next such line.
ENTRY_START = re.compile(r"^(?= {2,6}(?:-\w, )?--\w| {2}[<\[][A-Z])", re.MULTILINE)
COMMAND = re.compile(r"^ {2}([a-z][\w-]*)(?:  |$)", re.MULTILINE)
LISTED_VALUE = re.compile(r"^ *- ([\w-]+)(?::|$)", re.MULTILINE)
# A default that does not have a line to itself is prose, of which only the numbers count.
DEFAULT = re.compile(r"^ *\[default: (\S*)\]$", re.MULTILINE)
NUMBER = re.compile(r"(?<![^ ])\d+(?:\.\d+)?(?![^ ,;])")


def commands(help_text: str) -> list[str]:
    return COMMAND.findall(help_text.partition("Commands:\n")[2].partition("\n\n")[0])


def properties(entry: str) -> Iterator[str]:
    option = OPTION.match(entry)
    yield "takes no value" if option and not option[3] else "takes a value"
    if option and option[1]:
        yield f"short {option[1]}"
    # Some builds wrap the help to the width of a terminal.
    notes = dict(re.findall(r"\[([a-z ]+): ([^\]]*)\]", " ".join(entry.split())))
    values = LISTED_VALUE.findall(entry) + notes.get("possible values", "").replace(",", "").split()
    yield from (f"value {value}" for value in values)
    yield from (f"default {value}" for value in DEFAULT.findall(entry) or NUMBER.findall(notes.get("default", "")))
    if "env" in notes:
        yield f"variable {notes['env'].partition('=')[0]}"


def flags(help_text: str) -> Facts:
    facts: Facts = {"commands": sorted(names)} if (names := commands(help_text)) else {}
    positions = itertools.count(1)
    for entry in ENTRY_START.split(help_text)[1:]:
        option = OPTION.match(entry)
        facts[option[2] if option else f"argument {next(positions)}"] = sorted(properties(entry))
    return facts
