"""What every table and every list of JSON or YAML records becomes, and the error that asks what is what in it."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from protect.hierarchy.files.cells import Row, column_key
from protect.hierarchy.files.vocabulary import ADDRESS, CODE, NUMBER, PARENT, REMARK, all_are, is_heading
from protect.hierarchy.tree import name_key

HEADER_SEARCH_ROWS = 8
SHOWN_FIELDS = 40
ITEM_END = "\0"  # follows each item of a value that is a list; no text file holds it
INNER = "{…}"  # stands for a record or list inside a value


@dataclass(frozen=True, eq=False)
class Field:
    number: int
    heading: str  # empty where the file has no header
    values: Sequence[str]

    def __str__(self) -> str:
        return self.heading or str(self.number)

    @cached_property
    def key(self) -> str:
        return column_key(self.heading)

    @cached_property
    def variety(self) -> int:
        """How many different values it has."""
        return len({hash(name_key(value)) for value in self.values if value})  # the keys would be a second copy

    @property
    def is_unique(self) -> bool:
        return self.variety == len(self.values)

    @cached_property
    def has_codes(self) -> bool:
        return all_are(CODE, self.values)

    @cached_property
    def has_lists(self) -> bool:
        return any(ITEM_END in value for value in self.values)

    @property
    def has_records(self) -> bool:
        return any(INNER + ITEM_END in value for value in self.values)

    @cached_property
    def is_aside(self) -> bool:
        """Whether it is empty or holds remarks, files or addresses: nothing that could be a class."""
        return not any(self.values) or bool(REMARK.fullmatch(self.key)) or all_are(ADDRESS, self.values)

    @property
    def has_words(self) -> bool:
        return not (self.is_aside or self.has_codes or self.has_lists)

    def determines(self, other: "Field") -> bool:
        """Whether rows that agree here agree in the other."""
        seen: dict[str, str] = {}
        return all(seen.setdefault(own, value) == value for own, value in zip(self.values, other.values, strict=True))


@dataclass(frozen=True)
class Records:
    file: Path
    fields: Sequence[Field]
    lines: Sequence[int] = ()  # of each record, where the format has lines
    nesting: Sequence[int | None] = ()  # the record that each lies in, where any does

    def __len__(self) -> int:
        return len(self.fields[0].values) if self.fields else 0

    @property
    def has_header(self) -> bool:
        return any(field.heading for field in self.fields)

    def place(self, row: int) -> str:
        return f"{self.file.name}, line {self.lines[row]}" if self.lines else f"{self.file.name}, record {row + 1}"

    def headed(self, heading: str) -> Field | None:
        return next((field for field in self.fields if field.heading == heading), None)

    def get(self, wanted: str) -> Field | None:
        """By heading, or else by number."""
        exact = [field for field in self.fields if field.heading == wanted]
        alike = [field for field in self.fields if field.key and field.key == column_key(wanted)]
        numbered = [field for field in self.fields if str(field.number) == wanted]
        return next(iter(exact + alike + numbered), None)

    def require(self, wanted: str) -> Field:
        if (field := self.get(wanted)) is None:
            raise self.unclear(f"there is no field {wanted!r}")
        return field

    def choices(self, wanted: str | None, convention: re.Pattern[str]) -> list[Field]:
        """The field that the user named, or else those whose heading follows the convention."""
        if wanted:
            return [self.require(wanted)]
        return [field for field in self.fields if field.key and convention.fullmatch(field.key)]

    def unclear(self, problem: str, *options: object) -> ValueError:
        """Shows what the file holds, with a command to try."""
        lines = [f"{self.file}: {problem}. Its fields are:"]
        for field in self.fields[:SHOWN_FIELDS]:
            samples = islice(dict.fromkeys(filter(None, field.values[:1000])), 3)
            title = f"{field.number:>2} {field.heading[:40]}".rstrip()
            lines.append(f"  {title}: {', '.join(map(_shown, samples))}")
        if options:
            command = shlex.join(["protect", "tree", "show", str(self.file), *map(str, options)])
            lines += ["Say what is what, with the same options in every command. For example:", f"  {command}"]
        return ValueError("\n".join(lines))


def _shown(value: str) -> str:
    return repr(items_of(value)[:3])[:60] if ITEM_END in value else repr(value[:40])


def items_of(value: str) -> list[str]:
    """Of a list in JSON or YAML, or of one typed into a cell."""
    items = value.split(ITEM_END) if ITEM_END in value else re.split("[,;|]", value)
    return [item.strip() for item in items if item.strip()]


def records_of(rows: Sequence[Row], header: int | None) -> Records:
    """Whatever lies above the header is a title, and a header that comes again is no record."""
    headings = ("",) * len(rows[0].cells) if header is None else rows[header].cells
    body = rows if header is None else [row for row in rows[header + 1 :] if row.cells != headings]
    fields = [Field(i + 1, heading, [row.cells[i] for row in body]) for i, heading in enumerate(headings)]
    return Records(rows[0].file, fields, [row.line for row in body])


def find_header(rows: Sequence[Row], wanted: Iterable[str | None] = ()) -> int | None:
    """The row that has a heading which the user named, or else one that shows itself to be a header."""
    named = {column_key(field) for field in wanted if field and not field.isdigit()}
    top = [[column_key(cell) for cell in row.cells if cell] for row in rows[:HEADER_SEARCH_ROWS]]
    found = [len(named.intersection(keys)) for keys in top]
    if any(found):
        return found.index(max(found))
    for index, keys in enumerate(top):
        names_parent = index == 0 and len(keys) > 1 and any(map(PARENT.fullmatch, keys))
        is_known = len(keys) >= min(2, len(rows[0].cells)) and 2 * sum(map(is_heading, keys)) > len(keys)
        if names_parent or is_known:
            # Rows above it that share a name with those below are data, and so is this one.
            return None if index and (len(rows[0].cells) == 1 or _recurs(rows[:index], rows[index:])) else index
    first = next((index for index, keys in enumerate(top) if len(keys) > 1), None)
    if first is not None and sum(map(is_heading, set(top[first]))) > 1 and not _recurs(rows[:first], rows[first:]):
        return first
    if first is None or _recurs(rows[: first + 1], rows[first + 1 :]):
        return None
    heads_numbers = any(
        cell and not NUMBER.fullmatch(cell) and all_are(NUMBER, (row.cells[column] for row in rows[first + 1 :]))
        for column, cell in enumerate(rows[first].cells)
    )
    is_worded = not any(map(CODE.fullmatch, rows[first].cells))
    return first if is_worded and (heads_numbers or any(map(is_heading, top[first]))) else None


def _recurs(above: Sequence[Row], below: Sequence[Row]) -> bool:
    names = {name_key(cell) for row in above for cell in row.cells if cell}
    return bool(names) and any(name_key(cell) in names for row in below for cell in row.cells if cell)
