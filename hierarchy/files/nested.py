"""Flatten a JSON or YAML document into records, telling keys that are names from keys that are fields."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from protect.hierarchy.files.cells import check_shape, column_key, tidy_rows
from protect.hierarchy.files.documents import MAX_NESTING, read_document, too_deep
from protect.hierarchy.files.records import INNER, ITEM_END, Field, Records, find_header, records_of
from protect.hierarchy.files.vocabulary import CHILDREN
from protect.hierarchy.reading import Reading

KEY = "(key)"  # the field of a name or id that stands as a mapping's key, or bare in a list
LISTED = "(children)"  # the field of the bare names or ids under a record
WRAPPER = re.compile(r"categories|children|classes|classnames|data|id2label|items|labels|names|nodes|results|taxa")
TELLING_FIELD = re.compile(r"id|name|labelname|label|title|text|prompt|version|description")


def read_nested(path: Path, reading: Reading) -> Records:
    whole = read_document(path)
    document = _unwrapped(whole, reading)
    flattener = _Flattener(path, document, reading)
    if isinstance(document, list) and document and all(_is_row(item) for item in document):
        rows = tidy_rows(path, ((number, list(map(_text, item))) for number, item in enumerate(document, 1)))
        return Records(path, records_of(rows, find_header(rows, reading.fields)).fields)
    if isinstance(document, dict) and any(document.values()) and not flattener.is_record(document):
        if all(map(_is_scalar, document.values())):
            return _keyed_rows(path, {key: [value] for key, value in document.items()})
        widths = {len(value) if _is_row(value) else 0 for value in document.values()}
        if all(map(str.isdigit, document)) and len(widths) == 1 and 0 not in widths:
            return _keyed_rows(path, document)
    records = flattener.records()
    if reading.children and document is whole and not flattener.has_children:
        raise records.unclear(f"there is no field {reading.children!r}")
    return records


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict)


def _is_row(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_scalar, value))


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "".join((_text(item) if _is_scalar(item) else INNER) + ITEM_END for item in value)
    if isinstance(value, dict):
        return INNER if value else ""
    return "" if value is None else str(value).strip()


def _keyed_rows(path: Path, rows: dict[str, list[Any]]) -> Records:
    columns = [list(rows), *([_text(value) for value in column] for column in zip(*rows.values(), strict=True))]
    check_shape(path, len(rows), len(columns))
    return Records(path, [Field(number, "", values) for number, values in enumerate(columns, 1)])


def _unwrapped(document: Any, reading: Reading) -> Any:
    """The content of `{"version": 2, "categories": [...]}`. A node that has a name is no wrapper."""
    if not isinstance(document, dict):
        return document
    scalars = {column_key(key) for key, value in document.items() if value and _is_scalar(value)}
    inner = {column_key(key): value for key, value in document.items() if value and not _is_scalar(value)}
    if column_key(reading.name or "name") in scalars or any(key.endswith("name") for key in scalars):
        return document
    if reading.children:
        return inner.get(column_key(reading.children), document)
    return next(iter(inner.values())) if len(inner) == 1 and WRAPPER.fullmatch(next(iter(inner))) else document


class _Flattener:
    def __init__(self, path: Path, document: Any, reading: Reading) -> None:
        self._path, self._document = path, document
        self._children = re.compile(column_key(reading.children)) if reading.children else CHILDREN
        # A key that holds a single value in most mappings is a field, whatever it is called.
        mappings = list(self._mappings(document, 0))
        uses = Counter(key for mapping in mappings for key, value in mapping.items() if value and _is_scalar(value))
        self._field_keys = {key for key, count in uses.items() if count > 1 and 2 * count > len(mappings)}
        self._named = {column_key(field) for field in reading.fields if not field.isdigit()}
        self.has_children = False
        self._rows: list[dict[str, Any]] = []
        self._nesting: list[int | None] = []

    def _mappings(self, value: Any, depth: int) -> Iterator[dict[str, Any]]:
        if depth > MAX_NESTING:
            raise too_deep(self._path)
        if isinstance(value, dict):
            yield value
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            if not _is_scalar(item):
                yield from self._mappings(item, depth + 1)

    def is_record(self, value: Any) -> bool:
        if not isinstance(value, dict):
            return False
        keys = [key for key, item in value.items() if item and _is_scalar(item)]
        is_telling = any(TELLING_FIELD.fullmatch(key) or key in self._named for key in map(column_key, keys))
        return is_telling or not self._field_keys.isdisjoint(keys)

    def records(self) -> Records:
        self._add(self._document, None)
        if self._is_adjacency():
            self._list_children()
        headings: dict[str, str] = {}
        for row in self._rows:
            for key in row:
                headings.setdefault(key.casefold(), key)
        check_shape(self._path, len(self._rows), len(headings))
        columns = {key: [""] * len(self._rows) for key in headings}
        for index, row in enumerate(self._rows):
            for key, value in row.items():
                columns[key.casefold()][index] = _text(value)
        fields = [Field(number, headings[key], columns[key]) for number, key in enumerate(headings, 1)]
        is_nested = any(above is not None for above in self._nesting)
        return Records(self._path, fields, nesting=self._nesting if is_nested else ())

    def _add(self, value: Any, above: int | None) -> None:
        if isinstance(value, list):
            for item in value:
                self._add(item, above)
        elif self.is_record(value):
            self._add_record(value, above)
        elif isinstance(value, dict):
            for key, item in value.items():
                if self.is_record(item):
                    self._add_record({KEY: key} | item, above)
                else:
                    self._add(item, self._add_row({KEY: key}, above))
        elif _text(value):
            self._add_row({KEY: value}, above)

    def _add_record(self, record: dict[str, Any], above: int | None) -> None:
        keys = [key for key in record if self._children.fullmatch(column_key(key))]
        self.has_children |= bool(keys)
        row = {key: value for key, value in record.items() if key not in keys} if keys else record
        self._add([record[key] for key in keys], self._add_row(row, above))

    def _add_row(self, row: dict[str, Any], above: int | None) -> int:
        self._rows.append(row)
        self._nesting.append(above)
        check_shape(self._path, len(self._rows), 1)
        return len(self._rows) - 1

    def _is_adjacency(self) -> bool:
        """Whether the only nesting is of bare words in the top records, which may then refer to each other."""
        nested = [(row, above) for row, above in zip(self._rows, self._nesting, strict=True) if above is not None]
        return bool(nested) and all(list(row) == [KEY] and self._nesting[above] is None for row, above in nested)

    def _list_children(self) -> None:
        for row, above in zip(self._rows, self._nesting, strict=True):
            if above is not None:
                self._rows[above].setdefault(LISTED, []).append(row[KEY])
        self._rows = [row for row, above in zip(self._rows, self._nesting, strict=True) if above is None]
        self._nesting = []
