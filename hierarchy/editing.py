"""Edit a tree without its file: rename, drop and add classes."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from protect.hierarchy.building import TreeBuilder
from protect.hierarchy.changes import Changes
from protect.hierarchy.tree import ROOT, Tree, levels_in, name_key


class TreeEditor:
    """A node that takes a sibling's name is merged with it. A new name that is a path, `A > B`, moves the node."""

    def __init__(self, old: Tree, rename: Mapping[str, str], drop: Collection[str]) -> None:
        self._old, self._builder, self._destinations = old, TreeBuilder(), {ROOT: ROOT}
        renamed = {old.find(before): levels_in(after) for before, after in rename.items()}
        dropped = {old.find(name) for name in drop}
        if both := dropped & renamed.keys():
            raise ValueError(f"{old.names[min(both)]!r} cannot be both renamed and dropped.")

        self._paths: dict[int, list[str]] = {ROOT: []}
        for node in range(1, len(old)):
            names = _from_the_top(renamed.get(node, [old.names[node]]), old, renamed)
            above = self._paths.get(old.parents[node]) if len(names) == 1 else []
            if node not in dropped and above is not None:
                self._paths[node] = [*above, *names]
        # An inner node stays only while a leaf is beneath it.
        beneath = {_key(self._paths[leaf][:end]) for leaf in old.leaf_nodes for end in self._ends(leaf)}
        kept = [node for node, path in self._paths.items() if node and _key(path) in beneath]
        if not kept:
            raise ValueError("That would drop every class.")
        texts = {_key(self._paths[node]): self._text(node) for node in sorted(kept, key=lambda n: n not in renamed)}
        for node in kept:
            self._destinations[node] = self._builder.add_path(self._paths[node], texts[_key(self._paths[node])])

    def _ends(self, node: int) -> range:
        return range(1, len(self._paths.get(node, ())) + 1)

    def _text(self, node: int) -> str:
        """Its own prompt text, if it has one, in which the new name replaces the old."""
        name, text = self._old.names[node], self._old.texts[node]
        if text == name:
            return ""
        return self._paths[node][-1] + text.removeprefix(name) if text.startswith((f"{name},", f"{name} ")) else text

    def add(self, paths: Iterable[Sequence[str]]) -> None:
        """A path may begin below the top of the tree, as `Apple > Jazz` does."""
        tree = self._builder.build()
        for names in paths:
            known = next((end for end in range(len(names) - 1, 0, -1) if tree.ending_in(names[end - 1 : end])), 0)
            above = tree.path(tree.find(names[known - 1], names[: known - 1], prefer_leaf=False)) if known else []
            self._builder.add_path([*above, *names[known:]])

    @property
    def changes(self) -> Changes:
        new = self._builder.build()
        if len(new) <= len(self._builder.names):
            raise ValueError("The only node at the top of a tree cannot be called 'root'.")
        return Changes(self._old, new, self._destinations)


def _from_the_top(names: list[str], old: Tree, renamed: Mapping[int, list[str]]) -> list[str]:
    """A path may begin at any node, under the name that it had."""
    if len(names) == 1 or not (found := old.ending_in(names[:1])):
        return names
    first = next((node for node in found if old.parents[node] == ROOT), None) or old.find(names[0], prefer_leaf=False)
    return [*(renamed.get(node, [old.names[node]])[-1] for node in old.lineage(first)), *names[1:]]


def _key(path: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(name_key, path))
