"""Rows of text from CSV, TSV and xlsx files as people save them, and the same written safely."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

MAX_FILE_BYTES = 200 * 2**20
MAX_COLUMNS = 500
DELIMITERS = "\t;,|"
FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


class Row(NamedTuple):
    place: str  # such as "tree.csv, line 3"
    cells: list[str]


def _check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"{path} holds more than {MAX_FILE_BYTES >> 20} MB.")


def read_text(path: Path) -> str:
    _check_size(path, path.stat().st_size)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).")
    return text


def read_rows(path: Path) -> list[Row]:
    """Trimmed cells, all rows equally long, without comments or empty rows and columns."""
    numbered = _sheet_rows(path) if path.suffix.lower() == ".xlsx" else _delimited_rows(path)
    rows = [(line, [_unescape(cell.strip()) for cell in cells]) for line, cells in numbered]
    rows = [(line, cells) for line, cells in rows if any(cells) and not is_comment(cells[0])]
    if not rows:
        raise ValueError(f"{path} is empty.")
    used = sorted({column for _, cells in rows for column, cell in enumerate(cells) if cell})
    if len(used) > MAX_COLUMNS:
        raise ValueError(f"{path} has more than {MAX_COLUMNS} columns.")
    return [
        Row(f"{path.name}, line {line}", [cells[c] if c < len(cells) else "" for c in used]) for line, cells in rows
    ]


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("# ", "```"))


def _delimited_rows(path: Path) -> list[tuple[int, list[str]]]:
    text = read_text(path)
    if declared := re.match(r'"?sep=(.)"?(?=\n)', text):
        delimiter, text = declared[1], text[declared.end() :]
    else:
        delimiter = max(DELIMITERS, key=lambda candidate: _fit(text, candidate))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"{path.name}, line {reader.line_num}: {error}.") from error
    for line, cells in rows[-1:]:
        if cells and cells[-1].endswith("\n"):
            raise ValueError(f"{path.name}: a quotation mark is still open at line {line}.")
    return rows


def _fit(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows it splits, and how many of those into equally many cells."""
    rows = islice(csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True), 200)
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return widths.total(), max(widths.values(), default=0)


def _sheet_rows(path: Path) -> list[tuple[int, list[str]]]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        book = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not an xlsx workbook.") from error
    sheets = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs record wrong ones
        rows = [
            (line, ["" if value is None else str(value) for value in row]) for line, row in enumerate(sheet.values, 1)
        ]
        if sheet.sheet_state == "visible" and any(any(cells) for _, cells in rows):
            sheets[sheet.title] = rows
    # A sheet of notes has one column, where a tree's or a list's sheet has more.
    sheets = {title: rows for title, rows in sheets.items() if any(sum(map(bool, c)) > 1 for _, c in rows)} or sheets
    if len(sheets) > 1:
        raise ValueError(f"{path} has several sheets ({', '.join(sheets)}). Save the one that is meant by itself.")
    return next(iter(sheets.values()), [])


def column_key(heading: str) -> str:
    """`Parent ID`, `parent_id` and `parentId` are one heading."""
    return re.sub(r"[\W_]", "", heading.casefold())


def escape(cell: str) -> str:
    """A spreadsheet shows this as text instead of running it as a formula."""
    return f"'{cell}" if cell.lstrip("'").startswith(FORMULA_START) else cell


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell.lstrip("'").startswith(FORMULA_START) else cell


def table_bytes(rows: Iterable[Sequence[str]], suffix: str) -> bytes:
    if suffix != ".xlsx":
        text = io.StringIO()
        writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\n")
        writer.writerows([escape(cell) for cell in row] for row in rows)
        return text.getvalue().encode()
    from openpyxl import Workbook

    book, content = Workbook(), io.BytesIO()
    for line, row in enumerate(rows, 1):
        for column, value in enumerate(row, 1):
            book.worksheets[0].cell(line, column, value).data_type = "s"
    book.save(content)
    return content.getvalue()
