"""Records that each hold one node, and say where it hangs: in another, by a parent, or as someone's child."""

from collections.abc import Iterator, Sequence

from protect.hierarchy.building import Link, TreeBuilder
from protect.hierarchy.files.records import Field, Records, items_of
from protect.hierarchy.files.vocabulary import CODE, NOTHING, place_of_rank, plain_id
from protect.hierarchy.tree import ROOT, name_key

NO_ID = (*NOTHING, "0", "-1", "nan")


def add_nested(records: Records, names: Sequence[str], texts: Sequence[str], builder: TreeBuilder) -> None:
    nodes: list[int] = []
    for row, above in enumerate(records.nesting):
        nodes.append(builder.add(ROOT if above is None else nodes[above], names[row], texts[row], records.place(row)))


def id_and_parent(ids: Sequence[Field], parents: Sequence[Field]) -> tuple[Field, Field] | None:
    """The two fields of which one refers most often to the other."""

    def references(pair: tuple[Field, Field]) -> int:
        return len(set(map(plain_id, pair[0].values)).intersection(map(plain_id, pair[1].values)) - {""})

    best = max(((id_, parent) for parent in parents for id_ in ids), key=references, default=None)
    return best if best and references(best) else None


def by_id(records: Records, ids: Field, parents: Field, names: Sequence[str], texts: Sequence[str]) -> Iterator[Link]:
    known = set(map(plain_id, ids.values))
    for row, name in enumerate(names):
        child, parent = plain_id(ids.values[row]), plain_id(parents.values[row])
        if not child:
            raise ValueError(f"{records.place(row)}: {name!r} has no id.")
        if parent not in known and name_key(parent) not in NO_ID:
            raise ValueError(f"{records.place(row)}: the parent of {name!r}, {parent}, is no row's id.")
        yield Link(child, parent if parent in known and parent != child else "", name, texts[row], records.place(row))


def by_name(records: Records, parents: Field, names: Sequence[str], texts: Sequence[str]) -> Iterator[Link]:
    for row, (name, parent) in enumerate(zip(names, parents.values, strict=True)):
        if parents.has_lists:
            if len(listed := items_of(parent)) > 1:
                raise ValueError(f"{records.place(row)}: {name!r} has a second parent, {listed[1]!r}.")
            parent = "".join(listed)
        yield Link(name, "" if name_key(parent) in NOTHING else parent, name, texts[row], records.place(row))


def by_children(
    records: Records, ids: Sequence[Sequence[str]], children: Field, names: Sequence[str], texts: Sequence[str]
) -> Iterator[Link]:
    """A child is another record's id or name, or else the name of a leaf."""
    row_of = {name_key(id_): row for values in (names, *ids) for row, id_ in enumerate(values) if id_}
    parent_of: dict[int, int] = {}
    leaves: list[list[str]] = [[] for _ in names]
    for row, value in enumerate(children.values):
        for child in items_of(value):
            other = row_of.get(name_key(child), row)
            if other == row:
                leaves[row].append(child)
            elif parent_of.setdefault(other, row) != row:
                raise ValueError(
                    f"{records.place(row)}: {names[other]!r} has a second parent, {names[row]!r}, "
                    f"after {names[parent_of[other]]!r}."
                )
    has_ids = any(list(values) != list(names) for values in ids if all(values))
    for row, name in enumerate(names):
        yield Link(str(row), str(parent_of.get(row, "")), name, texts[row], records.place(row))
        for index, leaf in enumerate(leaves[row]):
            if has_ids and (parent_of or CODE.fullmatch(leaf)):
                raise ValueError(f"{records.place(row)}: a child of {name!r}, {leaf}, is no record's id.")
            yield Link(f"{row}/{index}", str(row), leaf, place=records.place(row))


def child_and_parent(fields: Sequence[Field], is_mapping: bool) -> tuple[Field, Field] | None:
    """Of two fields without headings, if their repeats show them to be links. A mapping's keys are the children."""
    if len(fields) != 2:
        return None
    first, second = fields
    firsts = {name_key(a) for a, b in zip(first.values, second.values, strict=True) if name_key(a) != name_key(b)}
    is_chained = any(name_key(value) in firsts for value in second.values if value)
    filled = sum(map(bool, second.values))
    # Among ids and names, a few names may come twice.
    repeats = 4 * second.variety <= 3 * filled if first.has_codes else second.variety < filled
    if first.is_unique and (is_chained or repeats):
        return first, second
    if is_chained and all(first.values) and all(second.values):
        return (first, second) if is_mapping or second.variety < first.variety else (second, first)
    return None


def is_darwin_core(records: Records) -> bool:
    return all(map(records.get, ("taxonID", "scientificName", "taxonRank")))


def of_darwin_core(records: Records) -> Iterator[Link]:
    """Synonyms are no classes. A taxon whose parent is not in the file hangs under its higher ranks."""

    def column(term: str) -> Sequence[str]:
        field = records.get(term)
        return field.values if field else [""] * len(records)

    ids, parents, accepted = map(column, ("taxonID", "parentNameUsageID", "acceptedNameUsageID"))
    names, own_ranks, statuses = map(column, ("scientificName", "taxonRank", "taxonomicStatus"))
    ranks = [field for field in records.fields if place_of_rank(field.key) is not None]
    ranks.sort(key=lambda field: place_of_rank(field.key) or 0)
    keys = [rank.key for rank in ranks]
    taxa = [row for row, id_ in enumerate(ids) if accepted[row] in ("", id_) and "synonym" not in statuses[row].lower()]
    known = {ids[row] for row in taxa}
    for row in taxa:
        own_rank = own_ranks[row].lower()
        name = (own_rank in keys and ranks[keys.index(own_rank)].values[row]) or names[row]
        if parents[row] in known and parents[row] != ids[row]:
            yield Link(ids[row], parents[row], name, place=records.place(row))
        else:
            higher = ranks[: keys.index(own_rank)] if own_rank in keys else ranks
            under = [rank.values[row] for rank in higher if rank.values[row]]
            yield Link(ids[row], "", name, place=records.place(row), under=under)
