"""Decide what makes records a tree: nesting, a parent, children or ranks. A guess is checked, or the user is asked."""

import re
from collections.abc import Sequence

from protect.hierarchy.building import TreeBuilder
from protect.hierarchy.files import links, ranks
from protect.hierarchy.files.lines import PATH
from protect.hierarchy.files.nested import KEY, LISTED
from protect.hierarchy.files.records import Field, Records
from protect.hierarchy.files.vocabulary import (
    CHILDREN,
    CODE,
    IDENTIFIER,
    NAME,
    PARENT,
    RANK,
    TEXT,
    all_are,
    place_of_rank,
)
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import name_key

UNBRANCHED_NODES = 4  # fewer may have one child each by chance


def add_records(records: Records, reading: Reading, builder: TreeBuilder) -> None:
    if not len(records):
        raise ValueError(f"{records.file} holds no names.")
    _Layout(records, reading, builder).add()


class _Layout:
    def __init__(self, records: Records, reading: Reading, builder: TreeBuilder) -> None:
        self.records, self.reading, self.builder = records, reading, builder
        self.text = next(iter(records.choices(reading.text, TEXT)), None)
        self.texts = self.text.values if self.text else [""] * len(records)
        self.key = next((field for field in records.fields if field.heading == KEY), None)
        self.ids = records.choices(reading.id, IDENTIFIER)
        self.parents = [] if reading.children else records.choices(reading.parent, PARENT)
        listed = [field for field in records.fields if field.heading == LISTED]
        is_flattened = not records.lines  # a document's children are listed or nested by now
        self.children = listed or records.choices(None if is_flattened else reading.children, CHILDREN)
        self.children = [field for field in self.children if listed or reading.children or not field.has_codes]
        taken = (self.text, *self.ids, *self.parents, *self.children)
        self.rest = [field for field in records.fields if field not in taken and not field.is_aside]

    def add(self) -> None:
        records, reading = self.records, self.reading
        if reading.ranks:
            fields = [records.require(wanted) for wanted in (*reading.ranks, reading.name) if wanted]
            self._add_ranks(list(dict.fromkeys(fields)))
        elif not reading.tree_fields and links.is_darwin_core(records):
            self.builder.add_links(links.of_darwin_core(records))
        elif self.parents and (reading.parent or not records.nesting):
            self._add_by_parent(self.parents)
        elif records.nesting:
            links.add_nested(records, self._names(), self.texts, self.builder)
        elif self.children:
            ids = [field.values for field in (*self.ids, self.key) if field]
            self.builder.add_links(links.by_children(records, ids, self.children[0], self._names(), self.texts))
        elif reading.children and not reading.name and len(self.rest) > 1 and not records.get("name"):
            raise self._ask("cannot tell which field holds the names")
        elif reading.name:
            self._add_flat(records.require(reading.name).values)
        elif records.has_header:
            self._add_headed()
        else:
            self._add_headless()

    def _names(self) -> Sequence[str]:
        """Of nodes that are placed by other fields."""
        field = self._name_field()
        names = field.values
        if self.key and field is not self.key:
            names = [name or key for name, key in zip(names, self.key.values, strict=True)]
        if "" in names:
            raise self._ask(f"record {names.index('') + 1} has no {str(field)!r}")
        is_said = self.reading.name or self.reading.names or NAME.fullmatch(field.key)
        if not is_said and all_are(CODE, names) and not self.records.nesting:
            raise self.records.unclear("there are ids but no names", "--names", "FILE-OF-IDS-AND-NAMES")
        return names

    def _name_field(self) -> Field:
        if self.reading.name:
            return self.records.require(self.reading.name)
        named = [field for field in self.rest if field.key == "name"] or [
            field for field in self.rest if NAME.fullmatch(field.key)
        ]
        worded = [field for field in self.rest if field.has_words and field is not self.key]
        is_keyed = self.key and all(self.key.values) and not self.key.has_codes
        if self.reading.names and self.ids and not named:
            return self.ids[0]
        candidates = named or ([] if is_keyed else worded) or ([self.key] if self.key else self.rest or self.ids[:1])
        if len(candidates) != 1:
            raise self._ask("cannot tell which field holds the names")
        return candidates[0]

    def _add_by_parent(self, parents: Sequence[Field]) -> None:
        names = self._names()
        # An id may have any heading: the parents' values show which field it is.
        others = [field for field in self.rest if field.values is not names and field.is_unique and not self.reading.id]
        pair = links.id_and_parent([*self.ids, *others], parents)
        if pair:
            self.builder.add_links(links.by_id(self.records, *pair, names, self.texts))
            return
        parent = next((field for field in parents if field.has_words), parents[0])
        is_ids = parent.has_codes and set(parent.values).isdisjoint(names) and not all_are(CODE, names)
        is_said = self.reading.parent or self.reading.names or not parent.key.endswith(("id", "code"))
        if is_ids and set(parent.values) <= set(links.NO_ID):
            self._add_flat(names)
        elif is_ids and not is_said:
            raise self._ask(f"the values of {str(parent)!r} are no record's id")
        else:
            self.builder.add_links(links.by_name(self.records, parent, names, self.texts))

    def _add_headed(self) -> None:
        """Every field has to be accounted for, since an unknown one may be a level."""
        if path := next((field for field in self.rest if field.heading == PATH), None):
            self._add_paths(path)
            return
        if self.key and (len(self.rest) == 1 or self.records.get("name")):
            self.rest = [field for field in self.rest if field is not self.key]
            if not self.rest:
                self._add_flat(self.key.values)
                return
        known = [field for field in self.rest if field.key and (RANK.fullmatch(field.key) or field.key == "title")]
        unknown = [field for field in self.rest if field not in known]
        # Beside a single level, a number that repeats may stand for the level above.
        unknown = [f for f in unknown if f.has_words or (len(known) < 2 and not (f.has_codes and f.is_unique))]
        if len(unknown) == 1 and not known and unknown[0].has_words:
            known, unknown = unknown, []
        if unknown or not known or any(field.has_lists for field in known):
            raise self._ask("cannot tell which fields make the tree")
        places = [place for field in known if (place := place_of_rank(field.key)) is not None]
        if len(known) == 1:
            self._add_paths(known[0]) if self.records.lines else self._add_flat(self._names_in(known[0]))
        elif len(set(places)) == len(known):
            self._add_ranks([known[places.index(place)] for place in sorted(places)])
        else:
            self._add_guessed_ranks(sorted(ranks.coarsest_first(known), key=lambda field: field.key == "name"))

    def _names_in(self, field: Field) -> Sequence[str]:
        keys = self.key.values if self.key else field.values
        return [name or key for name, key in zip(field.values, keys, strict=True)]

    def _add_headless(self) -> None:
        """The rows' repeats have to show both that the first is data and which way they run."""
        fields = self.rest
        if not fields:
            raise self._ask("no field holds names")
        if len(fields) == 2 and (pair := links.child_and_parent(*fields, is_mapping=not self.records.lines)):
            child, parent = pair
            if not self.reading.names and (child.has_codes or parent.has_codes):
                options = ("--name-field", child, "--parent-field", parent)
                if child.has_codes and parent.has_codes:
                    raise self.records.unclear("there are ids but no names", *options, "--names", "FILE-OF-NAMES")
                raise self._ask("cannot tell ids from names")
            self.builder.add_links(links.by_name(self.records, parent, child.values, self.texts))
            return
        ids = [field for field in (fields[0], fields[-1]) if field.has_codes and field.is_unique]
        if ids and len(fields) > 1 and (ids[0] is fields[0] or (len(fields) == 2 and fields[0].is_unique)):
            fields = [field for field in fields if field is not ids[0]]
        elif len(fields) > 1 and not self._starts_with_data():
            first = ", ".join(field.values[0] for field in fields if field.values[0])
            if not self.records.lines:
                raise self._ask(f"cannot tell which of {first!r} is the parent")
            raise self._ask(f"cannot tell whether {first[:80]!r} is a header, a title or part of the tree", True)
        if len(fields) == 1:
            self._add_paths(fields[0])
        else:
            self._add_guessed_ranks(ranks.coarsest_first(fields))

    def _starts_with_data(self) -> bool:
        first = {name_key(field.values[0]) for field in self.rest} - {""}
        is_outline = len(self.records) > 1 and not self.rest[0].values[1]
        return is_outline or any(name_key(value) in first for field in self.rest for value in field.values[1:])

    def _add_guessed_ranks(self, fields: Sequence[Field]) -> None:
        for upper, lower in zip(fields, fields[1:], strict=False):
            if upper.has_codes and not self.reading.names:
                raise self._ask(f"field {str(upper)!r} holds ids rather than names")
            is_filled = all(upper.values) and all(lower.values)
            if is_filled and upper.variety >= UNBRANCHED_NODES and upper.determines(lower):
                raise self._ask(f"field {str(upper)!r} nests nothing: each of its values has one of {str(lower)!r}")
        if not self.records.has_header and ranks.are_synonyms(fields):
            raise self._ask("the rows do not nest: most begin with a name of their own")
        self._add_ranks(fields)

    def _add_paths(self, field: Field) -> None:
        if ranks.has_stray_slashes(field.values):
            slashed = next(value for value in field.values if "/" in value)
            problem = f"cannot tell whether {slashed!r} is one name or, as with --ranks {field.number}, a path"
            raise self.records.unclear(problem, "--name-field", field.number)
        self._add_ranks([field])

    def _add_ranks(self, fields: Sequence[Field]) -> None:
        for row, path in enumerate(ranks.paths_in(self.records, fields)):
            self.builder.add_path(path, self.texts[row], self.records.place(row))

    def _add_flat(self, names: Sequence[str]) -> None:
        for row, name in enumerate(names):
            self.builder.add_path(name.split(" > "), self.texts[row], self.records.place(row))

    def _ask(self, problem: str, maybe_header: bool = False) -> ValueError:
        """With the likeliest options, for the user to check against the samples."""
        fields = [field for field in self.rest if field.has_words] or self.rest or self.records.fields
        finest = max(fields, key=lambda field: (bool(re.search("name|rest", field.key)), field.variety))
        lists = [field for field in self.rest if field.has_lists]
        levels = [finest]
        for field in sorted(fields, key=lambda field: -field.variety):
            if field.variety < levels[0].variety and all(field.values) and levels[0].determines(field):
                levels.insert(0, field)
        named = [field.values[0] if maybe_header and field.values[0] else str(field) for field in levels]
        if self.records.nesting and self.key and not self.reading.children:
            return self.records.unclear(problem, "--children-field", self.key.values[0])
        if lists and not self.children:
            return self.records.unclear(problem, "--name-field", named[-1], "--children-field", lists[0])
        if len(levels) > 1 and not (self.parents or self.children or self.records.nesting):
            return self.records.unclear(problem, "--ranks", *named)
        return self.records.unclear(problem, "--name-field", named[-1])
