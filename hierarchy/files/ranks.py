"""Records that each hold a whole path: a field a rank, or one field such as `animal > bird > owl`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from protect.hierarchy.files.records import Field, Records
from protect.hierarchy.tree import PATH_SEPARATOR, levels_in, name_key

NO_RANK = ("n/a", "na", "-", "null")


def paths_in(records: Records, fields: Sequence[Field]) -> Iterator[Sequence[str]]:
    if len(fields) == 1:
        return _split_paths(records, fields[0].values)
    return _joined_ranks(records, fields)


def _split_paths(records: Records, values: Sequence[str]) -> Iterator[Sequence[str]]:
    if "" in values:
        raise ValueError(f"{records.place(values.index(''))}: the row has no name.")
    slashes = all(len(split_path(value, slashes=False)) == 1 for value in values)
    first = int(slashes and is_alphabetical_index(split_path(value) for value in values))
    return (split_path(value, slashes)[first:] for value in values)


def _joined_ranks(records: Records, fields: Sequence[Field]) -> Iterator[Sequence[str]]:
    above: list[str] = []
    for row, values in enumerate(zip(*(field.values for field in fields), strict=True)):
        cells = ["" if name_key(value) in NO_RANK else value for value in values]
        if not any(cells):
            raise ValueError(f"{records.place(row)}: the row has no name.")
        # In a table, empty cells before the first name repeat the row above, as merged cells do.
        inherited = next(index for index, cell in enumerate(cells) if cell) if above and records.lines else 0
        above = above[:inherited] + cells[inherited:]
        yield [part for cell in above if cell for part in levels_in(cell)]


def split_path(line: str, slashes: bool = True) -> list[str]:
    """`A > B`, `A>B`, `A -> B` or, where they are not part of names, `A/B`."""
    marks = [PATH_SEPARATOR, "->", *([] if "<" in line else [">"]), *(["/"] if slashes else [])]
    mark = next((mark for mark in marks if mark in line), None)
    return [part for part in line.split(mark) if part.strip()] or [line] if mark else [line]


def is_alphabetical_index(paths: Iterable[Sequence[str]]) -> bool:
    """Places and SUN file `abbey` under `a`, which is no class."""
    initials = set()
    for path in paths:
        if len(path) < 2 or path[0].casefold() != path[1][:1].casefold() or not path[0].islower() or path[0] == path[1]:
            return False
        initials.add(path[0])
    return len(initials) > 1


def has_stray_slashes(lines: Sequence[str]) -> bool:
    """Whether a few lines have a slash, as `F/A-18` does, and nothing shows them to be paths."""
    slashed = [line for line in lines if "/" in line]
    if not slashed or 4 * len(slashed) >= len(lines) or any(">" in line for line in lines):
        return False
    tops = Counter(name_key(split_path(line)[0]) for line in lines)
    return 2 * sum(tops[name_key(split_path(line)[0])] == 1 for line in slashed) > len(slashed)
