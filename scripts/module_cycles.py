"""Fails if the modules of any crate import each other in a circle. Usage: module_cycles.py [ROOT]

At every level of a crate's tree, the folders, the files and the folder's own `mod.rs` must have an
order in which each uses only earlier ones. A name that is re-exported counts as its definition's,
and unit tests do not count. Cargo itself refuses a cycle between crates.
"""

import graphlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

RustPath = tuple[str, ...]

COMMENT_OR_TEXT = re.compile(r'//[^\n]*|r#".*?"#|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])\'', re.DOTALL)
USE = re.compile(r"(pub(?:\([^)]*\))?\s+)?\buse\s+([^;<]+);")
PATH = re.compile(r"(?<![\w:.])\w+(?:::\w+)+")


@dataclass
class Module:
    # The names that its `use` lines bring in, each with the path that it stands for.
    imports: dict[str, RustPath] = field(default_factory=dict)
    # The paths that its own code depends on.
    uses: list[RustPath] = field(default_factory=list)


def leaves(tree: str) -> Iterator[tuple[str, RustPath]]:
    """The names and paths in the text of a `use`, such as `a::{b, c::d as e}`."""
    prefixes: list[list[str]] = [[]]
    path: list[str] = []
    alias = None
    tokens = iter([*re.findall(r"\w+|[{},*]", tree), ","])
    for token in tokens:
        if token == "as":
            alias = next(tokens)
        elif token == "{":
            prefixes.append(prefixes[-1] + path)
            path = []
        elif token in ",}":
            if path:
                whole = prefixes[-1] + ([] if path == ["self"] else path)
                yield alias or whole[-1], tuple(whole)
            path, alias = [], None
            if token == "}":
                prefixes.pop()
        else:
            path.append(token)


def read_module(file: Path) -> Module:
    text = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", file.read_text())[0]
    text = COMMENT_OR_TEXT.sub("", text)
    code = USE.sub("", text)
    module = Module(uses=[tuple(path.split("::")) for path in PATH.findall(code)])
    for is_public, tree in USE.findall(text):
        for name, path in leaves(tree):
            module.imports[name] = path
            if not is_public or re.search(rf"(?<!mod )\b{re.escape(name)}\b", code):
                module.uses.append(path)
    return module


def read_crate(source: Path) -> dict[RustPath, Module]:
    crate = {}
    for file in source.rglob("*.rs"):
        parts = file.relative_to(source).with_suffix("").parts
        is_root_of_folder = parts[-1] == "mod" or parts in [("lib",), ("main",)]
        if parts[0] != "bin":
            crate[parts[:-1] if is_root_of_folder else parts] = read_module(file)
    return crate


def resolve(crate: dict[RustPath, Module], here: RustPath, path: RustPath) -> RustPath | None:
    """The module that defines what `path` means in `here`, or None if it is another crate."""
    for index, name in enumerate(path):
        if name == "crate":
            here = ()
        elif name == "super":
            here = here[:-1]
        elif (*here, name) in crate:
            here = (*here, name)
        elif crate[here].imports.get(name, (name,))[0] != name:
            return resolve(crate, here, crate[here].imports[name] + path[index + 1 :])
        elif name != "self":
            return here if index > 0 else None
    return here


def cycles(crate: dict[RustPath, Module]) -> Iterator[list[str]]:
    """Each cycle, as a line for each of its arrows."""
    # By folder: each member's arrows to the others, with an example. "" is the folder's mod.rs.
    folders: dict[RustPath, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for user, module in crate.items():
        for path in module.uses:
            used = resolve(crate, user, path)
            names_a_module = used is not None and used[-1:] == path[-1:]
            if used is None or used == user or names_a_module:
                continue
            steps = zip((*user, ""), (*used, ""), strict=False)
            depth, (start, end) = next((i, p) for i, p in enumerate(steps) if p[0] != p[1])
            example = f"{'::'.join(user) or 'crate'} uses {'::'.join(path)}"
            folders[user[:depth]][start][end] = example
    for arrows in folders.values():
        try:
            graphlib.TopologicalSorter(arrows).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            yield [arrows[start][end] for start, end in itertools.pairwise(circle)]


def main(root: Path) -> int:
    sources = sorted(manifest.parent / "src" for manifest in root.glob("*/Cargo.toml"))
    if not sources:
        sys.exit(f"there is no crate in {root}; give the top of the checkout")
    found = [(source, cycle) for source in sources for cycle in cycles(read_crate(source))]
    for source, cycle in found:
        print(f"{source} has a cycle of modules. Move what they share below them all:")
        print(*(f"  {arrow}" for arrow in cycle), sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else ".")))
