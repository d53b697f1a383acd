"""Turn held-out scores into probabilities, and into a threshold that keeps a promised accuracy."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from protect.classifier.familiarity import Evidence, Familiarity, Scores
from protect.hierarchy.decoding import Doubt, node_probabilities
from protect.hierarchy.tree import Tree

# Guards the threshold against rounding, such as that between an image scored alone and in a batch.
MARGIN = 1e-6
CAUTION = 0.3  # standard errors by which a promise is overshot, so that an unlucky sample seldom breaks it


class HeldOut(NamedTuple):
    """Photos scored by a model that had seen neither them nor any photo linked to them."""

    scores: Scores
    labels: Tensor
    weights: Tensor  # how far each stands for the pictures to come
    groups: Tensor  # equal for photos that are linked to each other
    photos: Tensor  # their indices
    alone: Tensor  # whether the model had no photo of its class

    @property
    def is_right(self) -> Tensor:
        return self.scores.logits.argmax(-1) == self.labels


def fit_temperature(logits: Tensor, labels: Tensor, weights: Tensor) -> float:
    """The most likely temperature, with Platt's smoothed targets, since a few images may all be right."""
    scales = torch.logspace(-1.3, 1.3, 105).tolist()
    smoothing = 1 / (len(labels) + 2)

    def loss(index: int) -> float:
        losses = F.cross_entropy(logits / scales[index], labels, label_smoothing=smoothing, reduction="none")
        return (weights @ losses).item()

    # The loss is convex in the inverse temperature, so it stops falling only once.
    return scales[bisect_left(range(len(scales) - 1), True, key=lambda index: loss(index) <= loss(index + 1))]


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    # In rising order, evenly weighted: the probability of the coarsest wrong node on a held-out image's best leaf's
    # path, or 0 if none is wrong. Answering only with nodes above that probability gets the image right.
    risks: Sequence[float] = ()
    independent: float | None = None  # as how many independent images they count, if not as all of them
    familiarity: Familiarity | None = None

    def __post_init__(self) -> None:
        if not self.temperature > 0 or not all(0 <= risk <= 1 for risk in self.risks):
            raise ValueError("a calibration has a temperature above 0 and risks from 0 to 1")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Calibration":
        familiarity = Familiarity(**fields["familiarity"]) if fields.get("familiarity") else None
        return cls(fields["temperature"], list(fields["risks"]), fields.get("independent"), familiarity)

    @classmethod
    def fit(cls, tree: Tree, held_out: HeldOut) -> "Calibration":
        scores, labels, weights = held_out.scores, held_out.labels, held_out.weights / held_out.weights.sum()
        # A photo whose class the model lacked does not show what photos of known classes are like.
        known = scores if held_out.alone.float().mean() > 0.5 else scores.rows(~held_out.alone)
        unranked = cls(fit_temperature(scores.logits, labels, weights), familiarity=Familiarity.fit(known))

        parts = []
        for chunk in torch.arange(len(labels)).split(256):
            logits, evidence, _ = scores.rows(chunk)
            wrong = tree.on_path(tree.leaves[logits.argmax(-1)]) & ~tree.on_path(tree.leaves[labels[chunk]])
            probabilities = node_probabilities(tree, logits / unranked.temperature, unranked.doubt(evidence))
            parts.append(probabilities.where(wrong, 0).amax(-1))
        risks, order = torch.cat(parts).sort()
        steps = (torch.arange(len(risks)) + 0.999) / len(risks)
        quantiles = risks[torch.searchsorted(weights[order].double().cumsum(0), steps).clamp(max=len(risks) - 1)]

        _, group = held_out.groups.unique(return_inverse=True)
        independent = 1 / torch.zeros(len(group)).index_add_(0, group, weights).square().sum().item()
        return replace(unranked, risks=quantiles.tolist(), independent=independent)

    def doubt(self, evidence: Evidence) -> Doubt:
        return self.familiarity.doubt(evidence) if self.familiarity else Doubt.none(len(evidence.match))

    def can_promise(self, accuracy: float) -> bool:
        return (len(self.risks) + 1) * accuracy - 1e-9 <= len(self.risks)

    def threshold(self, accuracy: float) -> float:
        """Split conformal prediction: a new image's risk is below this with probability `accuracy` or more."""
        if not 0 < accuracy < 1:
            raise ValueError(f"The accuracy must lie between 0 and 1, such as 0.95, not {accuracy:g}.")
        if not self.can_promise(accuracy):
            raise ValueError(
                f"An accuracy of {accuracy:g} takes at least {math.ceil(accuracy / (1 - accuracy) - 1e-9)} calibration "
                f"images to promise, and this model has {len(self.risks)}. Ask for less, or calibrate on more."
            )
        level = accuracy * (1 + 1 / (self.independent or len(self.risks)))
        if self.independent:
            level += CAUTION * math.sqrt(accuracy * (1 - accuracy) / self.independent)
        rank = min(max(math.ceil(level * len(self.risks) - 1e-9), 1), len(self.risks))
        return self.risks[rank - 1] + MARGIN
