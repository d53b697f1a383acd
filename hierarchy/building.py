"""Grow a tree from paths or from child-parent links, within stated limits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from protect.hierarchy.tree import ROOT, ROOT_NAME, Tree, name_key

MAX_NODES = 500_000
MAX_DEPTH = 100
MAX_NAME_LENGTH = 300
MAX_CHARACTERS = 50_000_000


@dataclass(frozen=True, slots=True)
class Link:
    """One row of a child-parent table. `child` and `parent` are ids; a top-level node has no parent."""

    child: str
    parent: str
    name: str
    text: str = ""
    place: str = ""
    under: Sequence[str] = ()  # names above a node that has no parent


class TreeBuilder:
    """Each `place` says where in the user's file a node came from, for error messages."""

    def __init__(self) -> None:
        self._parents, self._names, self._depths = [ROOT], [ROOT_NAME], [0]
        self._texts: dict[int, str] = {}
        self._ids: dict[tuple[int, str], int] = {}
        self._characters = 0

    @property
    def is_empty(self) -> bool:
        return len(self._parents) == 1

    @property
    def names(self) -> list[str]:
        return self._names[1:]

    def add(self, parent: int, name: str, text: str = "", place: str = "") -> int:
        """The child of `parent` with this name, made if it is new."""
        where = f"{place}: " if place else ""
        if max(len(name), len(text)) > MAX_NAME_LENGTH:
            raise ValueError(f"{where}{name[:40]!r} has a name or text of over {MAX_NAME_LENGTH} characters.")
        name = " ".join(name.split())
        key = (parent, name_key(name))
        if not key[1]:
            raise ValueError(f"{where}a node has no name.")
        if key not in self._ids:
            if len(self._parents) >= MAX_NODES:
                raise ValueError(f"{where}the tree has more than {MAX_NODES:,} nodes.")
            self._characters += len(name) + len(text)
            if self._characters > MAX_CHARACTERS:
                raise ValueError(f"{where}the tree's names and texts have more than {MAX_CHARACTERS:,} characters.")
            if self._depths[parent] >= MAX_DEPTH:
                raise ValueError(f"{where}{name!r} lies more than {MAX_DEPTH} levels deep.")
            self._ids[key] = len(self._parents)
            self._parents.append(parent)
            self._names.append(name)
            self._depths.append(self._depths[parent] + 1)
        node = self._ids[key]
        if text and name_key(self._texts.setdefault(node, text)) != name_key(text):
            raise ValueError(f"{where}{name!r} has two prompt texts, {self._texts[node]!r} and {text!r}.")
        return node

    def add_path(self, names: Sequence[str], text: str = "", place: str = "") -> int:
        node = ROOT
        for name in names[:-1]:
            node = self.add(node, name, place=place)
        return self.add(node, names[-1], text, place)

    def add_links(self, links: Iterable[Link]) -> None:
        by_id: dict[str, Link] = {}
        for link in links:
            first = by_id.setdefault(name_key(link.child), link)
            if len(by_id) > MAX_NODES:
                raise ValueError(f"{link.place}: the tree has more than {MAX_NODES:,} nodes.")
            if name_key(first.name) != name_key(link.name):
                raise ValueError(f"{link.place}: {link.name!r} has the same id as {first.name!r}, {link.child}.")
            if name_key(first.parent) != name_key(link.parent):
                raise ValueError(
                    f"{link.place}: {link.name!r} has a second parent, {link.parent!r}, after {first.parent!r}. "
                    "If they are two things with one name, list paths (A > B > C) or give each row an id."
                )
        nodes = {"": ROOT}
        for link in by_id.values():
            chain: dict[str, Link] = {}
            key, step = name_key(link.child), link
            while key not in nodes:
                if key in chain:
                    cycle = " -> ".join(other.name for other in [*chain.values(), chain[key]][-8:])
                    raise ValueError(f"{chain[key].place}: {chain[key].name!r} is its own ancestor ({cycle}).")
                chain[key] = step = by_id.get(key) or Link(step.parent, "", step.parent, place=step.place)
                key = name_key(step.parent)
            for child, step in reversed(chain.items()):
                parent = self.add_path(step.under, place=step.place) if step.under else nodes[name_key(step.parent)]
                nodes[child] = self.add(parent, step.name, step.text, step.place)

    def rename(self, new_names: Mapping[str, str]) -> None:
        """For when all nodes have been added, under their ids."""
        self._names[1:] = [new_names.get(name, name) for name in self.names]

    def build(self) -> Tree:
        parents, names, texts = self._parents, self._names, self._prompt_texts()
        # A lone top-level node called "root" is the root itself.
        if len(parents) > 2 and parents.count(ROOT) == 2 and name_key(names[1]) == ROOT_NAME:
            return Tree([max(parent - 1, ROOT) for parent in parents[1:]], names[1:], texts[1:])
        return Tree(parents, names, texts)

    def _prompt_texts(self) -> list[str]:
        """A name that repeats is told apart by as many ancestors as that takes: `boot, a type of men shoe`."""
        parents, names = self._parents, self._names
        texts = [self._texts.get(node, name) for node, name in enumerate(names)]
        # A node that repeats its parent's name (Gorilla > gorilla) is never weighed against it.
        distinct = [node for node in range(1, len(names)) if name_key(names[node]) != name_key(names[parents[node]])]
        reached, kinds = list(parents), [""] * len(names)
        while True:
            uses = Counter(name_key(texts[node]) for node in distinct)
            repeated = [n for n in distinct if uses[name_key(texts[n])] > 1 and reached[n] and n not in self._texts]
            if not repeated:
                break
            for node in repeated:
                kinds[node], reached[node] = f"{names[reached[node]]} {kinds[node]}".strip(), parents[reached[node]]
                texts[node] = f"{names[node]}, a type of {kinds[node]}"
        for node in sorted(set(range(1, len(names))) - set(distinct) - set(self._texts)):
            texts[node] = texts[parents[node]] if kinds[parents[node]] else names[node]
        return texts


def tree_from_paths(paths: Iterable[Sequence[str]]) -> Tree:
    builder = TreeBuilder()
    for path in paths:
        builder.add_path(path)
    return builder.build()
