"""Answers by tree: whatever the level asked for, the answer lies on the best leaf's path."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from protect.hierarchy.cuts import cut_from_dropped
from protect.hierarchy.tree import ROOT, Tree

Ranking = list[tuple[int, float]]  # nodes with their probabilities, the answer first
NOVEL_DOUBT = 0.15  # past this chance of a missing class, a hedged answer is no leaf


class Doubt(NamedTuple):
    """For each image, the chances that it is of no leaf of the tree."""

    unrelated: Tensor  # it is of nothing in the tree
    novel: Tensor  # if related, it is of a missing sibling of the leaf that it seems to be

    @property
    def known(self) -> Tensor:
        return (1 - self.unrelated) * (1 - self.novel)

    @classmethod
    def none(cls, count: int) -> "Doubt":
        return cls(torch.zeros(count), torch.zeros(count))


def node_probabilities(tree: Tree, leaf_logits: Tensor, doubt: Doubt) -> Tensor:
    """[image, node]: the sum of each node's leaves' probabilities, and of its missing children's."""
    known = tree.sum_of_leaves(leaf_logits.double().softmax(-1)).clamp(0, 1)
    return known * (1 - doubt.unrelated[:, None]) * (1 - doubt.novel[:, None] * tree.is_leaf)


def may_answer(tree: Tree, doubt: Doubt) -> Tensor:
    """[image, node]: a hedged answer names nothing for an unrelated image, and no leaf for a novel one."""
    return (doubt.unrelated[:, None] < 0.5) & ~((doubt.novel[:, None] > NOVEL_DOUBT) & tree.is_leaf)


def cut_at_depth(tree: Tree, depth: int | Tensor) -> Tensor:
    """The nodes at that depth, and the leaves above it."""
    return cut_from_dropped(tree, tree.depth == depth)


class Decision(NamedTuple):
    probabilities: Tensor  # [image, node]
    familiar: Tensor  # whether it is more likely of one of the options than of none
    answers: Tensor
    best: Tensor  # the leaf, as a node
    rivals: Tensor  # the nodes that an answer is ranked among


class Decoder:
    """Chooses among `options`: the leaves unless given.

    Leaves under none of them are never the answer, and keep `unlisted_weight` of their odds. With a `threshold`,
    the answer moves up the path until its probability exceeds that, at worst to the root.
    """

    def __init__(
        self,
        tree: Tree,
        options: Sequence[int] | None = None,
        threshold: float | None = None,
        unlisted_weight: float = 0.0,
    ) -> None:
        self.tree, self.threshold = tree, threshold
        self.options = torch.zeros_like(tree.is_leaf)
        self.options[tree.leaf_nodes if options is None else list(options)] = True
        self._unlisted = tree.sum_along_paths(self.options.int())[tree.leaves] == 0
        self._log_weights = torch.where(self._unlisted, unlisted_weight, 1.0).log()

    def decide(self, leaf_logits: Tensor, doubt: Doubt) -> Decision:
        """Tensor operations alone, which an export traces."""
        tree, leaf_logits = self.tree, leaf_logits + self._log_weights
        probabilities = node_probabilities(tree, leaf_logits, doubt)
        best = tree.leaves[leaf_logits.masked_fill(self._unlisted, -torch.inf).argmax(-1)]
        answers, rivals = self._deepest(tree.on_path(best) & self.options), self.options
        # An unknown kind of apple is none of the leaves, but it is an Apple.
        listed = leaf_logits.softmax(-1).masked_fill(self._unlisted, 0).sum(-1)
        listed = listed * doubt.known.where(tree.is_leaf[answers], 1 - doubt.unrelated)
        if self.threshold is not None:
            sure = self._deepest(tree.on_path(answers) & (probabilities > self.threshold) & may_answer(tree, doubt))
            coarser = cut_at_depth(tree, tree.depth[sure, None].clamp(min=1))
            answers, rivals = sure, torch.where((sure == answers)[:, None], rivals, coarser)

        probabilities[:, ROOT] = 1  # "anything" is always right
        return Decision(probabilities, listed > 0.5, answers, best, rivals)

    def __call__(self, leaf_logits: Tensor, doubt: Doubt, top: int = 1) -> tuple[list[Ranking], list[bool]]:
        """Each image's ranking, and whether it is familiar."""
        probabilities, familiar, answers, _, rivals = self.decide(leaf_logits, doubt)
        ranks = probabilities.masked_fill(~rivals, -1).scatter(1, answers[:, None], 2)
        ranks, nodes = ranks.topk(min(top, len(self.tree)))
        rows = zip(nodes.tolist(), probabilities.gather(1, nodes).tolist(), (ranks >= 0).sum(-1).tolist(), strict=True)
        rankings = [list(zip(nodes, values, strict=True))[:count] for nodes, values, count in rows]
        return rankings, familiar.tolist()

    def _deepest(self, mask: Tensor) -> Tensor:
        return torch.where(mask, self.tree.depth, self.tree.depth[ROOT]).argmax(-1)
