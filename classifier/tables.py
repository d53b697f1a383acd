"""The columns of a pandas table or a Hugging Face dataset, without importing either library."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from protect.hierarchy.files.cells import column_key

IMAGE_HEADINGS = [
    re.compile(keys) for keys in ("image|img|photo|picture", "(image|img|photo)?(file)?(path|file|filename)")
]


@dataclass(frozen=True)
class Cell:
    """An image's file that is only fetched when it is read, so that a dataset need not fit in memory."""

    name: str
    read: Callable[[], bytes]


class Table:
    """A pandas table."""

    def __init__(self, source: Any, headings: Sequence[Any]) -> None:
        self._source, self.columns = source, list(map(str, headings))
        self.choices = f" (of {', '.join(map(repr, self.columns))})"

    def values(self, column: str) -> Sequence[Any]:
        cells = self._source.iloc[:, self.columns.index(column)]
        return [None if is_missing else cell for cell, is_missing in zip(cells, cells.isna(), strict=True)]

    def images(self, column: str) -> Sequence[Any]:
        """A table that was read from a dataset's Parquet file has its cells."""
        return [cell["bytes"] or cell["path"] if isinstance(cell, Mapping) else cell for cell in self.values(column)]

    def named(self, column: str) -> str:
        if column not in self.columns:
            raise ValueError(f"No column{self.choices} is called {column!r}.")
        return column

    @staticmethod
    def matching(columns: Sequence[str], headings: Sequence[re.Pattern[str]]) -> list[str]:
        """Those that the first heading to match any matches."""
        matches = ([column for column in columns if heading.fullmatch(column_key(column))] for heading in headings)
        return next(filter(None, matches), [])

    def image_column(self, given: str | None = None) -> str:
        found = [self.named(given)] if given else self.matching(self.columns, IMAGE_HEADINGS) or self.columns
        if len(found) != 1:
            raise ValueError(f"Cannot tell which column holds the images{self.choices}. Call it 'image'.")
        return found[0]


class _Dataset(Table):
    def values(self, column: str) -> Sequence[Any]:
        values, feature = self._source.select_columns([column])[:][column], self._source.features[column]
        if not hasattr(feature, "int2str"):
            return values
        return [None if value is None or value < 0 else feature.int2str(value) for value in values]

    def images(self, column: str) -> Sequence[Any]:
        feature = self._source.features[column]
        if not hasattr(feature, "decode"):
            return self.values(column)
        files = self._source.select_columns([column]).cast_column(column, type(feature)(decode=False))

        def read(row: int) -> bytes:
            if (cell := files[row][column]) is None:
                raise ValueError("its cell is empty")
            return cell["bytes"] or Path(cell["path"]).read_bytes()

        return [Cell(f"<row {row}>", partial(read, row)) for row in range(len(files))]


def table_of(source: Any) -> Table | None:
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return Table(source, source.columns)
    if hasattr(source, "features") and hasattr(source, "cast_column"):
        if not hasattr(source, "__len__"):
            raise TypeError("A streamed dataset cannot be read twice. Load it without streaming.")
        return _Dataset(source.with_format(None), source.column_names)
    return None
