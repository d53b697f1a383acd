"""Trees kept as tables: a row of child and parent, or one column a rank."""

import re
from collections.abc import Sequence

from protect.hierarchy.building import Link, TreeBuilder
from protect.hierarchy.files.cells import Row, column_key
from protect.hierarchy.tree import name_key

PARENT = re.compile(r"(parent|broader|superclass|hypernym)(name|id|code|node|class|category|label)?")
IDENTIFIER = re.compile(r"(child|node|category|class|taxon)?(id|code)|no|nr|index")
TEXT = re.compile(r"(prompt)?text|prompt")
REMARK = re.compile(r"notes?|comments?|remarks?|description|count|images|photos|url|source")
RANK = re.compile(
    r"(top|main|sub|super|infra|parent|child|coarse|fine)*"
    r"(level|lvl|l|rank|tier|depth|domain|kingdom|phylum|division|class|order|family|tribe|genus|species|variety|breed"
    r"|category|cat\d|group|department|section|type|kind|segment|product|item|name|label|leaf|node|taxon|path|child|)"
    r"(name|label)?\d*"
)
LINNAEAN_RANKS = ("domain", "kingdom", "phylum", "class", "order", "family", "genus", "species")
HEADER_SEARCH_ROWS = 8


def _is_heading(cell: str) -> bool:
    key = column_key(cell)
    return bool(key) and not key.isdigit() and any(kind.fullmatch(key) for kind in (PARENT, IDENTIFIER, TEXT, RANK))


def split_header(rows: Sequence[Row]) -> tuple[list[str] | None, Sequence[Row]]:
    """The header's keys, if there is a known one, and the rows below it. Titles above it are passed over."""
    for index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        filled = [cell for cell in row.cells if cell]
        names_parent = index == 0 and len(filled) > 1 and any(PARENT.fullmatch(column_key(cell)) for cell in filled)
        if names_parent or (len(filled) >= min(2, len(row.cells)) and 2 * sum(map(_is_heading, filled)) > len(filled)):
            # Rows above it that share a name with those below are data, and so is this one.
            above, below = ({name_key(c) for r in part for c in r.cells if c} for part in (rows[:index], rows[index:]))
            if above & below or (index and len(row.cells) == 1):
                break
            return [column_key(cell) for cell in row.cells], [r for r in rows[index + 1 :] if r.cells != row.cells]
    return None, rows


def read_table(rows: Sequence[Row], builder: TreeBuilder) -> None:
    header, rows = split_header(rows)
    if not rows:
        return
    if header is None:
        _read_headless(rows, builder)
        return
    text = next((column for column, key in enumerate(header) if TEXT.fullmatch(key)), None)
    parents = [column for column, key in enumerate(header) if PARENT.fullmatch(key)]
    ids = [column for column, key in enumerate(header) if IDENTIFIER.fullmatch(key)]
    names = [c for c, key in enumerate(header) if c not in (text, *parents, *ids) and not REMARK.fullmatch(key)]
    if not names and (not (ids and parents) or rows[0].cells[ids[0]].isdigit()):
        raise ValueError(f"{rows[0].place}: no column holds names.")
    if not parents:
        places = [_place_of_rank(header[column]) for column in names]
        ordered = [column for _, column in sorted(zip(places, names, strict=True))]
        _read_ranks(rows, _coarsest_first(rows, names) if -1 in places else ordered, text, builder)
        return
    name = next((column for column in names if re.search("child|name|label", header[column])), [*names, *ids][0])
    known_ids = {row.cells[ids[0]] for row in rows} if ids else set()
    by_id = next((column for column in parents if known_ids & {row.cells[column] for row in rows} - {""}), None)
    if by_id is None:
        _read_links(rows, name, parents[0], name, text, builder)
        return
    for row in rows:
        if row.cells[by_id] not in known_ids | {"", "0", "-1"} and name_key(row.cells[by_id]) not in ("null", "none"):
            raise ValueError(f"{row.place}: the parent of {row.cells[name]!r}, {row.cells[by_id]}, is no row's id.")
        if row.cells[by_id] not in known_ids:
            row.cells[by_id] = ""
    _read_links(rows, ids[0], by_id, name, text, builder)


def _read_headless(rows: Sequence[Row], builder: TreeBuilder) -> None:
    """Without a header, the rows' repeats have to show both that the first is data and which way they run."""
    columns = [[name_key(cell) for cell in column] for column in zip(*(row.cells for row in rows), strict=True)]
    below_first = {cell for column in columns for cell in column[1:]} - {""}
    is_outline = len(rows) > 1 and not columns[0][1]
    if len(columns) > 1 and not is_outline and not below_first & {column[0] for column in columns}:
        raise ValueError(
            f"{rows[0].place}: cannot tell whether {', '.join(filter(None, rows[0].cells))!r} is a header, a title or "
            "part of the tree. Head the columns `child,parent` or `level 1,level 2,...`."
        )
    if len(columns) == 2:
        first, second = ([cell for cell in column if cell] for column in columns)
        first_is_unique = len(set(first)) == len(rows)
        is_chained = bool({a for a, b in zip(*columns, strict=True) if a != b} & set(second))
        if first_is_unique and (is_chained or len(set(second)) < len(second)):
            _read_links(rows, 0, 1, 0, None, builder)
            return
        if is_chained and len(first) == len(second) == len(rows):
            child = int(len(set(second)) >= len(set(first)))
            _read_links(rows, child, 1 - child, child, None, builder)
            return
    # A first column that counts the rows is not a rank.
    is_counter = len(columns) > 1 and columns[0] in ([str(first + i) for i in range(len(rows))] for first in (0, 1))
    _read_ranks(rows, _coarsest_first(rows, range(is_counter, len(columns))), None, builder)


def _read_links(
    rows: Sequence[Row], child: int, parent: int, name: int, text: int | None, builder: TreeBuilder
) -> None:
    def link(row: Row) -> Link:
        cells = row.cells
        if not cells[child]:
            raise ValueError(f"{row.place}: the row has no child.")
        above = "" if name_key(cells[parent]) in ("null", "none", "n/a", "na", "-") else cells[parent]
        return Link(cells[child], above, cells[name], "" if text is None else cells[text], row.place)

    builder.add_links(map(link, rows))


def _place_of_rank(key: str) -> int:
    """Where a heading such as `genus` or `level2` stands from the top, or -1 if it does not say."""
    if numbered := re.fullmatch(r"(level|lvl|l|rank|tier|depth)(\d+)", key):
        return int(numbered[2])
    return LINNAEAN_RANKS.index(key) if key in LINNAEAN_RANKS else -1


def _coarsest_first(rows: Sequence[Row], columns: Sequence[int]) -> Sequence[int]:
    first, last = ([name_key(row.cells[c]) for row in rows if row.cells[c]] for c in (columns[0], columns[-1]))
    is_reversed = len(set(last)) < len(last) == len(rows) and len(set(last)) < len(set(first)) == len(first)
    return columns[::-1] if is_reversed else columns


def _read_ranks(rows: Sequence[Row], columns: Sequence[int], text: int | None, builder: TreeBuilder) -> None:
    above: list[str] = []
    for row in rows:
        cells = ["" if name_key(row.cells[c]) in ("n/a", "na", "-", "null") else row.cells[c] for c in columns]
        # Empty cells before the first name repeat the row above, as merged cells do.
        inherited = next((index for index, cell in enumerate(cells) if cell), len(cells))
        if inherited == len(cells):
            raise ValueError(f"{row.place}: the row has no name.")
        above = above[:inherited] + cells[inherited:] if above else cells
        names = [cell for cell in above if cell]
        path = split_path(names[0]) if len(columns) == 1 else [part for name in names for part in name.split(" > ")]
        builder.add_path(path, "" if text is None else row.cells[text], row.place)


def split_path(line: str, slashes: bool = True) -> list[str]:
    """`A > B`, `A>B`, `A -> B` or, where they are not part of names, `A/B`."""
    marks = [" > ", "->", *([] if "<" in line else [">"]), *(["/"] if slashes else [])]
    mark = next((mark for mark in marks if mark in line), None)
    return [part for part in line.split(mark) if part.strip()] or [line] if mark else [line]
