"""Turns rustdoc's types back into Rust, as a user of the library would write them."""

from dataclasses import dataclass, field

from .rustdoc import Crate, Item, Json, Library

# Crates that users reach through another.
FACADES = {"core": "std", "alloc": "std", "serde_core": "serde", "clap_builder": "clap"}
PRELUDE = set(
    "AsRef Box Clone Copy Default Drop Eq ExactSizeIterator Fn FnMut FnOnce From FromIterator Into IntoIterator "
    "Iterator Option Ord PartialEq PartialOrd Result Send Sized String Sync TryFrom Unpin Vec".split()
)


def listed(parts: list[str], brackets: str = "<>") -> str:
    return brackets[0] + ", ".join(parts) + brackets[1] if parts else ""


def foreign_path(definition: list[str]) -> str:
    """rustdoc gives the private module that defines an item. std exports it one module down, and others at the top."""
    crate, name = FACADES.get(definition[0], definition[0]), definition[-1]
    if crate != "std":
        return f"{crate}::{name}"
    return name if name in PRELUDE else f"std::{definition[1]}::{name}"


@dataclass
class Syntax:
    library: Library
    crate: Crate
    self_type: str = "Self"
    # What to write for a lifetime that the source leaves out.
    elided: str | None = None
    # Whether to leave every lifetime for the compiler to infer.
    erases_lifetimes: bool = False
    # If this is a list, each `impl Trait` becomes a named parameter, which is added to it.
    impl_parameters: list[str] | None = None
    # The types met so far that have no public path. Each is written as `_`, unless it has a stand-in.
    unnameable: list[Item] = field(default_factory=list)
    stand_ins: dict[Item, str] = field(default_factory=dict)

    def lifetime(self, name: str | None) -> str:
        if self.erases_lifetimes and name != "'static":
            return "'_"
        return (self.elided or "'_") if name in (None, "'_") else str(name)

    def type(self, node: Json) -> str:
        if node is None:
            return "()"
        [(kind, inner)] = node.items()
        match kind:
            case "primitive":
                return "!" if inner == "never" else str(inner)
            case "generic":
                return self.self_type if inner == "Self" else str(inner)
            case "resolved_path":
                return self.path(inner)
            case "borrowed_ref":
                lifetime = self.lifetime(inner["lifetime"])
                prefix = ("" if lifetime == "'_" else f"{lifetime} ") + ("mut " if inner["is_mutable"] else "")
                return f"&{prefix}{self.type(inner['type'])}"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "tuple":
                return "(" + ", ".join(map(self.type, inner)) + ("," if len(inner) == 1 else "") + ")"
            case "dyn_trait":
                bounds = [self.path(bound["trait"]) for bound in inner["traits"]]
                return f"(dyn {' + '.join(bounds + [self.lifetime(inner['lifetime'])] * bool(inner['lifetime']))})"
            case "function_pointer":
                inputs = ", ".join(self.type(argument) for _, argument in inner["sig"]["inputs"])
                return f"fn({inputs}) -> {self.type(inner['sig']['output'])}"
            case "impl_trait" if self.impl_parameters is None:
                return f"impl {self.bounds(inner)}"
            case "impl_trait" if self.impl_parameters is not None:
                bounds_text = self.bounds(inner)
                name = f"Impl{len(self.impl_parameters)}"
                self.impl_parameters.append(f"{name}: {bounds_text}")
                return name
        raise SystemExit(f"tools/compat/syntax.py cannot yet write this type: {node}")

    def path(self, node: Json) -> str:
        item = self.library.find(self.crate, node["id"])
        if item is None:
            return foreign_path(self.crate.paths[str(node["id"])]["path"]) + self.arguments(node["args"])
        if item in self.library.names:
            return self.library.names[item] + self.arguments(node["args"])
        self.unnameable.append(item)
        return self.stand_ins.get(item, "_")

    def arguments(self, node: Json) -> str:
        if node is None:
            return ""
        if call := node.get("parenthesized"):
            # A closure's lifetimes are its own, and not those of the function that takes it.
            own = Syntax(self.library, self.crate, self.self_type, unnameable=self.unnameable, stand_ins=self.stand_ins)
            output = f" -> {own.type(call['output'])}" if call["output"] else ""
            return f"({', '.join(map(own.type, call['inputs']))}){output}"
        parts = [
            self.lifetime(argument["lifetime"]) if "lifetime" in argument else self.type(argument["type"])
            for argument in node["angle_bracketed"]["args"]
        ]
        for constraint in node["angle_bracketed"]["constraints"]:
            name, binding = constraint["name"], constraint["binding"]
            if "equality" in binding:
                parts.append(f"{name} = {self.type(binding['equality']['type'])}")
            else:
                parts.append(f"{name}: {self.bounds(binding['constraint'])}")
        return listed(parts)

    def bounds(self, nodes: Json) -> str:
        parts = []
        for node in nodes:
            if bound := node.get("trait_bound"):
                binder = listed([parameter["name"] for parameter in bound["generic_params"]])
                prefix = (f"for{binder} " if binder else "") + ("?" if bound["modifier"] == "maybe" else "")
                parts.append(prefix + self.path(bound["trait"]))
            elif "outlives" in node:
                parts.append(self.lifetime(node["outlives"]))
        return " + ".join(parts)

    def parameters(self, generics: Json) -> list[str]:
        """The declarations of generic parameters, with any `where` clause folded into them."""
        declared = {}
        for parameter in generics["params"]:
            if lifetime := parameter["kind"].get("lifetime"):
                declared[parameter["name"]] = lifetime["outlives"]
            elif not parameter["kind"]["type"]["is_synthetic"]:
                declared[parameter["name"]] = [self.bounds(parameter["kind"]["type"]["bounds"])]
        for predicate in generics["where_predicates"]:
            bound = predicate["bound_predicate"]
            declared[bound["type"]["generic"]].append(self.bounds(bound["bounds"]))
        return [f"{name}: {' + '.join(filter(None, bounds))}".removesuffix(": ") for name, bounds in declared.items()]
