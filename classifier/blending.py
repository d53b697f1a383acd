"""Find what one collection's photos and names are worth, from how its held-out photos fare."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from protect.classifier.estimation import even_weights, softmax_regression
from protect.classifier.familiarity import Scores
from protect.classifier.regression import Blend, Regression

BLEND_SPREADS = Blend(photos=0.3, names=0.3, crowding=0.6, bonus=1.25)  # how far collections differ in each
PHOTOLESS_SHARE = 0.3  # the weight of finding a leaf without photos, which may never occur, against 1 for the others
LEAST_SHARE = 0.2  # of the votes that is always kept
CONTENDERS = 16  # leaves that a photo's own is weighed against


class Trial(NamedTuple):
    """Photos beside a regression that has not seen their scenes."""

    regression: Regression
    chosen: Tensor
    labels: Tensor
    similarities: Tensor
    alone: Tensor  # whether it had no photo of their class

    def rows(self, mask: Tensor) -> "Trial":
        return Trial(self.regression, self.chosen[mask], self.labels[mask], self.similarities[mask], self.alone[mask])


Scorer = Callable[[Trial, Blend], Scores]


def fit_blend(trials: Sequence[Trial], score: Scorer, whole: Regression) -> Blend:
    """`whole` is the regression on all the photos."""
    if not (trials := [trial for trial in trials if len(trial.chosen)]):
        return Blend()
    labels, is_bare = torch.cat([trial.labels for trial in trials]), torch.cat([trial.alone for trial in trials])
    # A leaf that has photos, and is never the right answer here, would teach it to distrust leaves like that.
    is_untried = (whole.photos > 0).index_fill(0, labels[~is_bare], False)
    bases, terms = map(torch.cat, zip(*(_terms(trial, score, is_untried) for trial in trials), strict=True))

    weights = torch.ones(len(labels)) if whole.by_frequency else even_weights(labels)
    weights = weights.where(~is_bare, PHOTOLESS_SHARE * weights)
    found = softmax_regression(terms, torch.zeros_like(labels), weights, torch.zeros(len(Blend())), 1.0, bases)
    photos, names, crowding, bonus = (found * torch.tensor(BLEND_SPREADS)).tolist()
    return Blend(max(photos, LEAST_SHARE - 1), max(names, -1), crowding, bonus)


def _terms(trial: Trial, score: Scorer, is_untried: Tensor) -> tuple[Tensor, Tensor]:
    """The logits of each photo's own leaf and then of its rivals, and what one spread of each term adds to them."""
    own, base = trial.labels[:, None], score(trial, Blend()).logits
    competing = base.masked_fill(is_untried, -1e4).scatter(1, own, base.gather(1, own))
    contenders = competing.scatter(1, own, torch.inf).topk(min(CONTENDERS, base.shape[1])).indices
    units = [Blend(*unit) for unit in torch.tensor(BLEND_SPREADS).diag().tolist()]
    changes = [(score(trial, unit).logits - base).gather(1, contenders) for unit in units]
    return competing.gather(1, contenders), torch.stack(changes, dim=-1)
