"""Write a tree as a file's content, or draw it."""

import json
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from protect.hierarchy.files.cells import read_rows, table_bytes
from protect.hierarchy.files.lines import TEXT_SEPARATOR
from protect.hierarchy.files.sources import TABLES
from protect.hierarchy.files.trees import read_tree
from protect.hierarchy.tree import ROOT, Tree

HEADER = ("id", "parent_id", "name", "text")
NESTED = (".json", ".yaml", ".yml")


def depth_first(tree: Tree) -> list[int]:
    return tree.start.argsort().tolist()[1:]


def _own_texts(tree: Tree) -> dict[int, str]:
    """The prompt texts that say something else than the name."""
    pairs = enumerate(zip(tree.names, tree.texts, strict=True))
    return {node: text for node, (name, text) in pairs if node and text not in (name, name.replace("_", " "))}


def tree_bytes(tree: Tree, suffix: str) -> bytes:
    """The content of a file that reads back as this tree."""
    own_texts = _own_texts(tree)
    if suffix == ".json":
        return json.dumps(_to_nested(tree, own_texts), indent=1, ensure_ascii=False).encode()
    if suffix in NESTED:
        return yaml.safe_dump(_to_nested(tree, own_texts), sort_keys=False, allow_unicode=True, encoding="utf-8")
    if suffix in TABLES:
        # Ids, because they hold any name in any place without ambiguity.
        rows = [
            [str(node), str(tree.parents[node] or ""), tree.names[node], own_texts.get(node, "")]
            for node in depth_first(tree)
        ]
        return table_bytes([HEADER, *rows], suffix)
    if suffix != ".txt":
        raise ValueError(f"Trees are written as .txt, {', '.join(TABLES + NESTED)}, not as {suffix or 'no suffix'}.")
    content = _to_paths(tree)
    if not _reads_back(content, tree):
        raise ValueError("Some of the names would be misread in a list of paths. Write the tree as .csv or .json.")
    return content


def _to_paths(tree: Tree) -> bytes:
    own_texts = _own_texts(tree)
    listed = [node for node in depth_first(tree) if node in own_texts or not tree.children_of[node]]
    lines = (tree.full_name(node) + (TEXT_SEPARATOR + own_texts[node] if node in own_texts else "") for node in listed)
    return "".join(f"{line}\n" for line in lines).encode()


def _reads_back(paths: bytes, tree: Tree) -> bool:
    with TemporaryDirectory() as folder:
        file = Path(folder, "tree.txt")
        file.write_bytes(paths)
        try:
            again = read_tree(file)
        except ValueError:
            return False
    pairs = zip_longest(depth_first(tree), depth_first(again), fillvalue=ROOT)
    return all(tree.path(node) == again.path(twin) for node, twin in pairs)


def _to_nested(tree: Tree, own_texts: dict[int, str], node: int = ROOT) -> list[dict[str, Any]]:
    return [
        {"name": tree.names[child]}
        | ({"text": own_texts[child]} if child in own_texts else {})
        | ({"children": _to_nested(tree, own_texts, child)} if tree.children_of[child] else {})
        for child in tree.children_of[node]
    ]


def is_written_tree(path: Path) -> bool:
    """Whether a file has the very form that `tree_bytes` gives, so that it holds nothing but a tree."""
    suffix = path.suffix.lower()
    try:
        if suffix in TABLES:
            return read_rows(path, at_most=1)[0].cells == HEADER
        return tree_bytes(read_tree(path), suffix) == path.read_bytes()
    except ValueError:
        return False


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
