"""Trees kept as nested JSON or YAML."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from protect.hierarchy.building import MAX_DEPTH, MAX_NODES, Link, TreeBuilder
from protect.hierarchy.files.cells import read_text
from protect.hierarchy.tree import ROOT, Tree, name_key


class Entry(NamedTuple):
    """An item of a list (with no key) or of a mapping. Scalars stay text, so `no` and `1.10` are names."""

    key: str | None
    value: "str | list[Entry]"
    place: str


def read_nested(path: Path, builder: TreeBuilder) -> None:
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            top = _from_json(json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=str), path.name)
        else:
            top = _from_yaml(yaml.compose(text, yaml.SafeLoader), path.name, iter(range(len(text) + MAX_NODES)))
    except (json.JSONDecodeError, yaml.YAMLError) as error:
        raise ValueError(f"{path} cannot be parsed: {error}") from error
    except RecursionError as error:
        raise ValueError(f"{path} contains itself, or is nested more than {MAX_DEPTH} levels deep.") from error

    entries = top if isinstance(top, list) else [Entry(None, top, path.name)]
    records = [_fields(entry.value) for entry in entries if isinstance(entry.value, list)]
    if records and len(records) == len(entries) and all({"name", "parent"} <= set(record) for record in records):
        builder.add_links(map(_link, records, entries))
    elif _is_parent_map(entries):
        builder.add_links(
            Link(entry.key or "", str(entry.value), entry.key or "", "", entry.place) for entry in entries
        )
    else:
        _add(entries, ROOT, builder)


def _from_json(value: Any, place: str) -> str | list[Entry]:
    if isinstance(value, tuple):
        return [Entry(key, _from_json(item, place), place) for key, item in value]
    if isinstance(value, list):
        return [Entry(None, _from_json(item, place), place) for item in value]
    return "" if value is None else str(value)


def _from_yaml(node: yaml.Node | None, file: str, budget: Iterator[int]) -> str | list[Entry]:
    if next(budget, None) is None:  # aliases can make a short file enormous
        raise ValueError(f"{file} has more than {MAX_NODES:,} nodes.")
    if isinstance(node, yaml.CollectionNode):
        pairs = node.value if isinstance(node, yaml.MappingNode) else [(None, item) for item in node.value]
        return [
            Entry(
                key and str(key.value),
                _from_yaml(item, file, budget),
                f"{file}, line {(key or item).start_mark.line + 1}",
            )
            for key, item in pairs
        ]
    return "" if node is None or node.tag.endswith(":null") else node.value


def _fields(entries: list[Entry]) -> dict[str, Any]:
    return {name_key(entry.key): entry.value for entry in entries if entry.key}


def _link(record: dict[str, Any], entry: Entry) -> Link:
    name = str(record["name"])
    return Link(str(record.get("id", name)), str(record["parent"]), name, str(record.get("text", "")), entry.place)


def _is_parent_map(entries: list[Entry]) -> bool:
    """`{dog: animal, cat: animal}` maps children to parents, where nesting would read it the other way."""
    if not all(entry.key and isinstance(entry.value, str) for entry in entries) or "name" in _fields(entries):
        return False
    values = [name_key(str(entry.value)) for entry in entries if entry.value]
    if values and len(set(values)) == len(values) and not set(values) & set(_fields(entries)):
        raise ValueError(
            f"{entries[0].place}: cannot tell which of {entries[0].key!r} and {entries[0].value!r} is the parent. "
            "Put children in a list: `parent: [child]`."
        )
    return bool(values)


def _add(entries: str | list[Entry], parent: int, builder: TreeBuilder, place: str = "") -> None:
    if isinstance(entries, str):
        if entries.strip():
            builder.add(parent, entries, place=place)
        return
    fields = _fields(entries)
    if isinstance(name := fields.get("name"), str) and name:
        node = builder.add(parent, name, str(fields.get("text") or fields.get("prompt") or ""), entries[0].place)
        if stray := [key for key, value in fields.items() if isinstance(value, list) and value and key != "children"]:
            raise ValueError(
                f"{entries[0].place}: {name!r} has a list under {stray[0]!r}. Children go under `children`."
            )
        _add(fields.get("children", ""), node, builder, entries[0].place)
        return
    for entry in entries:
        node = parent if entry.key is None else builder.add(parent, entry.key, place=entry.place)
        _add(entry.value, node, builder, entry.place)


def to_nested(tree: Tree, own_texts: dict[int, str], node: int = ROOT) -> list[dict[str, Any]]:
    return [
        {"name": tree.names[child]}
        | ({"text": own_texts[child]} if child in own_texts else {})
        | ({"children": to_nested(tree, own_texts, child)} if tree.children_of[child] else {})
        for child in tree.children_of[node]
    ]
