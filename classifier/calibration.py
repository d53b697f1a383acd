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
SIBLING_SHARPNESSES = (1.0, 0.7, 0.4, 0.1)
CAUTION = 0.6  # standard errors by which a promise is overshot, so that an unlucky sample seldom breaks it


class HeldOut(NamedTuple):
    """Photos scored by a model that had seen neither them nor any photo linked to them."""

    scores: Scores
    labels: Tensor
    weights: Tensor  # how far each stands for the pictures to come
    groups: Tensor  # equal for photos that are linked to each other
    photos: Tensor  # their indices
    alone: Tensor  # whether the model had no photo of its class

    @property
    def is_mostly_alone(self) -> bool:
        """Then they show a weaker model than the one that is kept."""
        return self.alone.float().mean().item() > 0.5

    @property
    def is_right(self) -> Tensor:
        return self.scores.logits.argmax(-1) == self.labels


def _among_siblings(tree: Tree, logits: Tensor, sharpness: float) -> Tensor:
    """Scale how far each leaf is behind the best of its sibling leaves. Those at the top have none."""
    if sharpness == 1:
        return logits
    families = tree.parent[tree.leaves].where(tree.depth[tree.leaves] > 1, tree.leaves).expand_as(logits)
    best = logits.new_full((len(logits), len(tree)), -torch.inf).scatter_reduce(1, families, logits, "amax")
    return best.gather(1, families).lerp(logits, sharpness)


def _fit_temperatures(tree: Tree, logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[float, float]:
    """The likeliest temperature and sibling sharpness. Targets are smoothed as Platt's: all may happen to be right."""
    scales, smoothing = torch.logspace(-1.3, 1.3, 105).tolist(), 1 / (len(labels) + 2)

    def best_at(sharpness: float) -> tuple[float, float, float]:
        own = _among_siblings(tree, logits, sharpness)

        def loss(index: int) -> float:
            losses = F.cross_entropy(own / scales[index], labels, label_smoothing=smoothing, reduction="none")
            return (weights @ losses).item()

        # The loss is convex in the inverse temperature, so it stops falling only once.
        index = bisect_left(range(len(scales) - 1), True, key=lambda index: loss(index) <= loss(index + 1))
        return loss(index) + smoothing * abs(math.log(sharpness)), scales[index], sharpness

    _, temperature, sharpness = min(map(best_at, SIBLING_SHARPNESSES))
    return temperature, sharpness


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    # In rising order, evenly weighted: the probability of the coarsest wrong node on a held-out image's best leaf's
    # path, or 0 if none is wrong. Answering only with nodes above that probability gets the image right.
    risks: Sequence[float] = ()
    independent: float | None = None  # as how many independent images they count, if not as all of them
    familiarity: Familiarity | None = None
    sibling_sharpness: float = 1.0  # below 1 where siblings are harder to tell apart than their logits say
    is_indirect: bool = False  # whether the risks are those of a weaker model, or of no fair sample

    def __post_init__(self) -> None:
        if not min(self.temperature, self.sibling_sharpness) > 0 or not all(0 <= risk <= 1 for risk in self.risks):
            raise ValueError("a calibration has a temperature above 0 and risks from 0 to 1")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Calibration":
        familiarity = Familiarity(**fields["familiarity"]) if fields.get("familiarity") else None
        return replace(cls(**fields), familiarity=familiarity)

    @classmethod
    def fit(cls, tree: Tree, held_out: HeldOut, has_hard_photos: bool = False) -> "Calibration":
        scores, labels, weights = held_out.scores, held_out.labels, held_out.weights / held_out.weights.sum()
        # A photo whose class the model lacked does not show what photos of known classes are like.
        known = scores if held_out.is_mostly_alone else scores.rows(~held_out.alone)
        temperature, sharpness = _fit_temperatures(tree, scores.logits, labels, weights)
        if held_out.is_mostly_alone:  # nothing shows that it may be surer than its own logits
            temperature, sharpness = max(temperature, 1.0), 1.0
        unranked = cls(
            temperature, familiarity=Familiarity.fit(known, not held_out.is_mostly_alone), sibling_sharpness=sharpness
        )

        parts = []
        for chunk in torch.arange(len(labels)).split(256):
            logits, evidence, _ = scores.rows(chunk)
            wrong = tree.on_path(tree.leaves[logits.argmax(-1)]) & ~tree.on_path(tree.leaves[labels[chunk]])
            probabilities = node_probabilities(tree, unranked.tempered(tree, logits), unranked.doubt(evidence))
            parts.append(probabilities.where(wrong, 0).amax(-1))
        risks, order = torch.cat(parts).sort()
        steps = (torch.arange(len(risks)) + 0.999) / len(risks)
        quantiles = risks[torch.searchsorted(weights[order].double().cumsum(0), steps).clamp(max=len(risks) - 1)]

        _, group = held_out.groups.unique(return_inverse=True)
        independent = 1 / torch.zeros(len(group)).index_add_(0, group, weights).square().sum().item()
        return replace(
            unranked,
            risks=quantiles.tolist(),
            independent=independent,
            is_indirect=has_hard_photos or held_out.is_mostly_alone,
        )

    def tempered(self, tree: Tree, logits: Tensor) -> Tensor:
        """The leaves' logits as log-odds. The best leaf stays the best."""
        return _among_siblings(tree, logits, self.sibling_sharpness) / self.temperature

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
        # Answers that are at least this likely, spread evenly up to certainty, average the accuracy asked for.
        floor = 2 * accuracy - 1 if self.is_indirect else 0
        return max(self.risks[rank - 1], floor) + MARGIN
