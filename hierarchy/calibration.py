"""Turn held-out logits into probabilities, and into a threshold that keeps a promised accuracy."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from protect.hierarchy.tree import Tree

# Guards the threshold against rounding, such as that between an image scored alone and in a batch.
MARGIN = 1e-6


def node_probabilities(tree: Tree, leaf_logits: Tensor, temperature: float = 1.0) -> Tensor:
    """[image, node]: the sum of each node's leaves' probabilities."""
    return tree.sum_of_leaves((leaf_logits.double() / temperature).softmax(-1)).clamp(0, 1)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The most likely temperature, with Platt's smoothed targets, since a few images may all be right."""
    scales = torch.logspace(-1.3, 1.3, 105).tolist()
    smoothing = 1 / (len(labels) + 2)

    def loss(index: int) -> float:
        return F.cross_entropy(logits / scales[index], labels, label_smoothing=smoothing).item()

    # The loss is convex in the inverse temperature, so it stops falling only once.
    return scales[bisect_left(range(len(scales) - 1), True, key=lambda index: loss(index) <= loss(index + 1))]


@dataclass(frozen=True)
class Calibration:
    temperature: float
    # For each held-out image, in rising order: the probability of the coarsest wrong node on its best leaf's
    # path, or 0 if none is wrong. Answering only with nodes above that probability gets the image right.
    risks: list[float]

    def __post_init__(self) -> None:
        if not self.temperature > 0 or not all(0 <= risk <= 1 for risk in self.risks):
            raise ValueError("a calibration has a temperature above 0 and risks from 0 to 1")

    @classmethod
    def fit(cls, tree: Tree, leaf_logits: Tensor, labels: Tensor) -> "Calibration":
        """From images that the logits were not fitted to."""
        temperature, risks = fit_temperature(leaf_logits, labels), []
        for logits, truth in zip(leaf_logits.split(256), labels.split(256), strict=True):
            wrong = tree.on_path(tree.leaves[logits.argmax(-1)]) & ~tree.on_path(tree.leaves[truth])
            risks += node_probabilities(tree, logits, temperature).where(wrong, 0).amax(-1).tolist()
        return cls(temperature, sorted(risks))

    def _rank(self, accuracy: float) -> int:
        return max(math.ceil((len(self.risks) + 1) * accuracy - 1e-9), 1)

    def can_promise(self, accuracy: float) -> bool:
        return self._rank(accuracy) <= len(self.risks)

    def threshold(self, accuracy: float) -> float:
        """Split conformal prediction: a new image's risk is below this with probability `accuracy` or more."""
        if not 0 < accuracy < 1:
            raise ValueError(f"The accuracy must lie between 0 and 1, such as 0.95, not {accuracy:g}.")
        if not self.can_promise(accuracy):
            raise ValueError(
                f"An accuracy of {accuracy:g} takes at least {math.ceil(accuracy / (1 - accuracy) - 1e-9)} calibration "
                f"images to promise, and this model has {len(self.risks)}. Ask for less, or calibrate on more."
            )
        return self.risks[self._rank(accuracy) - 1] + MARGIN
