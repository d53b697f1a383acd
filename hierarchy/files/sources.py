"""Any file as records, by its suffix, and the file that names ids."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from protect.hierarchy.files.cells import read_rows
from protect.hierarchy.files.documents import DOCUMENTS
from protect.hierarchy.files.lines import PATH, read_text_records
from protect.hierarchy.files.nested import KEY, read_nested
from protect.hierarchy.files.records import Field, Records, find_header, records_of
from protect.hierarchy.files.vocabulary import CODE, NAME, plain_id
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import name_key

TABLES = (".csv", ".tsv", ".xlsx")
TEXTS = (".txt", ".text", ".md", ".names", ".labels", ".list", ".lst", ".tree", ".tab", ".dat", "")


def read_records(path: Path, reading: Reading) -> Records:
    suffix = path.suffix.lower()
    if suffix in DOCUMENTS:
        return read_nested(path, reading)
    if suffix in TABLES:
        rows = read_rows(path)
        return records_of(rows, find_header(rows, reading.fields))
    if suffix in TEXTS:
        return read_text_records(path, reading)
    raise ValueError(f"Save {path} as .csv, .xlsx, .txt, .json or .yaml: {suffix} files cannot be read.")


def names_of(ids: Collection[str], file: str | os.PathLike[str], reading: Reading) -> dict[str, str]:
    """Every code needs a name. A word does not, since the file may be meant for another input."""
    names = known_names(ids, file, reading)
    if missing := [id_ for id_ in ids if id_ not in names and CODE.fullmatch(id_)]:
        raise ValueError(f"{file} has no name for {len(missing):,} of the ids, such as {missing[0]}.")
    return names


def known_names(ids: Iterable[str], file: str | os.PathLike[str], reading: Reading) -> dict[str, str]:
    records = read_records(Path(file), Reading(name=reading.name))
    keys = {id_: name_key(plain_id(id_)) for id_ in ids}
    wanted = set(keys.values())

    def known(field: Field) -> int:
        return len(wanted.intersection(name_key(plain_id(value)) for value in field.values))

    if len(records) and len(records.fields) == 1:  # a name a line, counted from 0
        id_field = Field(0, "", list(map(str, range(len(records)))))
        if wanted and "0" not in wanted and all(map(str.isdigit, wanted)):
            raise ValueError(f"{file} has no ids, and no class is 0, so its lines may count from 0 or 1. Number them.")
    else:
        id_field = max(records.fields, key=lambda field: (known(field), field.variety), default=Field(0, "", ()))
    name_field = _name_field(records, id_field, reading)
    if name_field is id_field:
        return {}
    table: dict[str, str] = {}
    for row, (id_, name) in enumerate(zip(id_field.values, name_field.values, strict=True)):
        if name and table.setdefault(name_key(plain_id(id_)), name) != name:
            raise ValueError(f"{records.place(row)}: the id {id_} has a second name, {name!r}.")
    return {id_: table[key] for id_, key in keys.items() if key in table}


def _name_field(records: Records, id_field: Field, reading: Reading) -> Field:
    chosen = records.get(reading.name) if reading.name and not reading.name.isdigit() else None
    worded = [field for field in records.fields if field.has_words and field is not id_field]
    named = [field for field in worded if NAME.fullmatch(field.key) or field.heading in (PATH, KEY, "rest")]
    if chosen and chosen is not id_field:
        return chosen
    if len(named or worded) == 1:
        return (named or worded)[0]
    if not worded and id_field.has_words:
        return id_field
    raise records.unclear("cannot tell which field names the ids. Head it `name`")
