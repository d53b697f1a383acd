"""JSON, JSON Lines and YAML as lists, mappings and text. Scalars stay text, so `no` and `1.10` are names."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from protect.hierarchy.building import MAX_DEPTH
from protect.hierarchy.files.cells import read_lines, read_pieces

MAX_VALUES = 4_000_000
MAX_NESTING = 2 * MAX_DEPTH + 2  # a record and its list of children for each level
JSON_LINES = (".jsonl", ".ndjson")
DOCUMENTS = (".json", ".yaml", ".yml", *JSON_LINES)


def read_document(path: Path) -> Any:
    suffix = path.suffix.lower()
    decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: _mapping(pairs, path), parse_int=str, parse_float=str)
    try:
        if suffix in JSON_LINES:
            return [_json_line(decoder, *numbered, path) for numbered in _filled_lines(path)]
        if suffix == ".json":
            return decoder.decode("".join(_counted(read_pieces(path, by_line=False), path)))
        return _Yaml(path).document()
    except (json.JSONDecodeError, yaml.YAMLError) as error:
        raise ValueError(f"{path} cannot be parsed: {error}") from error
    except RecursionError as error:
        raise too_deep(path) from error


def too_deep(path: Path) -> ValueError:
    return ValueError(f"{path} contains itself, or is nested more than {MAX_DEPTH} levels deep.")


def _check_count(path: Path, values: int) -> None:
    if values > MAX_VALUES:
        raise ValueError(f"{path} has more than {MAX_VALUES:,} values. A CSV file can hold more.")


def _counted(pieces: Iterable[str], path: Path) -> Iterator[str]:
    """JSON's values are counted by their marks, before they take any memory."""
    values = 0
    for piece in pieces:
        values += sum(map(piece.count, ",[{"))
        _check_count(path, values)
        yield piece


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(_counted(read_lines(path), path), 1) if line.strip())


def _json_line(decoder: json.JSONDecoder, number: int, line: str, path: Path) -> Any:
    try:
        return decoder.decode(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path.name}, line {number} cannot be parsed: {error.msg}.") from error


def _mapping(pairs: Iterable[tuple[str, Any]], path: Path) -> dict[str, Any]:
    """Both parsers would keep only the last of a key's values."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            if isinstance(value, str) or isinstance(mapping[key], str):
                raise ValueError(f"{path} gives {key!r} twice, with different values.")
            value = [mapping[key], value]
        mapping[key] = value
    return mapping


class _Yaml:
    """Built from the parser's events, since PyYAML's own nodes take ten times the memory."""

    def __init__(self, path: Path) -> None:
        self._path, self._values = path, 0
        self._events = yaml.parse("".join(read_pieces(path, by_line=False)), yaml.CSafeLoader)
        self._anchors: dict[str | None, tuple[Any, int]] = {}

    def document(self) -> Any:
        starts = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        documents = [self._value(event, 0) for event in starts]
        return documents[0] if len(documents) == 1 else documents

    def _value(self, event: Any, depth: int) -> Any:
        before = self._values
        if depth > MAX_NESTING or (isinstance(event, yaml.AliasEvent) and event.anchor not in self._anchors):
            raise too_deep(self._path)
        # Aliases can make a short file enormous, so each counts as all that it stands for.
        value, size = self._anchors[event.anchor] if isinstance(event, yaml.AliasEvent) else (None, 1)
        self._values += size
        _check_count(self._path, self._values)
        if isinstance(event, yaml.ScalarEvent):
            is_null = event.implicit[0] and event.value in ("", "~", "null", "Null", "NULL")
            value = None if is_null else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._inner_events()]
        elif isinstance(event, yaml.MappingStartEvent):
            value = _mapping((self._pair(key, depth + 1) for key in self._inner_events()), self._path)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _pair(self, key: yaml.Event, depth: int) -> tuple[str, Any]:
        if not isinstance(key, yaml.ScalarEvent):
            raise ValueError(f"{self._path} has a key that is not plain text.")
        return key.value, self._value(next(self._events), depth)

    def _inner_events(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event
