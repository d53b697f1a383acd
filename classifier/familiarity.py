"""Whether a picture is of a known class, of a related one, or of nothing that the model knows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from protect.classifier.estimation import softmax_regression
from protect.hierarchy.decoding import Doubt

FLAGGED_SHARE = 0.012  # of the held-out photos, which are all of known classes
NOVEL_SHARE = 0.1  # of the pictures to come that are taken to be of a class which the tree lacks
NAME_SHARE = 0.4  # against 1 for the photos
FEWEST_PHOTOS = 6
STEEPNESS = 4.0


class Evidence(NamedTuple):
    """For each picture, about its best leaf."""

    match: Tensor  # with that leaf's photos
    name: Tensor  # the logit of its name
    nearest: Tensor  # the cosine with the nearest photo of any class
    photos: Tensor  # how many that leaf has


class Scores(NamedTuple):
    logits: Tensor  # [picture, leaf]
    evidence: Evidence
    otherwise: Evidence  # as it would be if the picture's own leaf were unknown, where that is given

    @classmethod
    def of(cls, logits: Tensor, evidence: Callable[[Tensor], Evidence], without: Tensor | None) -> "Scores":
        own = evidence(logits.argmax(-1))
        others = own if without is None else evidence(logits.scatter(1, without[:, None], -torch.inf).argmax(-1))
        return cls(logits, own, others)

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        logits, *evidence = zip(*parts, strict=True)
        return cls(torch.cat(logits), *(Evidence(*map(torch.cat, zip(*kind, strict=True))) for kind in evidence))

    def rows(self, chosen: Tensor) -> "Scores":
        return Scores(self.logits[chosen], *(Evidence(*(x[chosen] for x in kind)) for kind in self[1:]))


@dataclass(frozen=True)
class Familiarity:
    """Learned from held-out photos of the known classes alone."""

    means: list[float]  # of the match, the name and the nearest cosine
    spreads: list[float]
    threshold: float  # of the resemblance, below which a picture is unfamiliar
    novelty: list[float]  # the slope and intercept of the log-odds that its class is unknown, over the fit

    def __post_init__(self) -> None:
        if (len(self.means), len(self.spreads), len(self.novelty)) != (3, 3, 2) or not min(self.spreads) > 0:
            raise ValueError("a familiarity has three means, three spreads above 0 and two terms of novelty")

    @classmethod
    def fit(cls, scores: Scores) -> "Familiarity | None":
        count, evidence = len(scores.logits), scores.evidence
        if count < FEWEST_PHOTOS:
            return None
        has_photos = evidence.photos > 0
        match = evidence.match[has_photos] if has_photos.sum() > 1 else evidence.match
        columns = match, evidence.name, evidence.nearest
        means = [column.mean().item() for column in columns]
        spreads = [
            column.std().item() + 0.02 * abs(mean) + 1e-6 for column, mean in zip(columns[::2], means[::2], strict=True)
        ]
        spreads.insert(1, evidence.name.std().item() + 0.1)
        unfitted = cls(means, spreads, 0.0, [0.0, 0.0])
        fit, resemblance = unfitted._standing(evidence)

        # A few photos do not show where the tail ends, so then it is put where a normal one would.
        normal_tail = resemblance.mean() - 2.3 * (1 + 4 / count) * resemblance.std().clamp(min=0.5)
        threshold = min(resemblance.quantile(FLAGGED_SHARE).item(), normal_tail.item())

        fits = torch.cat([fit, unfitted._standing(scores.otherwise)[0]])
        terms = F.pad(torch.stack([fits, torch.ones_like(fits)], dim=1)[:, None], (0, 0, 1, 0))
        is_novel = torch.arange(2 * count) >= count
        novelty = softmax_regression(terms, is_novel.long(), torch.ones(2 * count), torch.tensor([-1.5, -2.0]), 1.0)
        slope, intercept = novelty.tolist()
        return cls(means, spreads, threshold, [min(slope, 0), intercept + math.log(NOVEL_SHARE / (1 - NOVEL_SHARE))])

    def _standing(self, evidence: Evidence) -> tuple[Tensor, Tensor]:
        """How well the best leaf fits, and how much the picture resembles the collection, in standard deviations."""
        match, name, nearest = (
            (column - mean) / spread for column, mean, spread in zip(evidence, self.means, self.spreads, strict=False)
        )
        fit = (match + NAME_SHARE * name) / (1 + NAME_SHARE / 2)
        # The fewer photos a leaf has, the less a picture of it has to look like them.
        by_name = 1 / (1 + evidence.photos) ** 2
        return fit.lerp(name, by_name), ((fit + nearest) / 1.7).lerp(name, by_name)

    def doubt(self, evidence: Evidence) -> Doubt:
        fit, resemblance = self._standing(evidence)
        slope, intercept = self.novelty
        return Doubt((STEEPNESS * (self.threshold - resemblance)).sigmoid(), (slope * fit + intercept).sigmoid())
