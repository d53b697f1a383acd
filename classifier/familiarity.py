"""Whether a picture is of a known class, of a related one, or of nothing that the model knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from protect.classifier.estimation import softmax_regression
from protect.hierarchy.decoding import Doubt

# Held-out photos are all of known classes. A cut-off lies below this share of them, and this many deviations down.
NOVEL, UNRELATED = (0.012, 2.3), (0.002, 3.7)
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
    unrelated_below: float  # a resemblance
    novel_below: float  # a fit
    novel_slope: float  # of the log-odds, over the fit

    def __post_init__(self) -> None:
        if (len(self.means), len(self.spreads)) != (3, 3) or not min(self.spreads) > 0:
            raise ValueError("a familiarity has three means, and three spreads above 0")

    @classmethod
    def fit(cls, scores: Scores, shows_match: bool = True) -> "Familiarity | None":
        """Without `shows_match`, the photos had none of their class to match, so matches are disregarded."""
        count, evidence = len(scores.logits), scores.evidence
        if count < FEWEST_PHOTOS:
            return None
        has_photos = evidence.photos > 0
        shows_match &= int(has_photos.sum()) >= FEWEST_PHOTOS
        columns = evidence.match[has_photos] if shows_match else evidence.match, evidence.name, evidence.nearest
        means = [column.mean().item() for column in columns]
        # Photos that are nearly the same must not make every other one look strange.
        floors = 0.02 * abs(means[0]) + 1e-6 if shows_match else 1e9, 0.1, 0.01
        spreads = [max(column.std().item(), floor) for column, floor in zip(columns, floors, strict=True)]
        standing = cls(means, spreads, 0.0, 0.0, 0.0)._standing
        fit, resemblance = standing(evidence)

        def cut_off(values: Tensor, share: float, deviations: float) -> float:
            """A few photos do not show where the tail ends, so then it is put where a normal one would."""
            normal = values.mean() - deviations * (1 + 4 / count) * values.std().clamp(min=0.5)
            return min(values.quantile(share).item(), normal.item())

        # How sharply the fit tells the classes that are known from one that is not.
        fits = torch.cat([fit, standing(scores.otherwise)[0]])
        terms = F.pad(torch.stack([fits, torch.ones_like(fits)], dim=1)[:, None], (0, 0, 1, 0))
        is_novel = (torch.arange(2 * count) >= count).long()
        slope, _ = softmax_regression(terms, is_novel, torch.ones(2 * count), torch.tensor([-2.0, -2.0]), 1.0).tolist()
        limits = cut_off(resemblance, *UNRELATED), cut_off(fit, *NOVEL)
        return cls(means, spreads, *limits, max(-slope, 2.0))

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
        unrelated, novel = STEEPNESS * (self.unrelated_below - resemblance), self.novel_slope * (self.novel_below - fit)
        return Doubt(unrelated.sigmoid(), novel.sigmoid())
