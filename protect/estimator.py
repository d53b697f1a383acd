"""The fast preset as a scikit-learn classifier. Only this file needs scikit-learn."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from protect.classifier.in_memory import names_in
from protect.classifier.inputs import samples_in
from protect.fitting import fit
from protect.hierarchy.tree import Tree
from protect.labelled import PathLike


class ImageClassifier(ClassifierMixin, BaseEstimator):
    """`X` holds an image a sample, in any form that `Model.predict` takes. The fitted model is `model_`."""

    def __init__(
        self,
        tree: PathLike | Tree | None = None,
        backbone: str | None = None,
        class_prior: str = "even",
        seed: int = 1,
        device: str = "auto",
    ) -> None:
        self.tree, self.backbone, self.class_prior, self.seed, self.device = tree, backbone, class_prior, seed, device

    def fit(self, X: Any, y: Any) -> "ImageClassifier":
        images, labels = samples_in(X), np.asarray(y)
        if labels.shape != (len(images),):
            raise ValueError(f"{len(images)} images need as many labels, and y has the shape {labels.shape}.")
        model, classes = fit(zip(images, labels, strict=True), **self.get_params()), np.unique(labels)
        nodes = [model.tree.find(names[-1], names[:-1]) for names in map(names_in, classes)]
        if len(set(nodes) & set(model.tree.leaf_nodes)) < len(nodes):
            raise ValueError("Each label must be a leaf of its own. Names that differ only in case or spacing are one.")
        self.model_, self.classes_, self._columns = model, classes, list(map(model.tree.leaf_nodes.index, nodes))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Given that each image is of one of `classes_`, so that a row sums to 1."""
        check_is_fitted(self)
        probabilities = self.model_.predict_proba(samples_in(X), known=True, cache=True)[:, self._columns]
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
