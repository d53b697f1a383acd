"""Read and write tree files, choosing the format by the file's suffix and content."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from protect.hierarchy.building import TreeBuilder
from protect.hierarchy.files.cells import is_comment, read_rows, read_text, table_bytes
from protect.hierarchy.files.nested import read_nested, to_nested
from protect.hierarchy.files.tree_tables import read_table, split_path
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import ROOT, Tree

TEXT_SEPARATOR = " | "
TABLES, NESTED = (".csv", ".tsv", ".xlsx"), (".json", ".yaml", ".yml")


def read_tree(path: str | Path, reading: Reading | None = None) -> Tree:
    path, builder = Path(path), TreeBuilder()
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers"):
        raise ValueError(f"Save {path} as .xlsx or .csv: {suffix} files cannot be read.")
    if suffix in NESTED:
        read_nested(path, builder)
    elif suffix in TABLES or _is_table(read_text(path)):
        read_table(read_rows(path), builder)
    else:
        _read_lines(path, builder)
    if builder.is_empty:
        raise ValueError(f"{path} holds no names.")
    return builder.build()


def _is_table(text: str) -> bool:
    lines = [line.strip() for line in text.splitlines() if line.strip() and not is_comment(line)]
    return ">" not in text and any(2 * sum(mark in line for line in lines) > len(lines) for mark in "\t;,")


def _read_lines(path: Path, builder: TreeBuilder) -> None:
    """A path a line, or an outline in which indentation shows the levels."""
    numbered = enumerate(re.sub(r"[^\S\n]", " ", read_text(path).expandtabs()).splitlines(), 1)
    lines = [(number, *line.partition(TEXT_SEPARATOR)[::2]) for number, line in numbered if not is_comment(line)]
    lines = [line for line in lines if line[1].strip()]
    slashes = all(len(split_path(names, slashes=False)) == 1 for _, names, _ in lines)
    is_outline = 2 * sum(len(split_path(names, slashes)) > 1 for _, names, _ in lines) < len(lines)
    open_nodes: list[tuple[int, list[str]]] = []
    for number, names, text in lines:
        indent = len(names) - len(names.lstrip()) if is_outline else 0
        open_nodes = [(depth, above) for depth, above in open_nodes if depth < indent]
        if open_nodes:
            whole = [*open_nodes[-1][1], names.strip().removeprefix("- ")]
        else:
            whole = split_path(names.strip().removeprefix("- "), slashes)
        open_nodes.append((indent, whole))
        builder.add_path(whole, text.strip(), f"{path.name}, line {number}")


def depth_first(tree: Tree) -> list[int]:
    return tree.start.argsort().tolist()[1:]


def _own_texts(tree: Tree) -> dict[int, str]:
    """The prompt texts that say something else than the name."""
    pairs = enumerate(zip(tree.names, tree.texts, strict=True))
    return {node: text for node, (name, text) in pairs if node and text not in (name, name.replace("_", " "))}


def tree_bytes(tree: Tree, suffix: str) -> bytes:
    """The content of a file that reads back as this tree."""
    own_texts = _own_texts(tree)
    listed = [node for node in depth_first(tree) if node in own_texts or not tree.children_of[node]]
    if suffix == ".json":
        return json.dumps(to_nested(tree, own_texts), indent=1, ensure_ascii=False).encode()
    if suffix in NESTED:
        return yaml.safe_dump(to_nested(tree, own_texts), sort_keys=False, allow_unicode=True, encoding="utf-8")
    if suffix in TABLES:
        # Ids, because they hold any name in any place without ambiguity.
        rows = [
            [str(node), str(tree.parents[node] or ""), tree.names[node], own_texts.get(node, "")]
            for node in depth_first(tree)
        ]
        return table_bytes([["id", "parent_id", "name", "text"], *rows], suffix)
    if suffix != ".txt":
        raise ValueError(f"Trees are written as .txt, {', '.join(TABLES + NESTED)}, not as {suffix or 'no suffix'}.")
    marks = ">|" + ("/,;" if tree.is_flat else "")
    for name in tree.names[1:]:
        if any(mark in name for mark in marks) or name.startswith(("# ", "- ")) or name in ("#", "-"):
            raise ValueError(f"The name {name!r} cannot stand in a path. Write the tree as .csv or .json instead.")
    lines = (tree.full_name(node) + (TEXT_SEPARATOR + own_texts[node] if node in own_texts else "") for node in listed)
    return "".join(f"{line}\n" for line in lines).encode()


def draw(tree: Tree, depth: int | None = None) -> Iterator[str]:
    own_texts = _own_texts(tree)

    def lines_under(node: int, indent: str, level: int) -> Iterator[str]:
        children = tree.children_of[node]
        for child in children:
            branch, continuation = ("└── ", "    ") if child == children[-1] else ("├── ", "│   ")
            if node == ROOT:
                branch = continuation = ""
            text = f"  ({own_texts[child]})" if child in own_texts else ""
            is_cut_off = level == depth and tree.children_of[child]
            yield f"{indent}{branch}{tree.names[child]}{text}{' …' if is_cut_off else ''}"
            if not is_cut_off:
                yield from lines_under(child, indent + continuation, level + 1)

    return lines_under(ROOT, "", 1)
