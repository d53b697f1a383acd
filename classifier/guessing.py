"""Learn from photos without labels: a regression on the labelled ones guesses them, and the surest join the next."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from protect.classifier.collection import Collection
from protect.classifier.estimation import rank_in_class
from protect.classifier.head import Leaves
from protect.classifier.linking import link
from protect.classifier.regression import Examples

MOST_UNLABELLED = 4000
KEPT_SHARE = 0.7  # of the photos that are guessed to be of one leaf
GUESS_WORTH = 0.5  # of a labelled photo, where the photos are weighed against the name
STRANGENESS = 1.5  # standard deviations below the labelled photos, past which a photo is taken for a stranger
MOST_COMPARED = 2000


@dataclass(frozen=True)
class Unlabelled:
    """They come last among the examples."""

    first: int
    scenes: Tensor  # of all the examples

    @classmethod
    def after(
        cls, labelled: Examples, collection: Collection, features: Tensor, leaves: Leaves
    ) -> "tuple[Examples, Unlabelled]":
        """Photos are linked within a class, so `leaves` give these one for that purpose."""
        first, points = len(labelled.targets), collection.standardizer(features)
        embeddings = features[:, : labelled.embeddings.shape[1]]
        classes = labelled.tree.leaves[leaves.score(points, embeddings.float()).logits.argmax(-1)]
        points, targets = torch.cat([labelled.points, points.half()]), torch.cat([labelled.targets, classes])
        no_groups = torch.zeros_like(targets)
        bursts, scenes = link(points, targets, no_groups, no_groups.bool())
        shares = torch.cat([labelled.shares, GUESS_WORTH / bursts.bincount()[bursts[first:]]])
        examples = Examples(labelled.tree, points, torch.cat([labelled.embeddings, embeddings]), targets, shares)
        return examples, cls(first, scenes)

    def apart_from(self, withheld: Tensor | None) -> Tensor:
        """The indices of those that share no scene with a labelled photo that is `withheld`."""
        indices = torch.arange(self.first, len(self.scenes))
        if withheld is None:
            return indices
        return indices[~torch.isin(self.scenes[indices], self.scenes[: self.first][withheld])]


class Guesses(NamedTuple):
    examples: Examples  # with the guesses as targets
    trusted: Tensor  # indices


def guess(examples: Examples, labelled: Tensor, unlabelled: Tensor, leaves: Leaves) -> Guesses:
    """`leaves` were fitted on the examples at the indices `labelled`."""
    logits, evidence, _ = leaves.score(examples.points[unlabelled].float(), examples.embeddings[unlabelled].float())
    confidence, labels = logits.log_softmax(-1).max(-1)
    # The surest of each leaf rather than of all, or the leaves that are easy to tell would take every place.
    order = confidence.argsort(descending=True, stable=True)
    is_trusted = rank_in_class(labels[order])[order.argsort()] < KEPT_SHARE * labels.bincount()[labels]

    known = labelled[examples.labels[labelled] >= 0]
    known = known[:: max(1, len(known) // MOST_COMPARED)]
    if len(known) > 1:
        own = examples.embeddings[known].float()
        nearest, name = (own @ own.T).fill_diagonal_(-1).amax(-1), (own * leaves.text[examples.labels[known]]).sum(-1)
        is_trusted &= _standing(evidence.nearest, nearest) + _standing(evidence.name, name) > -2 * STRANGENESS
    targets = examples.targets.index_copy(0, unlabelled, examples.tree.leaves[labels])
    return Guesses(replace(examples, targets=targets), unlabelled[is_trusted])


def _standing(values: Tensor, usual: Tensor) -> Tensor:
    return (values - usual.mean()) / usual.std().clamp(min=0.01)
