"""Turn records into a tree, by their ranks, parents, nesting or children."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from protect.hierarchy.building import TreeBuilder
from protect.hierarchy.files import links, ranks
from protect.hierarchy.files.levels import headed_levels, headless_levels
from protect.hierarchy.files.nested import KEY, LISTED, WRAPPER
from protect.hierarchy.files.questions import NAMES_OPTION, ask, likeliest_name
from protect.hierarchy.files.records import Field, Records
from protect.hierarchy.files.sources import known_names
from protect.hierarchy.files.vocabulary import CHILDREN, CODE, IDENTIFIER, NAME, PARENT, TEXT, plain_id
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import levels_in, name_key

LEADING_WNID = re.compile(r"[a-z]\d{8} ")


def add_records(records: Records, reading: Reading, builder: TreeBuilder) -> None:
    if not len(records):
        raise ValueError(f"{records.file} holds no names.")
    _Layout(records, reading, builder).add()


class _Layout:
    """What each field is, by option or by convention. `rest` are those that may hold names."""

    def __init__(self, records: Records, reading: Reading, builder: TreeBuilder) -> None:
        self.records, self.reading, self.builder = records, reading, builder
        text = next(iter(records.choices(reading.text, TEXT)), None)
        self.texts = text.values if text else [""] * len(records)
        self.key = records.headed(KEY)
        self.ids = records.choices(reading.id, IDENTIFIER)
        self.parents = records.choices(reading.parent, PARENT)
        # In a document, children have been listed or nested by now. In a table, `children` may be a count.
        self.children = records.headed(LISTED)
        if records.lines:
            headed = records.choices(reading.children, CHILDREN)
            self.children = next((field for field in headed if reading.children or not field.has_codes), None)
        taken = (text, self.children, *self.ids, *self.parents)
        self.rest = [field for field in records.fields if field not in taken and not field.is_aside]

    def add(self) -> None:
        records, reading = self.records, self.reading
        if reading.ranks:
            fields = [records.require(wanted) for wanted in (*reading.ranks, reading.name) if wanted]
            self._add_ranks(list(dict.fromkeys(fields)))
        elif not reading.tree_fields and links.is_darwin_core(records):
            self.builder.add_links(links.of_darwin_core(records))
        elif self.parents and (reading.parent or not (records.nesting or (reading.children and self.children))):
            self._add_by_parent()
        elif records.nesting:
            self._add_nested()
        elif self.children:
            ids = [field.values for field in (*self.ids, self.key) if field]
            self.builder.add_links(links.by_children(records, ids, self.children, self._names(), self.texts))
        elif reading.name:
            if any(field.has_records for field in self.rest):
                raise ask(records, self.rest, "the records hold others, which may be their children")
            self._add_flat(self._names())
        elif not self.rest:
            raise ask(records, records.fields, "no field holds names")
        elif not records.has_header:
            self._add_headless()
        elif self.key and set(self.rest) <= {self.key, records.get("name")}:
            self._add_flat(self._names())
        else:
            self._add_levels(headed_levels(records, self.rest))

    def _names(self) -> Sequence[str]:
        """A record that lacks the name's field is called by its key."""
        field = self._name_field()
        names = field.values
        if self.key and field is not self.key:
            names = [name or key for name, key in zip(names, self.key.values, strict=True)]
        if "" in names:
            raise self.records.unclear(f"{self.records.place(names.index(''))} has no {str(field)!r}")
        if field in self.ids and field.has_codes and not (self.reading.name or self.reading.names):
            raise self.records.unclear("there are ids but no names", *NAMES_OPTION)
        return names

    def _name_field(self) -> Field:
        if self.reading.name:
            return self.records.require(self.reading.name)
        named = [field for field in self.rest if field.key == "name"]
        named = named or [field for field in self.rest if NAME.fullmatch(field.key)]
        if not named and self.reading.names and self.ids:
            return self.ids[0]
        if not named and self.key and all(self.key.values) and not self.key.has_codes:
            return self.key
        worded = [field for field in self.rest if field.has_words and field is not self.key]
        candidates = named or worded or ([self.key] if self.key else self.ids[:1] or self.rest)
        if len(candidates) != 1:
            name = likeliest_name(candidates or self.records.fields)
            raise self.records.unclear("cannot tell which field holds the names", "--name-field", name)
        return candidates[0]

    def _add_nested(self) -> None:
        if self.key and self.ids and not self.reading.name:
            # As in a COCO file, whose `images` and `categories` are not nodes as the records in them are.
            rows = zip(self.key.values, self.ids[0].values, self.records.nesting, strict=True)
            if keys := [key for key, id_, above in rows if key and not id_ and above is None]:
                likeliest = next(filter(WRAPPER.fullmatch, keys), keys[0])
                raise self.records.unclear(f"the key {likeliest!r} may be no name", "--children-field", likeliest)
        links.add_nested(self.records, self._names(), self.texts, self.builder)

    def _add_by_parent(self) -> None:
        names = self._names()
        if self.reading.names and self.ids and names is self.ids[0].values:
            self._add_bare_ids(self.ids[0], self.parents[0])
            return
        # An id may have any heading: the parents' values show which field it is.
        others = [field for field in self.rest if field.values is not names and field.is_unique]
        if pair := links.id_and_parent(self.ids if self.reading.id else self.ids + others, self.parents):
            self.builder.add_links(links.by_id(self.records, *pair, names, self.texts))
            return
        parent = next((field for field in self.parents if field.has_words), self.parents[0])
        are_ids = parent.has_codes and set(parent.values).isdisjoint(names) and not self.records.get("child")
        if are_ids and set(parent.values) <= set(links.NO_ID):
            self._add_flat(names)
        elif are_ids and not (self.reading.parent or self.reading.names):
            raise self.records.unclear(f"the values of {str(parent)!r} are no record's id", *NAMES_OPTION)
        else:
            self.builder.add_links(links.by_name(self.records, parent, names, self.texts))

    def _add_headless(self) -> None:
        pair = links.child_and_parent(self.rest, is_mapping=not self.records.lines)
        if pair is None:
            self._add_levels(headless_levels(self.records, self.rest))
            return
        child, parent = pair
        if self.reading.names:
            self._add_bare_ids(child, parent)
        elif child.has_codes and any(map(CODE.fullmatch, parent.values)):
            options = ("--id-field", child, "--parent-field", parent, *NAMES_OPTION)
            raise self.records.unclear("there are ids but no names", *options)
        elif child.has_codes or parent.has_codes:
            raise ask(self.records, self.rest, "cannot tell ids from names")
        else:
            self.builder.add_links(links.by_name(self.records, parent, child.values, self.texts))

    def _add_bare_ids(self, children: Field, parents: Field) -> None:
        """A top node may have no record, so only the file of names tells whether a parent 0 is a node or none."""
        ids, above = (list(map(plain_id, field.values)) for field in (children, parents))
        named = known_names({*ids, *above}, self.reading.names or "", self.reading)
        above = ["" if name_key(id_) in links.NO_ID and id_ not in named else id_ for id_ in above]
        self.builder.add_links(links.by_name(self.records, replace(parents, values=above), ids, self.texts))

    def _add_levels(self, fields: Sequence[Field]) -> None:
        if len(fields) > 1:
            self._add_ranks(fields)
            return
        (field,) = fields
        if problem := self._doubt_about(field.values):
            raise self.records.unclear(problem, "--name-field", field.number)
        if self.records.lines or field.key == "path":
            self._add_ranks(fields)
        else:
            self._add_flat(field.values)

    def _doubt_about(self, names: Sequence[str]) -> str | None:
        """Why the only field of names cannot be taken as it stands."""
        if 2 * sum(bool(LEADING_WNID.match(name)) for name in names) > len(names):
            return "most names begin with an id"
        if self.records.lines and ranks.has_stray_slashes(names):
            slashed = next(name for name in names if "/" in name)
            return f"cannot tell whether {slashed!r} is one name, or a path as --ranks would make it"
        if any(field.has_codes and field.is_unique for field in self.records.fields):
            ((commonest, uses),) = Counter(map(name_key, names)).most_common(1)
            if uses > 1 and commonest:
                return f"{uses} ids have the name {commonest!r}. Rename them, or let them be one class as below"
        return None

    def _add_ranks(self, fields: Sequence[Field]) -> None:
        for row, path in enumerate(ranks.paths_in(self.records, fields)):
            self.builder.add_path(path, self.texts[row], self.records.place(row))

    def _add_flat(self, names: Sequence[str]) -> None:
        for row, name in enumerate(names):
            path = levels_in(name) if self.records.lines else [name]
            self.builder.add_path(path, self.texts[row], self.records.place(row))
