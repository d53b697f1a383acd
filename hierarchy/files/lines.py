"""Text files: a path a line, an indented outline, or columns that only spaces part."""

import re
from collections.abc import Sequence
from pathlib import Path

from protect.hierarchy.files.cells import column_key, is_comment, read_lines, read_rows, tidy_rows
from protect.hierarchy.files.nested import KEY
from protect.hierarchy.files.records import Field, Records, find_header, records_of
from protect.hierarchy.files.vocabulary import CODE, NAME, all_are
from protect.hierarchy.reading import Reading

TEXT_SEPARATOR = " | "
PATH = "(path)"  # the field of lines that are paths
ID_THEN_NAME = re.compile(rf"(?P<id>{CODE.pattern})( +- +|[:.)]? +)(?P<name>\S.*)")
NAME_THEN_ID = re.compile(r"(?P<name>.*\S) (?P<id>\d+)")
PLAIN_ID = re.compile(r"\S+ +- |\d+: |[a-z]\d{8} ")  # set off by a mark, or a wnid
# Bullets, and the branches of a drawn tree.
DECORATION = re.compile(r"^[ │├└─]*([-*•] )?")
MARKUP = re.compile(r"[{}\[\]],?|<[?!/]\w.*>|<\w.*</\w+>|\S+ ?[{\[]|[{\[]?\S+: ['\"].*['\"],|#{2,} .*")


def read_text_records(path: Path, reading: Reading) -> Records:
    numbers, lines = [], []
    for number, line in enumerate(map(str.rstrip, read_lines(path)), 1):
        if not line or is_comment(line):
            continue
        if MARKUP.fullmatch(line.strip()):
            raise ValueError(f"{path.name}, line {number}: {line.strip()[:40]!r} is markup or code, not a name.")
        numbers.append(number)
        lines.append(line)
    if not lines:
        raise ValueError(f"{path} holds no names.")
    if _is_table(lines):
        del numbers, lines
        rows = read_rows(path)
        return records_of(rows, find_header(rows, reading.fields))

    texts = []
    for index, line in enumerate(lines):
        names, _, text = re.sub(r"\s", " ", line.expandtabs()).partition(TEXT_SEPARATOR)
        lines[index] = names.rstrip()
        texts.append(text.strip())
    if _is_outline(lines):
        return _outline(path, numbers, lines, texts)
    lines = [line.strip().removeprefix("- ") for line in lines]
    if columns := _spaced_columns(lines):
        return records_of(tidy_rows(path, zip(numbers, zip(*columns, strict=True), strict=True)), None)
    first = int(len(lines) > 1 and bool(NAME.fullmatch(column_key(lines[0]))) and not any(">" in x for x in lines))
    fields = _split_ids(lines[first:])
    if any(texts):
        fields.append(Field(len(fields) + 1, "text", texts[first:]))
    return Records(path, fields, numbers[first:])


def _is_table(lines: Sequence[str]) -> bool:
    def mostly(pattern: str) -> bool:
        return 2 * sum(bool(re.search(pattern, line.strip())) for line in lines) > len(lines)

    if mostly(r"[^>|\s]\t+[^>|\t]"):
        return True
    has_spaced_ids = all(ID_THEN_NAME.fullmatch(line) for line in lines)
    is_plain = not has_spaced_ids and not _is_outline(lines) and not any(">" in line for line in lines)
    return is_plain and (mostly(";") or mostly(","))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" \t│├└─"))


def _is_outline(lines: Sequence[str]) -> bool:
    """Whether indentation shows levels. In a list of paths, it is a slip."""
    margin = min(map(_indent, lines))
    top = [line for line in lines if _indent(line) == margin]
    has_paths = 2 * sum(">" in line for line in lines) >= len(lines) or (
        2 * sum("/" in line for line in lines) >= len(lines) and 2 * sum("/" in line for line in top) > len(top)
    )
    return len(top) < len(lines) and not has_paths


def _outline(path: Path, numbers: Sequence[int], lines: Sequence[str], texts: Sequence[str]) -> Records:
    """Lightroom writes a synonym as `{name}`, and a keyword that it does not export as `[name]`."""
    kept = [index for index, line in enumerate(lines) if not re.fullmatch(r" +\{.*\}", line)]
    names = [re.sub(r"^\[([^][]*)\]$", r"\1", DECORATION.sub("", lines[index])) for index in kept]
    nesting: list[int | None] = []
    open_rows: list[tuple[int, int]] = []
    for row, index in enumerate(kept):
        indent = _indent(lines[index])
        while open_rows and open_rows[-1][0] >= indent:
            open_rows.pop()
        nesting.append(open_rows[-1][1] if open_rows else None)
        open_rows.append((indent, row))
    fields = [Field(1, KEY, names), Field(2, "text", [texts[index] for index in kept])]
    return Records(path, fields, [numbers[index] for index in kept], nesting)


def _counts_up(numbers: Sequence[str]) -> bool:
    counts = (map(str, range(first, first + len(numbers))) for first in (0, 1))
    plain = [number.lstrip("0") or "0" for number in numbers]
    return len(numbers) > 1 and any(set(plain) == set(count) for count in counts)


def _spaced_columns(lines: Sequence[str]) -> list[Sequence[str]]:
    """The columns of lines that start with two codes, such as `7 3` or `n02119789 1 kit fox`."""
    if len(lines) < 2 or not all(len(words := line.split(None, 2)) > 1 and all_are(CODE, words[:2]) for line in lines):
        return []
    return list(zip(*([*line.split(None, 2), ""][:3] for line in lines), strict=True))


def _split_ids(lines: Sequence[str]) -> list[Field]:
    """The lines as paths, without the id that each may have."""
    for pattern in (ID_THEN_NAME, NAME_THEN_ID):
        if len(lines) < 2 or not all(map(pattern.fullmatch, lines)):
            continue
        ids, names = ([pattern.sub(rf"\g<{group}>", line, count=1) for line in lines] for group in ("id", "name"))
        if 2 * len(set(names)) <= len(names):  # `size 1`, `size 2`
            continue
        are_distinct = len(set(ids)) == len(ids)
        if _counts_up(ids) or (are_distinct and all(map(PLAIN_ID.match, lines))):
            return [Field(1, PATH, names), Field(2, "id", ids)]
        # `12 owl` may be an id and a name, but `747 jumbo` is one name. These fields make the reader ask.
        if pattern is ID_THEN_NAME or not are_distinct:
            return [Field(1, "line", lines), Field(2, "number", ids), Field(3, "rest", names)]
    return [Field(1, PATH, lines)]
