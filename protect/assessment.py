"""Everything that `protect evaluate` measures, in one pass over the images."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from protect.classifier.base import Classifier
from protect.classifier.calibration import Calibration
from protect.classifier.names import NameReader
from protect.classifier.photos import Photos
from protect.classifier.preset import HeadClassifier, Recipe
from protect.classifier.saved_model import SavedModel
from protect.classifier.tower import Tower
from protect.datasets.base import INNER_LABEL, Datum
from protect.hierarchy.analysis import CURVE_THRESHOLDS, Mistakes, hedged, right_by_depth, wilson_interval
from protect.hierarchy.cuts import evaluation_cuts
from protect.hierarchy.metrics import Evaluation, Outcomes, baseline_stride, judge, percent
from protect.hierarchy.reading import Reading
from protect.labelled import labelled_batches

PROMISES = (0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Assessment:
    metrics: dict[str, Any]
    settings: Mapping[str, Any]
    items: list[Datum]  # those that were measured
    photos: Photos | None  # the model's own
    mistakes: Mistakes
    zero_shot_mistakes: Mistakes | None


def _node_scorer(classifier: Classifier) -> Callable[[Tensor], Tensor]:
    """From features to [image, node] logits, which are -inf for nodes that it cannot name."""
    tree = classifier.tree
    nodes = list(range(1, len(tree))) if classifier.scores_any_name else tree.leaf_nodes
    by_name, columns = classifier.by_name(nodes), torch.tensor(nodes)
    return lambda rows: torch.full([len(rows), len(tree)], -torch.inf).index_copy_(1, columns, by_name(rows))


class _Tally:
    """Sums what needs the scores themselves, a batch at a time."""

    def __init__(self, classifier: Classifier, calibration: Calibration, cuts: Tensor) -> None:
        self.classifier, self.calibration, self.cuts = classifier, calibration, cuts
        self.promises = [promise for promise in PROMISES if calibration.can_promise(promise)]
        self._thresholds = [*map(calibration.threshold, self.promises), *CURVE_THRESHOLDS]
        self._node_logits = _node_scorer(classifier)
        self.parts: list[Outcomes] = []
        self.right_by_depth, self.unfamiliar = torch.zeros(classifier.tree.height), 0
        self.hedged = torch.zeros(3, len(self._thresholds), dtype=torch.float64)

    def add(self, features: Tensor, targets: Tensor) -> None:
        tree, logits = self.classifier.tree, self._node_logits(features)
        self.parts.append(judge(tree, logits, targets, self.cuts))
        self.right_by_depth += right_by_depth(tree, logits, targets)
        doubt = self.calibration.doubt(self.classifier.score(features).evidence)
        leaf_logits = self.calibration.tempered(tree, logits[:, tree.leaves])
        self.hedged += hedged(tree, leaf_logits, doubt, targets, self._thresholds).sum(1)
        self.unfamiliar += int((doubt.known <= 0.5).sum())

    def hedging(self, images: int) -> list[dict[str, float]]:
        """At each threshold: the accuracy, the share of answers that are leaves, and their mean depth."""
        return [
            {"accuracy": 100 * right, "leaf_share": 100 * leaves, "mean_depth": depth}
            for right, leaves, depth in (self.hedged / images).T.tolist()
        ]


def assess(
    classifier: Classifier, saved: SavedModel, items: Sequence[Datum], batch_size: int, reading: Reading | None
) -> Assessment:
    scored = [item for item in items if item.label != INNER_LABEL]
    if not scored:
        raise ValueError("No image is labelled with a leaf of the tree, so there is nothing to measure.")
    tree, cuts = classifier.tree, evaluation_cuts(classifier.tree)
    tally, zero_shot = _Tally(classifier, saved.calibration or Calibration(), cuts), None
    if not classifier.is_zero_shot:
        first = classifier.backbones[0]
        zero_shot = HeadClassifier.zero_shot(Tower([first], with_blocks=False), tree, Recipe(NameReader(first)))
    baseline = zero_shot and _node_scorer(zero_shot)

    def batches(
        source: Classifier, chosen: Sequence[Datum]
    ) -> Iterator[tuple[list[Datum], list[bytes], Tensor, Tensor]]:
        for own, keys, features in labelled_batches(source, chosen, batch_size, reading):
            yield own, keys, features, tree.leaves[[item.label for item in own]]

    trained_on = saved.photos.training_keys() if saved.photos else set()
    new: list[Datum] = []
    right_in_training: list[bool] = []
    baseline_parts: list[Outcomes] = []
    for own, keys, features, targets in batches(classifier, scored):
        is_new = torch.tensor([key not in trained_on for key in keys])
        new += [item for item, key in zip(own, keys, strict=True) if key not in trained_on]
        if not is_new.all():
            best = tree.leaves[classifier.score(features[~is_new]).logits.argmax(-1)]
            right_in_training += (best == targets[~is_new]).tolist()
        if is_new.any():
            tally.add(features[is_new], targets[is_new])
            if baseline and not classifier.changes_images:
                embeddings = features[is_new, : classifier.backbones[0].dim]
                baseline_parts.append(judge(tree, baseline(embeddings), targets[is_new], cuts))
    if not new:
        raise ValueError(
            f"The model was trained on all of these {len(right_in_training):,} images, so they say nothing of new "
            f"ones (it gets {percent(torch.tensor(right_in_training)):.1f}% of them right). Give it other photos."
        )
    stride = baseline_stride(len(new)) if classifier.changes_images else 1
    if zero_shot and baseline and classifier.changes_images:
        baseline_parts = [
            judge(tree, baseline(x), targets, cuts) for *_, x, targets in batches(zero_shot, new[::stride])
        ]

    outcomes, untuned = Outcomes.joined(tally.parts), Outcomes.joined(baseline_parts) if baseline_parts else None
    mistakes, untuned_mistakes = Mistakes(tree, outcomes), Mistakes(tree, untuned) if untuned else None
    metrics = Evaluation(tree, outcomes, untuned, stride, classifier.scores_any_name).metrics() | mistakes.summary()
    metrics |= _details(tally, mistakes, len(new)) | {"images_without_leaf": len(items) - len(scored)}
    metrics["by_class"] = _by_class(mistakes, saved.photos, classifier.is_zero_shot)
    if right_in_training:
        accuracy = percent(torch.tensor(right_in_training))
        metrics["training_photos"] = {"images": len(right_in_training), "leaf_accuracy": accuracy}
    if untuned_mistakes:
        metrics["zero_shot"] |= untuned_mistakes.summary()
    return Assessment(metrics, saved.settings, new, saved.photos, mistakes, untuned_mistakes)


def _by_class(mistakes: Mistakes, photos: Photos | None, is_zero_shot: bool) -> list[dict[str, Any]]:
    """A figure is None where there is nothing to take it from, as for the training images of a forgetful model."""
    tree, trained = mistakes.tree, Counter(photos.targets[photos.is_fitted_on].tolist() if photos else ())
    return [
        {
            "path": tree.path(leaf),
            "training_images": trained[leaf] if photos or is_zero_shot else None,
            "images": images,
            "accuracy": 100 * right / images if images else None,
            "accuracy_interval": wilson_interval(right, images) if images else None,
            "precision": 100 * right / answers if answers else None,
            "taken_for": {"path": tree.path(rival[0]), "images": rival[1]} if rival else None,
        }
        for leaf, images, answers, right, rival in mistakes.by_leaf()
    ]


def _details(tally: _Tally, mistakes: Mistakes, images: int) -> dict[str, Any]:
    tree, hedging = mistakes.tree, tally.hedging(images)
    by_name = (100 * tally.right_by_depth.double() / images).tolist()
    promises = []
    for promise, point in zip(tally.promises, hedging, strict=False):
        # A promise is for the average, so a test of few images may fall short of it by chance.
        chance = 200 * (promise * (1 - promise) / images) ** 0.5
        promises.append({"promised": 100 * promise, "missed": point["accuracy"] < 100 * promise - chance} | point)
    return {
        "unfamiliar": 100 * tally.unfamiliar / images,
        "by_depth": [
            {"depth": depth, "by_tree": by_tree, "by_name": own if tally.classifier.scores_any_name else None}
            for depth, (by_tree, own) in enumerate(zip(mistakes.by_depth(), by_name, strict=True), 1)
        ],
        "promises": promises,
        "hedging": hedging[len(promises) :],
        "by_node": [
            {"path": tree.path(node), "images": count, "accuracy": accuracy}
            for node, (count, accuracy) in enumerate(zip(*mistakes.by_node(), strict=True))
            if node and count
        ],
    }
