"""Checks src/ for cycles between files, uses of a higher layer, and uses of Burn out of place.

A file uses the file that defines an item which it names. Re-exports are followed, and are no uses
themselves. Methods are not traced, since that would take the compiler's types.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

LIBRARY = Path("src/lib.rs")
COMMAND = Path("src/bin/burn-ccl/main.rs")
ARCHITECTURE = Path("docs/architecture.md")
MAY_USE_BURN = {"train", "registry", "tensor"}

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \b[bc]?r(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])'""",
    re.DOTALL | re.VERBOSE,
)
TEST_ONLY = re.compile(r"#\[cfg\((?:(?:doc)?test|all\((?:[^()]*, )?(?:doc)?test\b.*?\))\)\]")
PATH_ATTRIBUTE = re.compile(r'\bpath = "([^"]+\.rs)"')
MODULE = re.compile(r"((?:#\[[^\]]*\]\s*)*)(?:pub(?:\([^)]*\))? )?\bmod (\w+)\s*([;{])")
USE = re.compile(r"(pub(?:\([^)]*\))? )?\buse ([^;]+);")
DEFINITION = re.compile(
    r"\b(?:struct|enum|union|trait|type|fn|const|static|macro_rules!) (?=(\w+))"
)
INLINE_PATH = re.compile(r"(?<![\w:.])\w+(?:::\w+)+|(?<=\.\.)\w+(?:::\w+)+")

# The segments of a path, such as ("crate", "link", "Link").
Name = tuple[str, ...]
Graph = dict[Path, dict[Path, str]]


@dataclass(eq=False)
class Module:
    file: Path
    parent: "Module | None"
    # A name has several modules where `cfg_attr` chooses among files.
    children: dict[str, list["Module"]] = field(default_factory=dict)
    definitions: set[str] = field(default_factory=set)
    imports: list[tuple[str, Name]] = field(default_factory=list)
    uses: set[Name] = field(default_factory=set)
    reexports: set[Name] = field(default_factory=set)

    def root(self) -> "Module":
        return self.parent.root() if self.parent else self

    def walk(self) -> Iterator["Module"]:
        yield self
        for variants in self.children.values():
            for child in variants:
                yield from child.walk()


def end_of_item(code: str, start: int) -> int:
    """Where the item, statement or field at `start` ends."""
    depth = 0
    for at in range(start, len(code)):
        depth += (code[at] in "([{") - (code[at] in ")]}")
        if depth < 0:
            return at
        if depth == 0 and (code[at] in ";}" or code.startswith(",\n", at)):
            return at + 1
    return len(code)


def read_code(file: Path) -> str:
    """The file without comments, tests and literals, except those of `path` attributes."""

    def blank(match: re.Match[str]) -> str:
        return match[0] if re.fullmatch(r'"[\w/]+\.rs"', match[0]) else " "

    code = COMMENT_OR_LITERAL.sub(blank, file.read_text(encoding="utf-8"))
    while test := TEST_ONLY.search(code):
        code = code[: test.start()] + code[end_of_item(code, test.end()) :]
    return code


def flatten(tree: str) -> Iterator[tuple[str, Name]]:
    """Each name that a use-tree binds, or `*`, with its path."""
    while group := re.search(r"((?:\w+::)*)\{([^{}]*)\}", tree):
        leaves = [group[1] + leaf.strip() for leaf in group[2].split(",") if leaf.strip()]
        tree = tree.replace(group[0], ",".join(leaves), 1)
    for leaf in tree.split(","):
        path, _, alias = leaf.strip().partition(" as ")
        name = tuple(path.removeprefix("::").removesuffix("::self").split("::"))
        yield alias or name[-1], name


def child_files(module: Module, folder: Path, name: str, attributes: str) -> list[Path]:
    named = [module.file.parent / path for path in PATH_ATTRIBUTE.findall(attributes)]
    usual = [folder / f"{name}.rs", folder / name / "mod.rs"]
    return [file for file in dict.fromkeys(named + usual) if file.is_file()]


def parse(file: Path, parent: Module | None, code: str, folder: Path) -> Module:
    """`folder` is where the module's children lie."""
    module = Module(file, parent)
    while declaration := MODULE.search(code):
        attributes, name, opener = declaration.groups()
        end = end_of_item(code, declaration.start(3))
        if opener == "{":
            children = [parse(file, module, code[declaration.end() : end - 1], folder / name)]
        else:
            files = child_files(module, folder, name, attributes)
            children = [parse(it, module, read_code(it), folder / name) for it in files]
        module.children.setdefault(name, []).extend(children)
        code = code[: declaration.start()] + code[end:]

    reexported = []
    for visibility, tree in USE.findall(code):
        bindings = list(flatten(tree))
        module.imports += bindings
        if visibility:
            reexported += bindings
        else:
            module.uses.update(path for _, path in bindings)
    code = USE.sub("", code)
    module.reexports = {path for _, path in reexported}
    module.definitions = set(DEFINITION.findall(code))
    module.uses.update(tuple(path.split("::")) for path in INLINE_PATH.findall(code))
    # A file may also use what it re-exports.
    words = set(re.findall(r"(?<![\w:.])\w+", code))
    module.uses.update(path for bound, path in reexported if bound in words)
    return module


def resolve(
    module: Module, path: Name, seen: frozenset[tuple[Module, str]] = frozenset()
) -> set[Path]:
    """The files that define `path`, as seen from `module`. Empty for a module or another crate."""
    if not path or (module, path[0]) in seen:
        return set()
    first, rest = path[0], path[1:]
    if first in ("crate", "self", "super"):
        start = {"crate": module.root(), "self": module, "super": module.parent}[first]
        return resolve(start, rest, seen) if start else set()
    if rest and first in module.children:
        return {file for child in module.children[first] for file in resolve(child, rest, seen)}

    seen |= {(module, first)}
    targets = [target + rest for bound, target in module.imports if bound == first != "*"]
    # `definitions` holds methods too, which may be named like a child module.
    is_defined_here = first == "*" or first in module.definitions - module.children.keys()
    if not targets and not is_defined_here:
        targets = [target[:-1] + path for bound, target in module.imports if bound == "*"]
    files = {file for target in targets for file in resolve(module, target, seen)}
    return {module.file} if is_defined_here and not files else files


def graph_of(crate: Module) -> Graph:
    """For each file, the files that it uses, each with one name that it takes from there."""
    graph: Graph = {}
    for module in crate.walk():
        edges = graph.setdefault(module.file, {})
        for path in sorted(module.uses):
            for file in sorted(resolve(module, path) - {module.file}):
                edges.setdefault(file, "::".join(path))
    return graph


def cycles(graph: Graph) -> Iterator[str]:
    """Reports a cycle and removes one of its edges, until none is left."""
    graph = {file: dict(edges) for file, edges in graph.items()}
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            files = error.args[1][::-1]
        steps = list(zip(files, files[1:], strict=False))
        yield "a cycle:" + "".join(f"\n  {a} uses {graph[a][b]} of {b}" for a, b in steps)
        user, used = steps[-1]
        del graph[user][used]


def top_module(file: Path) -> str:
    return file.parts[1].removesuffix(".rs")


def read_heights() -> dict[str, int]:
    """The layer of each top-level module, from 1 at the bottom."""
    section = ARCHITECTURE.read_text(encoding="utf-8").split("## Layers")[1]
    lines = section.split("```text\n")[1].split("```")[0].splitlines()
    heights = {}
    for height, line in enumerate(reversed(lines), start=1):
        for name in line.split("  ")[0].split(","):
            heights[name.strip()] = height
    return heights


def upward_uses(graph: Graph) -> Iterator[str]:
    heights = read_heights()
    folders = {top_module(file) for file in graph if len(file.parts) > 2}
    for folder in sorted(folders - heights.keys()):
        yield f"src/{folder} is not among the layers in {ARCHITECTURE}"
    for user, edges in graph.items():
        if user == LIBRARY or top_module(user) in folders - heights.keys():
            continue
        for used, name in edges.items():
            if heights.get(top_module(used), 0) > heights.get(top_module(user), 0):
                yield f"{user} uses {name} of {used}, which is in a higher layer"


def uses_of_burn(library: Module) -> Iterator[str]:
    for module in library.walk():
        crates = {path[0] for path in module.uses | module.reexports}
        burn = sorted(name for name in crates if re.fullmatch(r"burn(_\w+)?", name))
        if burn and top_module(module.file) not in MAY_USE_BURN:
            yield f"{module.file} uses {', '.join(burn)}, outside {', '.join(sorted(MAY_USE_BURN))}"


def main() -> int:
    library, command = (parse(it, None, read_code(it), it.parent) for it in (LIBRARY, COMMAND))
    graph = graph_of(library)
    faults = [
        *cycles(graph),
        *cycles(graph_of(command)),
        *upward_uses(graph),
        *uses_of_burn(library),
    ]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
