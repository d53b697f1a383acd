"""A closer look at a classifier on a tree: by depth, by node, how bad its mistakes are, and what hedging buys."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from protect.hierarchy.decoding import Doubt, cut_at_depth, may_answer, node_probabilities
from protect.hierarchy.metrics import Outcomes, best_in_cut, percent
from protect.hierarchy.tree import Tree

CURVE_THRESHOLDS = [step / 20 for step in range(19)] + [0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999]


def common_ancestors(tree: Tree, first: Tensor, second: Tensor) -> Tensor:
    """The lowest common ancestor of each pair."""
    for _ in range(tree.height):
        first = torch.where(tree.contains(first, second), first, tree.parent[first])
    return first


def heights(tree: Tree) -> Tensor:
    """The most steps from each node down to a leaf."""
    steps = [0] * len(tree)
    for node in range(len(tree) - 1, 0, -1):
        steps[tree.parents[node]] = max(steps[tree.parents[node]], steps[node] + 1)
    return torch.tensor(steps)


def wilson_interval(right: int, count: int) -> list[float]:
    """The percentages between which the true share lies, 19 times in 20."""
    z = 1.96
    centre, margin = right + z**2 / 2, z * (right * (count - right) / count + z**2 / 4) ** 0.5
    return [100 * min(max((centre + side * margin) / (count + z**2), 0), 1) for side in (-1, 1)]


class Mistakes:
    """All by tree, from each image's leaf and best leaf."""

    def __init__(self, tree: Tree, outcomes: Outcomes) -> None:
        self.tree = tree = Tree(**tree.to_dict())  # on the CPU, like the outcomes
        self.target, self.predicted = outcomes.target, outcomes.predicted
        self.meeting = common_ancestors(tree, self.target, self.predicted)
        self.severities = heights(tree)[self.meeting]

    def _beneath(self, nodes: Tensor) -> Tensor:
        """For each node, how many of `nodes` are in its subtree."""
        running = (self.tree.start[nodes] + 1).bincount(minlength=len(self.tree) + 1).cumsum(0)
        return running[self.tree.end] - running[self.tree.start]

    def by_node(self) -> tuple[list[int], list[float | None]]:
        """Each node's images, and the percentage of them whose best leaf is beneath it too."""
        images, right = self._beneath(self.target).tolist(), self._beneath(self.meeting).tolist()
        return images, [100 * hits / count if count else None for hits, count in zip(right, images, strict=True)]

    def by_leaf(self) -> list[tuple[int, int, int, int, tuple[int, int] | None]]:
        """Each leaf, its images, its answers, the right ones, and the leaf that it is most taken for and how often."""
        targets, answers = self.target.tolist(), self.predicted.tolist()
        images, given, pairs = Counter(targets), Counter(answers), Counter(zip(targets, answers, strict=True))
        rivals = {leaf: (other, count) for (leaf, other), count in reversed(pairs.most_common()) if other != leaf}
        return [(leaf, images[leaf], given[leaf], pairs[leaf, leaf], rivals.get(leaf)) for leaf in self.tree.leaf_nodes]

    def by_depth(self) -> list[float]:
        agreed, is_right = self.tree.depth[self.meeting], self.target == self.predicted
        return [percent(is_right | (agreed >= depth)) for depth in range(1, self.tree.height + 1)]

    def summary(self) -> dict[str, Any]:
        """Hierarchical precision and recall count shared ancestors, leaving out those that every leaf has."""
        tree, is_wrong = self.tree, self.target != self.predicted
        trunk = int((tree.sum_of_leaves(torch.ones(len(tree.leaves))) == len(tree.leaves)).sum()) - 1
        shared, claimed, actual = (
            int((tree.depth[nodes] - trunk).sum()) for nodes in (self.meeting, self.predicted, self.target)
        )
        return {
            "mistake_severity": self.severities[is_wrong].double().mean().item() if is_wrong.any() else None,
            "hierarchical_precision": 100 * shared / max(claimed, 1),
            "hierarchical_recall": 100 * shared / max(actual, 1),
            "hierarchical_f1": 200 * shared / max(claimed + actual, 1),
        }

    def worst_confusions(self, count: int) -> list[tuple[int, int, list[int]]]:
        """(leaf, mistaken for, the images' indices), by how often times how severe."""
        (wrong,) = (self.target != self.predicted).nonzero(as_tuple=True)
        pairs = list(zip(self.target[wrong].tolist(), self.predicted[wrong].tolist(), strict=True))
        harm: Counter[tuple[int, int]] = Counter()
        for pair, severity in zip(pairs, self.severities[wrong].tolist(), strict=True):
            harm[pair] += severity
        return [
            (*pair, [image for image, other in zip(wrong.tolist(), pairs, strict=True) if other == pair])
            for pair, _ in harm.most_common(count)
        ]


def right_by_depth(tree: Tree, logits: Tensor, targets: Tensor) -> Tensor:
    """[depth]: how many images are right by name among the nodes of each level."""
    winners = torch.stack([best_in_cut(logits, cut_at_depth(tree, depth)) for depth in range(1, tree.height + 1)])
    return tree.contains(winners, targets).sum(-1)


def hedged(tree: Tree, leaf_logits: Tensor, doubt: Doubt, targets: Tensor, thresholds: Sequence[float]) -> Tensor:
    """[3, image, threshold]: whether the hedged answer is right, whether it is a leaf, and its depth."""
    best = tree.leaves[leaf_logits.argmax(-1)]
    candidates = tree.on_path(best) & (tree.depth > 0) & may_answer(tree, doubt)
    along_path = node_probabilities(tree, leaf_logits, doubt).where(candidates, -1).topk(tree.height).values
    depths = (along_path[..., None] > torch.tensor(thresholds, dtype=torch.float64)).sum(1)
    is_right = depths <= tree.depth[common_ancestors(tree, best, targets), None]
    return torch.stack([is_right, depths == tree.depth[best, None], depths]).double()
