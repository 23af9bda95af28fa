"""A library's public items, read from the rustdoc JSON of its crates."""

import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT_VERSION = 57
LIBRARY = "widelane"

Json = Any


@dataclass(frozen=True)
class Item:
    """An id means something only within its crate's JSON, so the two go together."""

    crate: "Crate"
    id: int

    @property
    def data(self) -> Json:
        return self.crate.index[str(self.id)]

    @property
    def name(self) -> str:
        return str(self.data["name"])

    @property
    def kind(self) -> str:
        return str(next(iter(self.data["inner"])))

    @property
    def inner(self) -> Json:
        return self.data["inner"][self.kind]

    @property
    def is_public(self) -> bool:
        return bool(self.data["visibility"] == "public")

    @property
    def is_non_exhaustive(self) -> bool:
        return "non_exhaustive" in self.data["attrs"]

    def children(self, ids: list[int | None]) -> list["Item"]:
        """Leaves out what is `doc(hidden)`, which rustdoc has stripped."""
        return [Item(self.crate, id) for id in ids if id is not None and str(id) in self.crate.index]


class Crate:
    def __init__(self, path: Path) -> None:
        data = json.loads(path.read_text())
        if data["format_version"] != FORMAT_VERSION:
            raise SystemExit(f"{path} has format {data['format_version']}, and this tool reads {FORMAT_VERSION}")
        self.index: dict[str, Json] = data["index"]
        self.paths: dict[str, Json] = data["paths"]
        self.root = Item(self, data["root"])


class Library:
    """The crate `widelane`, with the crates of the workspace that it re-exports from."""

    def __init__(self, folder: Path) -> None:
        crates = {path.stem: Crate(path) for path in folder.glob(f"{LIBRARY}*.json")}
        self.definitions = {
            (entry["kind"], *entry["path"]): Item(crate, int(id))
            for crate in crates.values()
            for id, entry in crate.paths.items()
            if entry["crate_id"] == 0 and id in crate.index
        }
        self.exports = sorted(self.walk(crates[LIBRARY].root, LIBRARY), key=lambda export: export[0])
        self.names = {item: path for path, item in reversed(self.exports)}

    def find(self, crate: Crate, id: int) -> Item | None:
        """The definition that an id refers to, unless it is hidden or outside the workspace."""
        if crate.index.get(str(id), {}).get("crate_id") == 0:
            return Item(crate, id)
        entry = crate.paths.get(str(id))
        return self.definitions.get((entry["kind"], *entry["path"])) if entry else None

    def walk(self, module: Item, path: str) -> Iterator[tuple[str, Item]]:
        """Every public path under a module, with the item that it names."""
        for child in filter(lambda child: child.is_public, module.children(module.inner["items"])):
            item, name = child, child.name
            if child.kind == "use":
                target = self.find(child.crate, child.inner["id"])
                if target is None:
                    raise SystemExit(f"{path} exports {child.inner['source']}, which is hidden or of another library")
                if child.inner["is_glob"]:
                    yield from self.walk(target, path)
                    continue
                item, name = target, child.inner["name"]
            if item.kind == "module":
                yield from self.walk(item, f"{path}::{name}")
            else:
                yield f"{path}::{name}", item


def document(source: Path) -> Library:
    """Runs rustdoc on a checkout. Its JSON is unstable, so this command alone is allowed unstable flags."""
    target = source / "target/compat"
    flags = "-Zunstable-options --output-format json --document-private-items --cap-lints allow"
    subprocess.run(
        ["cargo", "doc", "--quiet", "--locked", "--workspace", "--lib", "--no-deps", "--target-dir", target],
        cwd=source,
        env=os.environ | {"RUSTC_BOOTSTRAP": "1", "RUSTDOCFLAGS": flags},
        check=True,
    )
    return Library(target / "doc")
