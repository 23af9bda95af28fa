"""A command's flags, as its `--help` gives them."""

import re

from .facts import Facts, add

OPTION = re.compile(r" {2,6}(?:(-\w), )?(--[\w-]+)( <[^>]+>)?")
ARGUMENT = re.compile(r" {2}[<\[][A-Z][^ ]*[>\]]")
COMMAND = re.compile(r" {2}([a-z][\w-]*)(?:  |$)")
# A default that shares a line with the description is only prose, such as "[default: standard input]".
DEFAULT = re.compile(r"^\s*\[default: (.*)\]$")
LISTED_VALUE = re.compile(r"^\s*- ([\w-]+)(?::|$)")


def commands(help_text: str) -> list[str]:
    section = help_text.partition("Commands:\n")[2].partition("\n\n")[0]
    return [found[1] for line in section.splitlines() if (found := COMMAND.match(line))]


def flags(help_text: str) -> Facts:
    facts: Facts = {}
    for command in commands(help_text):
        add(facts, "commands", command)
    name, arguments = None, 0
    for line in help_text.splitlines():
        if option := OPTION.match(line):
            short, name, value = option.groups()
            add(facts, name, "takes a value" if value else "takes no value")
            if short:
                add(facts, name, f"short {short}")
        elif ARGUMENT.match(line):
            arguments += 1
            name = f"argument {arguments}"
            add(facts, name, "takes a value")
        if name is None:
            continue
        values = LISTED_VALUE.findall(line)
        for listed in re.findall(r"\[possible values: ([^\]]*)\]", line):
            values += listed.split(", ")
        for value in values:
            add(facts, name, f"value {value}")
        for variable in re.findall(r"\[env: (\w+)", line):
            add(facts, name, f"variable {variable}")
        for default in DEFAULT.findall(line):
            add(facts, name, f"default {default}")
    return facts
