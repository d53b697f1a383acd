"""A tree as a parent array, with the batched reductions that everything else is built from."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

ROOT = 0
ROOT_NAME = "root"
PATH_SEPARATOR = " > "


def name_key(name: str) -> str:
    """Names are the same whatever their letter case, Unicode form, underscores, spacing and final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split()).rstrip(". ")


def levels_in(path: str) -> list[str]:
    """The names in `A > B`, whatever kind of space stands around the sign."""
    return re.split(r"\s>\s", path)


def suggestion(name: str, known: Iterable[str]) -> str:
    by_key = {name_key(other): other for other in known}
    near = get_close_matches(name_key(name), by_key, 1, cutoff=0.5)
    return f" The nearest is {by_key[near[0]]!r}." if near else ""


class Tree(nn.Module):
    """Node 0 is the root and parents come before their children. Label i is the leaf `leaves[i]`.

    `names` are for people and `texts` for the model. Either may repeat: only an id identifies a node.
    A tensor over nodes has them on its last axis, the root included.
    """

    parent: Tensor  # the root is its own parent
    depth: Tensor
    leaves: Tensor
    is_leaf: Tensor
    start: Tensor  # in depth-first order, a node's subtree is the range [start, end)
    end: Tensor

    def __init__(
        self,
        parents: Sequence[int],
        names: Sequence[str],
        texts: Sequence[str] | None = None,
        leaves: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        count = len(parents)
        self.parents = [ROOT, *parents[1:]]
        self.names, self.texts = list(names), list(names if texts is None else texts)
        if count < 2 or any(not 0 <= parents[node] < node for node in range(1, count)):
            raise ValueError("A tree needs a root and at least one more node, each listed after its parent.")
        if not count == len(self.names) == len(self.texts):
            raise ValueError(f"A tree of {count} nodes needs as many names and texts.")

        size, depth, start, next_free = [1] * count, [0] * count, [0] * count, [1] * count
        for node in range(count - 1, 0, -1):
            size[parents[node]] += size[node]
        for node in range(1, count):
            above = parents[node]
            depth[node], start[node] = depth[above] + 1, next_free[above]
            next_free[above] += size[node]
            next_free[node] = start[node] + 1
        childless = [node for node in range(count) if size[node] == 1]
        self.leaf_nodes = childless if leaves is None else list(leaves)
        if sorted(self.leaf_nodes) != childless:
            raise ValueError("`leaves` must list each childless node once.")
        self.height = max(depth)

        arrays = {"parent": self.parents, "depth": depth, "leaves": self.leaf_nodes, "start": start}
        for name, values in arrays.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.register_buffer("end", self.start + torch.tensor(size), persistent=False)
        self.register_buffer("is_leaf", torch.tensor(size) == 1, persistent=False)

    @classmethod
    def flat(cls, names: Sequence[str]) -> "Tree":
        return cls([ROOT] * (len(names) + 1), [ROOT_NAME, *names])

    def __len__(self) -> int:
        return len(self.parents)

    @property
    def is_flat(self) -> bool:
        return self.height == 1

    @property
    def leaf_texts(self) -> list[str]:
        return [self.texts[node] for node in self.leaf_nodes]

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {"parents": self.parents, "names": self.names, "texts": self.texts, "leaves": self.leaf_nodes}

    def pruned_to(self, leaves: Sequence[int], leaf_texts: Sequence[str] | None = None) -> "Tree":
        """The tree above these nodes, which become its leaves in this order."""
        kept = sorted({ROOT, *(node for leaf in leaves for node in self.lineage(leaf))})
        new_id = {node: index for index, node in enumerate(kept)}
        texts = dict(zip(leaves, leaf_texts, strict=True)) if leaf_texts else {}
        return Tree(
            [new_id[self.parents[node]] for node in kept],
            [self.names[node] for node in kept],
            [texts.get(node, self.texts[node]) for node in kept],
            [new_id[leaf] for leaf in leaves],
        )

    # Single nodes, on the host.

    @cached_property
    def children_of(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in self.parents]
        for node in range(1, len(self)):
            children[self.parents[node]].append(node)
        return children

    def lineage(self, node: int) -> list[int]:
        """From the top of the tree down to the node, without the root."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def path(self, node: int) -> list[str]:
        return [self.names[above] for above in self.lineage(node)]

    def full_name(self, node: int) -> str:
        return PATH_SEPARATOR.join(self.path(node))

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        nodes = defaultdict(list)
        for node in range(1, len(self)):
            nodes[name_key(self.names[node])].append(node)
        return dict(nodes)

    def ending_in(self, names: Sequence[str]) -> list[int]:
        """The nodes whose path ends in these names."""
        keys = [name_key(name) for name in names]
        found = self._by_name.get(keys[-1], [])
        return [node for node in found if len(keys) == 1 or list(map(name_key, self.path(node)[-len(keys) :])) == keys]

    def matches(self, name: str) -> list[int]:
        """The nodes called `name`, or whose path ends as `bird > crane` or `bird/crane` does."""
        spellings = ([name], levels_in(name), name.split(">"), name.split("/"))
        return next(filter(None, map(self.ending_in, spellings)), [])

    def find(self, name: str, above: Sequence[str] = (), prefer_leaf: bool = True) -> int:
        """The one node meant. `above` are names over it, such as its folders, which settle a repeated name."""
        endings = (self.ending_in([*above[first:], name]) for first in range(len(above)))
        found = next(filter(None, endings), None) or self.matches(name)
        if not found:
            raise ValueError(f"{name!r} is not in the tree.{suggestion(name, self.names[1:])}")
        # A leaf that repeats an ancestor's name (Gorilla > gorilla) is no cause for doubt.
        if not set(found) <= set(self.lineage(found[-1])):
            options = " or ".join(repr(self.full_name(node)) for node in found[:5])
            raise ValueError(f"{name!r} names {len(found)} nodes of the tree. Write {options}.")
        return found[-1 if prefer_leaf else 0]

    # Batched, on the tree's device, in time and memory linear in the tree.

    def labels_of(self, leaves: Tensor) -> Tensor:
        """The label of each of these leaf nodes."""
        labels = torch.arange(len(self.leaves), device=self.leaves.device)
        return torch.zeros_like(self.parent).index_copy_(0, self.leaves, labels)[leaves]

    def contains(self, above: Tensor, below: Tensor) -> Tensor:
        """Whether each of `below` is in the subtree of `above`, itself included. The two broadcast."""
        return (self.start[above] <= self.start[below]) & (self.start[below] < self.end[above])

    def on_path(self, nodes: Tensor) -> Tensor:
        """[len(nodes), node]: each one's ancestors, itself and the root."""
        position = self.start[nodes, None]
        return (self.start <= position) & (position < self.end)

    def beneath(self, nodes: Tensor) -> Tensor:
        """[len(nodes), node]: each one's subtree, itself included."""
        return (self.start[nodes, None] <= self.start) & (self.start < self.end[nodes, None])

    def sum_along_paths(self, values: Tensor) -> Tensor:
        """For each node, the sum of integer values over itself and its ancestors."""
        changes = values.new_zeros(*values.shape[:-1], len(self) + 1)
        changes.index_add_(-1, self.start, values).index_add_(-1, self.end, -values)
        return changes.cumsum(-1)[..., self.start]

    def sum_of_leaves(self, values: Tensor) -> Tensor:
        """For each node, the sum over its leaves of values given by label."""
        placed = values.new_zeros(*values.shape[:-1], len(self) + 1, dtype=torch.float64)
        running = placed.index_copy_(-1, self.start[self.leaves] + 1, values.double()).cumsum(-1)
        return (running[..., self.end] - running[..., self.start]).to(values.dtype)

    def best_of_leaves(self, values: Tensor) -> Tensor:
        """For each node, the largest over its leaves of values given by label: its score by tree."""
        scores = values.new_full((*values.shape[:-1], len(self)), -torch.inf).index_copy(-1, self.leaves, values)
        for _ in range(self.height):
            scores = torch.where(self.is_leaf, scores, self.reduce_children(scores, "amax"))
        return scores

    def reduce_children(self, values: Tensor, reduction: str) -> Tensor:
        """For each node, the `sum` or `amax` of its children's values; 0 for a leaf."""
        below = values[..., 1:]
        if reduction == "sum":
            return torch.zeros_like(values).index_add(-1, self.parent[1:], below)
        parents = self.parent[1:].expand_as(below)
        return torch.zeros_like(values).scatter_reduce(-1, parents, below, reduction, include_self=False)
