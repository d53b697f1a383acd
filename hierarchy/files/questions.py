"""The options to propose for records that are unclear. They are for the user to check against the samples."""

import re
from collections.abc import Sequence

from protect.hierarchy.files.records import Field, Records

NAMES_OPTION = ("--names", "FILE-OF-IDS-AND-NAMES")


def likeliest_name(fields: Sequence[Field]) -> Field:
    return max(fields, key=lambda field: (field.has_words, bool(re.search("name|rest", field.key)), field.variety))


def ask(records: Records, fields: Sequence[Field], problem: str, first_row_heads: bool = False) -> ValueError:
    def heading(field: Field) -> str:
        return (first_row_heads and field.values[0]) or str(field)

    name = likeliest_name(fields or records.fields)
    if lists := [field for field in fields if field.has_lists]:
        children = max(lists, key=lambda field: field.has_records)
        return records.unclear(problem, "--name-field", name, "--children-field", children)
    # A level above is a field with fewer values, which the level below decides.
    levels = [name]
    for field in sorted(fields, key=lambda field: -field.variety):
        is_coarser = 1 < field.variety < levels[0].variety and levels[0].determines(field)
        if is_coarser and field.has_words and all(field.values):
            levels.insert(0, field)
    are_paths = all(value.startswith("/") for value in name.values)
    option = "--ranks" if len(levels) > 1 or are_paths else "--name-field"
    return records.unclear(problem, option, *map(heading, levels))
