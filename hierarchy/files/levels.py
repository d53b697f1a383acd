"""Which fields are levels, where no option says so and no record points to another. Each guess is checked."""

from collections.abc import Sequence
from itertools import pairwise

from protect.hierarchy.files.lines import PATH
from protect.hierarchy.files.questions import ask
from protect.hierarchy.files.records import Field, Records
from protect.hierarchy.files.vocabulary import RANK, place_of_rank
from protect.hierarchy.tree import name_key

UNBRANCHED_NODES = 4  # fewer may have one child each by chance


def headed_levels(records: Records, fields: Sequence[Field]) -> Sequence[Field]:
    """Every field has to be accounted for, since an unknown one may be a level."""
    known = [field for field in fields if field.heading == PATH or _is_rank(field)]
    others = [field for field in fields if field not in known]
    if len(known) > 1:
        unknown = [field for field in others if field.has_words]
    else:  # beside a single level, a number that repeats may stand for the level above
        unknown = [field for field in others if not (field.has_codes and field.is_unique)]
    if not known and len(unknown) == 1 and unknown[0].has_words:
        return unknown
    if unknown or not known or any(field.has_lists for field in known):
        raise ask(records, fields, "cannot tell which fields make the tree")
    by_place = {place: field for field in known if (place := place_of_rank(field.key)) is not None}
    if len(by_place) == len(known):
        return [by_place[place] for place in sorted(by_place)]
    return _checked(records, sorted(_coarsest_first(known), key=lambda field: field.key == "name"))


def _is_rank(field: Field) -> bool:
    return field.key == "title" or bool(field.key and RANK.fullmatch(field.key))


def headless_levels(records: Records, fields: Sequence[Field]) -> Sequence[Field]:
    """Unless an id leads it, the rows' repeats have to show that the first row is data."""
    if len(fields) == 1:
        return fields
    if fields[0].has_codes and fields[0].is_unique:
        fields = fields[1:]
    elif len(fields) == 2 and fields[1].has_codes and fields[1].is_unique and fields[0].is_unique:
        fields = fields[:1]
    elif not _starts_with_data(fields):
        first = ", ".join(field.values[0] for field in fields if field.values[0])[:80]
        if not records.lines:
            raise ask(records, fields, f"cannot tell which of {first!r} is the parent")
        problem = f"cannot tell whether {first!r} is a header, a title or part of the tree"
        raise ask(records, fields, problem, first_row_heads=True)
    fields = _checked(records, _coarsest_first(fields))
    top = fields[0]
    # Rows such as `tench, Tinca tinca` are synonyms, where paths would share their tops.
    if len(fields) > 1 and top.variety >= 10 and top.variety > 0.9 * len(records):
        raise ask(records, fields, "the rows do not nest: nearly all begin with a name of their own")
    return fields


def _starts_with_data(fields: Sequence[Field]) -> bool:
    first = {name_key(field.values[0]) for field in fields} - {""}
    is_outline = len(fields[0].values) > 1 and not fields[0].values[1]
    return is_outline or any(name_key(value) in first for field in fields for value in field.values[1:])


def _coarsest_first(fields: Sequence[Field]) -> Sequence[Field]:
    first, last = fields[0], fields[-1]
    is_reversed = all(last.values) and last.variety < first.variety == sum(map(bool, first.values))
    return fields[::-1] if is_reversed else fields


def _checked(records: Records, fields: Sequence[Field]) -> Sequence[Field]:
    for upper, lower in pairwise(fields):
        if upper.has_codes:
            raise ask(records, fields, f"field {str(upper)!r} holds ids rather than names")
        is_filled = all(upper.values) and all(lower.values)
        if is_filled and upper.variety >= UNBRANCHED_NODES and upper.determines(lower):
            problem = f"field {str(upper)!r} nests nothing: each of its values has one of {str(lower)!r}"
            raise ask(records, fields, problem)
    return fields
