"""Writes Rust that compiles only while a library has every public item that it has today.

The macros that it uses are in tests/compat/main.rs.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from .rustdoc import Item, Json, Library
from .syntax import Syntax, listed

# Stable Rust cannot name these.
UNSTABLE_TRAITS = {"Freeze", "StructuralPartialEq", "UnsafeUnpin"}
NO_GENERICS: Json = {"params": [], "where_predicates": []}


def in_order(parameters: list[str]) -> list[str]:
    return sorted(parameters, key=lambda parameter: not parameter.startswith("'"))


def check(parameters: list[str], statements: str) -> str:
    return f"check!([{', '.join(in_order(parameters))}] {statements});"


def fields_of(item: Item) -> tuple[list[Item], bool]:
    """The public fields of a struct or a variant, and whether a user may count on there being no others."""
    kind = item.inner["kind"]
    if isinstance(kind, str):
        return [], not item.is_non_exhaustive
    [layout] = kind.values()
    ids, has_hidden = (layout, False) if "tuple" in kind else (layout["fields"], layout["has_stripped_fields"])
    fields = [field for field in item.children(ids) if field.is_public or item.kind == "variant"]
    return fields, len(fields) == len(ids) and not has_hidden and not item.is_non_exhaustive


def own_impls(item: Item) -> list[Item]:
    """Leaves out the impls that every type has, and the auto traits that this one lacks."""
    impls = item.children(item.inner["impls"])
    return [impl for impl in impls if not impl.inner["blanket_impl"] and not impl.inner["is_negative"]]


def public_members(impl: Item) -> list[Item]:
    return [member for member in impl.children(impl.inner["items"]) if member.is_public]


class ApiTest:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.followed: set[Item] = set()

    def text(self, version: str) -> str:
        """One block, with a paragraph for each public path."""
        paragraphs = ["\n".join(self.export(path, item)) for path, item in self.library.exports]
        heading = f"// The public interface of {version}, from tools/record_release.py. Do not edit it."
        return heading + "\n{\n" + "\n\n".join(paragraphs) + "\n}\n"

    def syntax(self, item: Item, self_type: str = "Self") -> Syntax:
        return Syntax(self.library, item.crate, self_type)

    def export(self, path: str, item: Item) -> Iterator[str]:
        if item.kind in ("function", "constant"):
            yield from self.value(path, item, self.syntax(item), [])
            return
        syntax, generics = self.syntax(item), item.inner.get("generics", NO_GENERICS)
        parameters = syntax.parameters(generics)
        own_type = path + listed([parameter["name"] for parameter in generics["params"]])
        match item.kind:
            case "type_alias":
                yield check(parameters, f"exactly!(any::<{own_type}>(), {syntax.type(item.inner['type'])})")
            case "trait":
                yield from self.trait(own_type, item, parameters)
            case "struct" | "enum":
                shape = self.struct if item.kind == "struct" else self.enum
                yield from shape(path, own_type, item, parameters)
                yield from self.trait_impls(own_impls(item))
                for impl in filter(lambda impl: not impl.inner["trait"], own_impls(item)):
                    of_impl = self.syntax(impl, syntax.type(impl.inner["for"]))
                    for member in public_members(impl):
                        name = f"<{of_impl.self_type}>::{member.name}"
                        yield from self.value(name, member, of_impl, syntax.parameters(impl.inner["generics"]))
            case kind:
                raise SystemExit(f"tools/compat/api.py cannot yet record {path}, which is a {kind}")

    def value(self, path: str, item: Item, syntax: Syntax, outer: list[str]) -> Iterator[str]:
        """A constant or a function, free or of a type."""
        if item.kind != "function":
            declared = item.inner["type"]
            yield check(outer, f"exactly!(const {{ {path} }}, {syntax.type(declared)})")
            yield from self.follow(path, declared, syntax, outer)
            return
        signature, header = item.inner["sig"], item.inner["header"]
        if header["is_async"] or header["is_unsafe"]:
            raise SystemExit(f"tools/compat/api.py cannot yet record {path}, which is async or unsafe")
        parameters = outer + syntax.parameters(item.inner["generics"])
        of_inputs, of_output = replace(syntax, impl_parameters=parameters), syntax
        inputs = [of_inputs.type(node) for _, node in signature["inputs"]]
        # A method's result borrows from `self`. A function pointer has no such rule, so the lifetime gets a name.
        if inputs and signature["inputs"][0][0] == "self" and re.match(r"&(?!')", inputs[0]):
            of_output = replace(syntax, elided="'this", unnameable=[])
            if "'this" in of_output.type(signature["output"]) or of_output.unnameable:
                inputs[0] = f"&'this {inputs[0][1:]}"
                parameters.append("'this")
        output = of_output.type(signature["output"])

        is_opaque = "impl " in output
        if not is_opaque:
            yield f"signature!([{', '.join(in_order(parameters))}] {path} => fn({', '.join(inputs)}) -> {output});"
        if is_opaque or header["is_const"]:
            # Only a function that passes the call on can state these two things.
            names = [f"a{index}" for index in range(len(inputs))]
            declared = ", ".join(map(": ".join, zip(names, inputs, strict=True)))
            start = f"{'const ' * header['is_const']}fn call{listed(in_order(parameters))}({declared})"
            yield check([], f"{start} -> {output} {{ {path}({', '.join(names)}) }}")
        call = f"{path}({', '.join(f'any::<{text}>()' for text in inputs)})"
        yield from self.follow(call, signature["output"], syntax, parameters)

    def struct(self, path: str, own_type: str, item: Item, parameters: list[str]) -> Iterator[str]:
        fields, is_exhaustive = fields_of(item)
        yield check(parameters, f"let {self.pattern(path, item, fields, is_exhaustive)} = any::<{own_type}>()")
        for field in fields:
            yield from self.field(f"any::<{own_type}>().{field.name}", field, parameters)

    def field(self, expression: str, field: Item, parameters: list[str]) -> Iterator[str]:
        syntax = self.syntax(field)
        yield check(parameters, f"exactly!({expression}, {syntax.type(field.inner)})")
        yield from self.follow(expression, field.inner, syntax, parameters)

    @staticmethod
    def pattern(path: str, item: Item, fields: list[Item], is_exhaustive: bool) -> str:
        """With no `..`, it stops compiling when a field is added or the type becomes `non_exhaustive`."""
        kind = item.inner["kind"]
        if is_exhaustive and isinstance(kind, str):
            return path
        if is_exhaustive and "tuple" in kind:
            return f"{path}({', '.join('_' for _ in fields)})"
        return f"{path} {{ {', '.join([f'{field.name}: _' for field in fields] if is_exhaustive else ['..'])} }}"

    def enum(self, path: str, own_type: str, item: Item, parameters: list[str]) -> Iterator[str]:
        variants = item.children(item.inner["variants"])
        patterns = [self.pattern(f"{path}::{variant.name}", variant, *fields_of(variant)) for variant in variants]
        is_open = item.is_non_exhaustive or item.inner["has_stripped_variants"]
        yield check(parameters, f"match any::<{own_type}>() {{ {' | '.join(patterns + ['_'] * is_open)} => () }}")
        for variant in variants:
            for field in fields_of(variant)[0]:
                yield from self.field(f"field_of!({own_type}, {path}::{variant.name}, {field.name})", field, parameters)
        if all(variant.inner["kind"] == "plain" and not variant.is_non_exhaustive for variant in variants):
            numbers, number = [], -1
            for variant in variants:
                stated = variant.inner["discriminant"]
                number = int(stated["value"]) if stated else number + 1
                numbers.append(f"{variant.name} = {number}")
            yield f"discriminants!({path}: {', '.join(numbers)});"

    def trait(self, own_trait: str, item: Item, parameters: list[str]) -> Iterator[str]:
        """Its members as a caller sees them, an impl with only those that are required, and the library's impls."""
        members = item.children(item.inner["items"])
        syntax, outer = self.syntax(item, "This"), [*parameters, f"This: {own_trait}"]
        for member in members:
            yield from self.value(f"<This as {own_trait}>::{member.name}", member, syntax, outer)
        required = " ".join(self.stub(member) for member in members if not member.inner.get("has_body"))
        yield check([], f"struct Mine; impl{listed(parameters)} {own_trait} for Mine {{ {required} }}")
        if item.inner["is_dyn_compatible"]:
            yield check(parameters, f"any::<&dyn {own_trait}>()")
        yield from self.trait_impls(item.children(item.inner["implementations"]))

    def stub(self, member: Item) -> str:
        syntax = self.syntax(member)
        if member.kind == "assoc_const":
            return f"const {member.name}: {syntax.type(member.inner['type'])} = unreachable!();"
        signature, parameters = member.inner["sig"], listed(syntax.parameters(member.inner["generics"]))
        inputs = [f"{name if name == 'self' else '_'}: {syntax.type(node)}" for name, node in signature["inputs"]]
        return f"fn {member.name}{parameters}({', '.join(inputs)}) -> {syntax.type(signature['output'])} {{ any() }}"

    def bound(self, impl: Item, syntax: Syntax) -> str | None:
        """The trait of an impl with its associated types, if a user can name them."""
        trait = impl.inner["trait"]
        if not trait or trait["path"] in UNSTABLE_TRAITS:
            return None
        text = syntax.path(trait)
        for member in impl.children(impl.inner["items"]):
            if member.kind == "assoc_type":
                binding = f"{member.name} = {syntax.type(member.inner['type'])}>"
                text = f"{text[:-1]}, {binding}" if text.endswith(">") else f"{text}<{binding}"
        return None if syntax.unnameable else text

    def trait_impls(self, impls: list[Item]) -> Iterator[str]:
        """A line for each type and set of generic parameters."""
        grouped: dict[tuple[str, str], list[str]] = {}
        for impl in filter(lambda impl: impl.inner["trait"], impls):
            syntax = replace(self.syntax(impl), elided="'any")
            syntax.self_type = syntax.type(impl.inner["for"])
            if bound := self.bound(impl, syntax):
                declared = ["'any"] * ("'any" in syntax.self_type + bound) + syntax.parameters(impl.inner["generics"])
                grouped.setdefault((", ".join(in_order(declared)), syntax.self_type), []).append(bound)
        for (parameters, own_type), bounds in sorted(grouped.items()):
            yield f"implements!([{parameters}] {own_type}: {' + '.join(sorted(bounds))});"

    def follow(self, expression: str, node: Json, syntax: Syntax, parameters: list[str]) -> Iterator[str]:
        """Checks the types within `node` that users can hold but not name, by inferring them from `expression`."""
        scout = replace(syntax, unnameable=[], erases_lifetimes=True)
        scout.type(node)
        for item in [item for item in scout.unnameable if item not in self.followed]:
            self.followed.add(item)
            held = f"within!({expression}, It, {replace(scout, unnameable=[], stand_ins={item: 'It'}).type(node)})"
            for field in fields_of(item)[0] if item.kind == "struct" else []:
                yield from self.field(f"{held}.{field.name}", field, parameters)
            for impl in own_impls(item):
                of_bound = replace(self.syntax(impl, "It"), erases_lifetimes=True)
                bound = self.bound(impl, of_bound)
                if bound and (impl.inner["is_synthetic"] or not impl.inner["generics"]["params"]):
                    yield check(parameters, f"fn has<It: {bound}>(_: It) {{}} has({held})")
                for method in public_members(impl):
                    yield from self.method_of_unnameable(held, method, parameters)

    def method_of_unnameable(self, held: str, method: Item, parameters: list[str]) -> Iterator[str]:
        """With no path to the type, a user can reach only the functions that take `self`."""
        inputs = method.inner["sig"]["inputs"] if method.kind == "function" else []
        if not inputs or inputs[0][0] != "self":
            return
        syntax = replace(self.syntax(method, "_"), erases_lifetimes=True)
        parameters = parameters + syntax.parameters(method.inner["generics"])
        arguments = [f"any::<{replace(syntax, impl_parameters=parameters).type(node)}>()" for _, node in inputs[1:]]
        call, output = f"{held}.{method.name}({', '.join(arguments)})", method.inner["sig"]["output"]
        yield check(parameters, call if "impl " in syntax.type(output) else f"exactly!({call}, {syntax.type(output)})")
        yield from self.follow(call, output, syntax, parameters)
