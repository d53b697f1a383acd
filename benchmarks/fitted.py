"""A head fitted on encoded photos, and the figures that the checks of the presets share."""

from torch import Tensor

from benchmarks.situations import Encoded
from protect.classifier.calibration import Calibration, HeldOut
from protect.classifier.collection import Collection
from protect.classifier.estimation import even_weights
from protect.classifier.familiarity import Scores
from protect.classifier.names import NameReader
from protect.classifier.outlook import Outlook
from protect.classifier.photos import Photos
from protect.classifier.preset import Recipe
from protect.hierarchy.analysis import hedged
from protect.hierarchy.tree import Tree

Figures = dict[str, float]
PROMISES = (0.9, 0.95, 0.99)


class Fitted:
    """What `fit` does once the photos are encoded, but for the inner nodes' rows, which no figure here reads."""

    def __init__(
        self, data: Encoded, photos: Photos, seed: int, tree: Tree | None = None, unlabelled: Tensor | None = None
    ) -> None:
        self.data, self.tree = data, tree or data.tree
        self.collection = Collection(photos.without_copies(), self.tree, data.tower.layout)
        recipe = Recipe(NameReader(data.tower.backbones[0]), seed=seed, unlabelled=unlabelled)
        self.learner = recipe.learner(self.collection)

    def score(self, features: Tensor) -> Scores:
        points = self.collection.standardizer(features)
        return self.learner.leaves.score(points, features[:, : self.data.tower.backbones[0].dim].float())

    def is_right(self, photos: Photos) -> Tensor:
        return self.tree.leaves[self.score(photos.features).logits.argmax(-1)] == photos.targets


def percent(is_right: Tensor) -> float:
    return 100 * is_right.float().mean().item()


def balanced(is_right: Tensor, classes: Tensor) -> float:
    return 100 * (even_weights(classes) * is_right).mean().item()


def promises(tree: Tree, held_out: HeldOut | None, scores: Scores, targets: Tensor) -> Figures:
    assert held_out
    figures = kept(tree, Calibration.fit(tree, held_out), scores, targets)
    return figures | {"expected": Outlook.of(tree, held_out).accuracy}


def kept(tree: Tree, calibration: Calibration, scores: Scores, targets: Tensor) -> Figures:
    weights = even_weights(targets).double()
    made = [promise for promise in PROMISES if calibration.can_promise(promise)]
    logits, doubt = calibration.tempered(tree, scores.logits), calibration.doubt(scores.evidence)
    outcomes = hedged(tree, logits, doubt, targets, list(map(calibration.threshold, made)))
    right, leaves, _ = (100 * weights @ outcomes / len(targets)).tolist()
    figures = {f"{promise} reaches": value for promise, value in zip(made, right, strict=True)}
    figures |= {"leaves at 0.95": leaves[1]} if len(made) > 1 else {}
    figures["flagged"] = balanced(doubt.known <= 0.5, targets)
    true = balanced(tree.leaves[logits.argmax(-1)] == targets, targets)
    return figures | {"balanced": true}
