"""From `predict`'s options to the question that a classifier answers."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from protect.classifier import prediction
from protect.classifier.base import Classifier
from protect.classifier.calibration import Calibration
from protect.classifier.prediction import Question
from protect.hierarchy.decoding import Decoder, cut_at_depth


class Asker:
    def __init__(self, classifier: Classifier, unlisted_weight: float) -> None:
        self._classifier, self._unlisted_weight = classifier, unlisted_weight
        self._by_name = lru_cache(maxsize=8)(lambda labels: prediction.by_name(classifier, labels, unlisted_weight))

    def question(
        self,
        calibration: Calibration | None,
        labels: Sequence[str] | None,
        depth: int | None,
        under: str | None,
        accuracy: float | None,
    ) -> Question:
        if sum(option is not None for option in (labels, depth, under)) > 1:
            raise ValueError("Give only one of labels, depth and under.")
        if accuracy is not None and (labels, under) != (None, None):
            raise ValueError(
                "The accuracy is calibrated over the whole tree, so it cannot be kept with labels or under."
            )
        tree, options, unlisted_weight = self._classifier.tree, None, 0.0
        if labels is not None:
            if isinstance(labels, str) or not labels or not all(label.strip() for label in labels):
                raise ValueError("labels must be a list of one or more names, none of them empty.")
            found = [tree.find(label) if tree.matches(label) else label for label in dict.fromkeys(labels)]
            options = [node for node in found if isinstance(node, int)]
            if len(options) < len(found):
                return self._by_name(tuple(found))
            unlisted_weight = self._unlisted_weight
        elif depth is not None:
            options = cut_at_depth(tree, depth).nonzero().flatten().tolist()
        elif under is not None:
            options = tree.leaves[
                tree.contains(torch.tensor(tree.find(under, prefer_leaf=False)), tree.leaves)
            ].tolist()
        if accuracy is not None and not calibration:
            raise ValueError(
                "This model is not calibrated, so it cannot promise an accuracy. "
                "Run `protect calibrate` on labelled images that it was not trained on."
            )
        calibration = calibration or Calibration()
        threshold = None if accuracy is None else calibration.threshold(accuracy)
        return prediction.by_tree(self._classifier, calibration, Decoder(tree, options, threshold, unlisted_weight))
