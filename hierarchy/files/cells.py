"""Rows of text from CSV, TSV and xlsx files as people save them, and the same written safely."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

# Together these keep any file within 2 GB of memory.
MAX_FILE_BYTES = 100 * 2**20
MAX_LINE_LENGTH = 1_000_000
MAX_ROWS = 3_000_000
MAX_COLUMNS = 500
MAX_CELLS = 8_000_000
DELIMITERS = "\t;,|"
FORMULA_START = ("=", "+", "-", "@", "\t", "\r")

Numbered = Iterable[tuple[int, Sequence[str]]]


class Row(NamedTuple):
    file: Path
    line: int
    cells: tuple[str, ...]

    @property
    def place(self) -> str:
        return f"{self.file.name}, line {self.line}"


def _check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"{path} holds more than {MAX_FILE_BYTES >> 20} MB.")


def check_shape(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"{path} has more than {MAX_ROWS:,} rows.")
    if columns > MAX_COLUMNS:
        raise ValueError(f"{path} has more than {MAX_COLUMNS} columns.")
    if rows * columns > MAX_CELLS:
        raise ValueError(f"{path} has more than {MAX_CELLS:,} cells.")


def read_pieces(path: Path, by_line: bool) -> Iterator[str]:
    """A UTF-8 file, in pieces of bounded length."""
    _check_size(path, path.stat().st_size)
    not_text = ValueError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).")
    try:
        with path.open(encoding="utf-8-sig") as file:
            read = file.readline if by_line else file.read
            while piece := read(MAX_LINE_LENGTH + 1):
                if "\0" in piece:
                    raise not_text
                yield piece
    except UnicodeDecodeError as error:
        raise not_text from error


def read_lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(read_pieces(path, by_line=True), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(f"{path.name}, line {number}: the line has over {MAX_LINE_LENGTH:,} characters.")
        check_shape(path, number, 1)
        yield line


def read_rows(path: Path, at_most: int | None = None) -> list[Row]:
    numbered = _sheet_rows(path) if path.suffix.lower() == ".xlsx" else _delimited_rows(path)
    return tidy_rows(path, islice(numbered, at_most))


def tidy_rows(path: Path, numbered: Numbered) -> list[Row]:
    """Trimmed cells, all rows equally long, without comments or empty rows and columns."""
    rows: list[Row] = []
    used: set[int] = set()
    for line, raw in numbered:
        filled = {column: _unescape(text) for column, cell in enumerate(raw) if (text := cell.strip())}
        if filled and not is_comment(filled.get(0, "")):
            used.update(filled)
            check_shape(path, len(rows) + 1, max(used) + 1)
            rows.append(Row(path, line, tuple(filled.get(column, "") for column in range(max(filled) + 1))))
    if not rows:
        raise ValueError(f"{path} is empty.")
    columns = sorted(used)
    for index, (_, line, cells) in enumerate(rows):
        rows[index] = Row(path, line, tuple(cells[column] if column < len(cells) else "" for column in columns))
    return rows


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("# ", "```"))


def _delimited_rows(path: Path) -> Numbered:
    lines = read_lines(path)
    head = list(islice(lines, 200))
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\n', head[0])):
        delimiter, head[0] = declared[1], "\n"
    else:
        sample = "".join(line[:100_000] for line in head if not is_comment(line))[:100_000]
        delimiter = max(DELIMITERS, key=lambda candidate: _fit(sample, candidate))
    reader = csv.reader(chain(head, lines), delimiter=delimiter, skipinitialspace=True)
    cells: list[str] = []
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"{path.name}, line {reader.line_num}: {error}.") from error
    if cells and cells[-1].endswith("\n"):
        raise ValueError(f"{path.name}: a quotation mark is still open at line {reader.line_num}.")


def _fit(sample: str, delimiter: str) -> tuple[int, int]:
    """How many rows it splits, and how many of those into equally many cells."""
    rows = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return widths.total(), max(widths.values(), default=0)


def _sheet_rows(path: Path) -> Numbered:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        book = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not an xlsx workbook.") from error
    widths = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs record wrong ones
        if sheet.sheet_state == "visible":
            filled = (sum(value not in (None, "") for value in row) for row in islice(sheet.values, 1000))
            widths[sheet.title] = max(filled, default=0)
    # A sheet of notes has one column, where a tree's or a list's sheet has more.
    titles = [title for title, width in widths.items() if width > 1] or [title for title in widths if widths[title]]
    if len(titles) > 1:
        raise ValueError(f"{path} has several sheets ({', '.join(titles)}). Save the one that is meant by itself.")
    for line, row in enumerate(book[titles[0]].values if titles else (), 1):
        yield line, ["" if value is None else str(value) for value in row]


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
