"""Which nodes of an edited tree are the nodes of the old one."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from shlex import quote

from protect.hierarchy.tree import ROOT, Tree, name_key


@dataclass(frozen=True)
class Changes:
    old: Tree
    new: Tree
    destinations: dict[int, int]  # the new node of each old one that has one

    @property
    def origins(self) -> dict[int, int]:
        return {new: old for old, new in self.destinations.items()}

    @property
    def dropped(self) -> list[int]:
        return [leaf for leaf in self.old.leaf_nodes if leaf not in self.destinations]

    @property
    def added(self) -> list[int]:
        origins = self.origins
        return [leaf for leaf in self.new.leaf_nodes if leaf not in origins]

    def describe(self) -> str:
        old, new = self.old, self.new
        kept = {self.destinations[leaf] for leaf in old.leaf_nodes if leaf in self.destinations}
        pairs = [(a, b) for a, b in sorted(self.destinations.items()) if a != ROOT]
        lists = {
            "renamed": [f"{old.names[a]} to {new.names[b]}" for a, b in pairs if old.names[a] != new.names[b]],
            "moved": [new.names[b] for a, b in pairs if self.destinations.get(old.parents[a]) != new.parents[b]],
            "dropped": [old.names[leaf] for leaf in self.dropped],
            "added": [new.full_name(leaf) for leaf in self.added],
        }
        parts = [
            f"{verb} {len(names):,} ({', '.join(names[:5])}{', …' * (len(names) > 5)})"
            for verb, names in lists.items()
            if names
        ]
        return "; ".join([f"Kept {len(kept):,} leaves", *parts])


def compare_trees(
    old: Tree, new: Tree, rename: Mapping[str, str], drop: Collection[str], trained: Collection[int]
) -> Changes:
    """A node is the same where its path, else its name, else its prompt text is, or where `rename` says so.

    It is an error if one of the `trained` leaves may have been renamed or replaced, and neither was said.
    """
    dropped = {old.find(name) for name in drop}
    destinations = {ROOT: ROOT} | {old.find(before): new.find(after) for before, after in rename.items()}
    by_text = defaultdict(list)
    for leaf in new.leaf_nodes:
        by_text[name_key(new.texts[leaf])].append(leaf)

    def by_path(node: int) -> list[int]:
        path = old.path(node)
        found = [other for other in new.ending_in(path) if len(new.lineage(other)) == len(path)]
        return [other for other in found if bool(new.children_of[other]) == bool(old.children_of[node])]

    def by_name(node: int) -> list[int]:
        found = new.ending_in([old.names[node]])
        alike = [other for other in found if bool(new.children_of[other]) == bool(old.children_of[node])]
        return alike or found

    # Leaves choose first, and surer signs before weaker ones.
    nodes = [*old.leaf_nodes, *(node for node in range(1, len(old)) if old.children_of[node])]
    claimed, taken = set(destinations.values()), set[int]()

    def is_free(other: int, node: int, is_by_path: bool) -> bool:
        """A class that another is renamed to stays, so that the two are merged."""
        is_itself = is_by_path or old.ending_in([new.names[other]]) == [node]
        return other not in taken and (other not in claimed or is_itself)

    for candidates in (by_path, by_name, lambda node: by_text[name_key(old.texts[node])]):
        for node in nodes:
            if node in destinations or node in dropped:
                continue
            free = [other for other in candidates(node) if is_free(other, node, candidates is by_path)]
            if len(free) > 1 and node in trained:
                options = " or ".join(repr(new.full_name(other)) for other in free[:3])
                raise ValueError(f"{old.full_name(node)!r} could now be {options}. Say which with --rename OLD NEW.")
            if len(free) == 1:
                destinations[node] = free[0]
                taken.add(free[0])
    changes = Changes(old, new, destinations)
    _refuse_unsaid_renames(changes, set(trained) - dropped)
    return changes


def _refuse_unsaid_renames(changes: Changes, trained: set[int]) -> None:
    old, new = changes.old, changes.new
    if 2 * len(changes.dropped) > len(old.leaf_nodes):  # another taxonomy, and no edit of this one
        return
    arrivals = {new.parents[leaf]: leaf for leaf in reversed(changes.added)}
    for leaf in changes.dropped:
        if leaf in trained and (heir := arrivals.get(changes.destinations.get(old.parents[leaf], -1))):
            before, after = old.names[leaf], new.names[heir]
            raise ValueError(
                f"{before!r} has left the tree and {after!r} is new in its place. If they are one class, add "
                f"--rename {quote(before)} {quote(after)}. To forget its photos, add --drop {quote(before)}."
            )
