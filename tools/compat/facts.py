"""What a program was seen to do, as names and values, and whether a later program still does it."""

import json
from collections.abc import Iterator
from typing import Any

# Each name has its distinct values, sorted. The names of JSON fields start with a dot, as in `.choices[].index`.
Facts = dict[str, list[str]]

TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}


def add(facts: Facts, name: str, value: object) -> None:
    facts[name] = sorted({*facts.get(name, []), str(value)})


def add_json(facts: Facts, value: Any, exact: list[str], path: str = "") -> None:
    """Adds the type of every field, and the values of those whose last name is in `exact`."""
    if path.rpartition(".")[2] in exact:
        add(facts, f"{path} =", json.dumps(value, sort_keys=True))
        return
    add(facts, path or ".", TYPES.get(type(value), "null"))
    if isinstance(value, dict):
        for key, child in value.items():
            add_json(facts, child, exact, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            add_json(facts, child, exact, f"{path or '.'}[]")


def holds(name: str, then: set[str], now: set[str]) -> bool:
    """A value must be the same. A field may have no new type, and a list of choices may only grow.

    A field that was only ever null tells nothing of its type, so it just has to be there.
    """
    if then == {"null"}:
        return True
    if name.endswith("="):
        return now == then
    if not name.startswith("."):
        return now >= then
    return now <= then | ({"integer"} if "number" in then else set())


def differences(then: Facts, now: Facts) -> Iterator[str]:
    """What a client of the release would miss. Anything new is allowed."""
    for name, values in then.items():
        if name not in now:
            yield f"`{name.removesuffix(' =')}` is gone"
        elif not holds(name, set(values), set(now[name])):
            yield f"`{name.removesuffix(' =')}` was {', '.join(values)}, and is now {', '.join(now[name])}"
