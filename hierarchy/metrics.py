"""Leaf accuracy, HCA and MTA, by name and by tree, from one [image, node] logit matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from protect.hierarchy.tree import Tree


@dataclass(frozen=True)
class Outcomes:
    """One row an image."""

    target: Tensor  # its leaf, as a node
    predicted: Tensor  # the best leaf, as a node
    consistent: Tensor  # by name: the best leaf is right, and so is the best child of every ancestor
    cuts_by_name: Tensor  # the share of cuts answered rightly
    cuts_by_tree: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        return cls(*(torch.cat([getattr(part, field.name).cpu() for part in parts]) for field in fields(cls)))

    def summary(self, tree: Tree) -> dict[str, Any]:
        """Percentages. A flat tree has no hierarchy to score."""
        leaf = percent(self.predicted == self.target)
        if tree.is_flat:
            return {"leaf_accuracy": leaf}
        return {
            "leaf_accuracy": leaf,
            "by_name": {"hca": percent(self.consistent), "mta": percent(self.cuts_by_name)},
            # By tree, every answer lies on the best leaf's path.
            "by_tree": {"hca": leaf, "mta": percent(self.cuts_by_tree)},
        }


@dataclass(frozen=True)
class Evaluation:
    tree: Tree
    tuned: Outcomes
    zero_shot: Outcomes | None = None
    zero_shot_stride: int = 1  # zero-shot CLIP saw every nth image
    names_inner_nodes: bool = True

    def metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = self.tuned.summary(self.tree) | {"images": len(self.tuned.target)}
        if not self.names_inner_nodes:
            metrics.pop("by_name", None)
        if self.zero_shot:
            metrics["zero_shot"] = self.zero_shot.summary(self.tree) | {"images": len(self.zero_shot.target)}
            tuned_there = percent((self.tuned.predicted == self.tuned.target)[:: self.zero_shot_stride])
            metrics["below_zero_shot"] = tuned_there < metrics["zero_shot"]["leaf_accuracy"]
        return metrics


def scores_of(metrics: Mapping[str, Any]) -> dict[str, float]:
    scores = {"leaf accuracy": metrics["leaf_accuracy"]} if "leaf_accuracy" in metrics else {}
    for scoring in ("by_name", "by_tree"):
        for name, value in metrics.get(scoring, {}).items():
            scores[f"{name.upper()} {scoring.replace('_', ' ')}"] = value
    return scores


def percent(values: Tensor) -> float:
    return 100 * values.double().mean().item()


def best_leaves(tree: Tree, logits: Tensor) -> Tensor:
    return tree.leaves[logits[:, tree.leaves].argmax(-1)]


def best_in_cut(logits: Tensor, cut: Tensor) -> Tensor:
    # Clamped, so that a node of the cut wins even where they are all at -inf.
    return logits.clamp(min=torch.finfo(logits.dtype).min).masked_fill_(~cut, -torch.inf).argmax(-1)


def wins_every_step(tree: Tree, logits: Tensor, targets: Tensor, path: Tensor) -> Tensor:
    """Whether each node above an image's leaf, and the leaf, wins among its siblings. A tie goes to the first."""
    by_depth = logits.new_zeros(len(logits), tree.height + 1)
    by_depth.scatter_add_(1, tree.depth.expand_as(logits), logits.where(path, 0))  # a path has one node a depth
    to_beat = by_depth.index_select(1, tree.depth)
    comes_first = tree.end <= tree.start[targets, None]
    beats = (logits > to_beat) | (comes_first & (logits == to_beat))
    return ~(beats & path.index_select(1, tree.parent)).any(-1)


def judge(tree: Tree, logits: Tensor, targets: Tensor, cuts: Tensor) -> Outcomes:
    """Score a batch whose targets are leaves on `cuts`, [cut, node], without waiting for the device."""
    predicted, path = best_leaves(tree, logits), tree.on_path(targets)
    winners = torch.stack([best_in_cut(logits, cut) for cut in cuts], dim=1)
    # By tree, a cut is answered rightly where it passes through a node above both leaves.
    cuts_by_tree = cuts.sum(0).where(path & tree.on_path(predicted), 0).sum(-1)
    return Outcomes(
        target=targets,
        predicted=predicted,
        consistent=wins_every_step(tree, logits, targets, path) & (predicted == targets),
        cuts_by_name=tree.contains(winners, targets[:, None]).double().mean(-1),
        cuts_by_tree=cuts_by_tree.double() / len(cuts),
    )


def macro_f1(targets: Tensor, predicted: Tensor) -> float:
    """The mean F1 of the classes that have test images, in percent."""
    size = int(torch.maximum(targets.max(), predicted.max())) + 1
    actual, claimed, hits = (x.bincount(minlength=size) for x in (targets, predicted, targets[targets == predicted]))
    return percent((2 * hits / (actual + claimed))[actual > 0])


def baseline_stride(images: int) -> int:
    """A baseline that needs a pass of its own over the images gets about 250 of them, to keep that pass short."""
    return max(1, images // 250)
