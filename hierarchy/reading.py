"""What is what in a user's files. The command line imports this, so it imports nothing heavy."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

WORDNET = "wordnet"  # stands in the place of a tree file


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A field is a heading, a key of JSON or YAML records, or a column's number from 1.

    One `Reading` serves a tree file and a list together: each takes the options that concern it.
    """

    # In a tree file.
    id: str | None = None
    parent: str | None = None
    children: str | None = None
    name: str | None = None
    text: str | None = None
    ranks: Sequence[str] = ()  # coarsest first; they also label a list that has these fields
    # In a list of images.
    path: str | None = None
    label: str | None = None
    group: str | None = None
    image_folder: str | os.PathLike[str] | None = None
    # A file of ids and names, for a tree, a list or class folders that have only the ids.
    names: str | os.PathLike[str] | None = None
    skip_unknown: bool = False  # pass over images whose class is not in the tree
    skip_unreadable: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "ranks", (self.ranks,) if isinstance(self.ranks, str) else tuple(self.ranks))
        if self.ranks and (self.parent or self.children):
            raise ValueError("A tree is given either by ranks or by a parent or children field, not by both.")

    @property
    def tree_fields(self) -> list[str]:
        return [field for field in (self.id, self.parent, self.children, self.name, self.text, *self.ranks) if field]

    @property
    def fields(self) -> list[str]:
        return self.tree_fields + [field for field in (self.path, self.label, self.group) if field]
