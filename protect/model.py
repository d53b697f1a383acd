"""A trained classifier over a tree: save it, predict with it, measure it, change it."""

from collections.abc import Collection as Names
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from protect.assessment import Assessment, assess
from protect.classifier import prediction
from protect.classifier.base import Classifier
from protect.classifier.calibration import Calibration, HeldOut
from protect.classifier.collection import Collection
from protect.classifier.inputs import pictures_in
from protect.classifier.outlook import Outlook
from protect.classifier.photos import Photos, Role
from protect.classifier.prediction import Prediction, Question
from protect.classifier.saved_model import DESCRIPTION_FILE, SavedModel, is_leftover
from protect.console import say, speaking_aside
from protect.datasets.base import INNER_LABEL, Datum
from protect.datasets.own import place_in_tree
from protect.encoders.image_files import UnreadableImageError
from protect.guest import each_on_our_terms, on_our_terms
from protect.hierarchy.changes import compare_trees
from protect.hierarchy.decoding import Decoder, cut_at_depth
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import Tree
from protect.labelled import BATCH_SIZE, PathLike, encode_photos, labelled_from
from protect.trainers.records import recorded_settings


class Model:
    def __init__(self, saved: SavedModel, classifier: Classifier, batch_size: int = BATCH_SIZE) -> None:
        self._saved, self.classifier, self.batch_size = replace(saved, tensors={}), classifier, batch_size
        self._by_name = lru_cache(maxsize=8)(
            lambda labels: prediction.by_name(classifier, labels, saved.options.unlisted_weight)
        )

    @property
    def tree(self) -> Tree:
        return self.classifier.tree

    @property
    def settings(self) -> dict[str, Any]:
        return self._saved.settings

    @property
    def calibration(self) -> Calibration | None:
        return self._saved.calibration

    @property
    def outlook(self) -> Outlook | None:
        """The accuracy to expect on new photos, and the weakest classes."""
        return self._saved.outlook

    @property
    def photos(self) -> Photos | None:
        return self._saved.photos

    def describe_calibration(self) -> str:
        if self.outlook:
            return self.outlook.describe()
        return "No images were left to calibrate on, so --accuracy needs `protect calibrate` first."

    def after(self, classifier: Classifier, held_out: HeldOut | None, photos: Photos | None) -> "Model":
        """This model with another classifier, calibrated on its held-out scores."""
        tree = classifier.tree
        calibration, outlook = (
            (Calibration.fit(tree, held_out), Outlook.of(tree, held_out)) if held_out else (None, None)
        )
        saved = replace(self._saved, tree=tree, calibration=calibration, outlook=outlook, photos=photos)
        return Model(saved, classifier, self.batch_size)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        check_destination(Path(path), overwrite)
        replace(self._saved, tensors=self.classifier.tensors()).save(Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the frozen weights, which the other process opens for itself."""
        from protect.opening import restore

        backbone = self.classifier.backbones[0]
        precision = "fp32" if backbone.dtype == torch.float32 else "bf16"
        saved = replace(self._saved, tensors={key: x.cpu() for key, x in self.classifier.tensors().items()})
        return restore, (saved, None, precision, backbone.device, self.batch_size)

    # Predicting.

    def predict(self, images: Any, labels: Sequence[str] | None = None, **options: Any) -> list[Prediction]:
        """`stream` as a list. An unreadable image raises."""
        results = []
        for result in self.stream(images, labels, **options):
            if isinstance(result, UnreadableImageError):
                raise result
            results.append(result)
        return results

    @on_our_terms()
    def stream(
        self,
        images: Any,
        labels: Sequence[str] | None = None,
        *,
        depth: int | None = None,
        under: str | None = None,
        accuracy: float | None = None,
        top: int = 1,
        cache: bool = False,
    ) -> Iterator[Prediction | UnreadableImageError]:
        """Label files, folders, bytes, PIL images or tensors, yielding an error in the place of an unreadable one.

        The answer is a leaf, or one of `labels`, or a node at `depth`, or a leaf `under` a node. With `accuracy`
        it is the deepest node that is right at least that often on images like those calibrated on.
        """
        if sum(option is not None for option in (labels, depth, under)) > 1:
            raise ValueError("Give only one of labels, depth and under.")
        if accuracy is not None and (labels, under) != (None, None):
            raise ValueError(
                "The accuracy is calibrated over the whole tree, so it cannot be kept with labels or under."
            )
        if top < 1 or (depth is not None and depth < 1):
            raise ValueError("top and depth count from 1.")
        question = self._question(labels, depth, under, accuracy)
        pictures = pictures_in(images, self.classifier.backbones[0].preprocessing)
        batches = self.classifier.batches(pictures, self.batch_size, cache)
        return chain.from_iterable(each_on_our_terms(prediction.answer(batches, question, top)))

    def _question(
        self, labels: Sequence[str] | None, depth: int | None, under: str | None, accuracy: float | None
    ) -> Question:
        tree, options, unlisted_weight = self.tree, None, 0.0
        if labels is not None:
            if isinstance(labels, str) or not labels or not all(label.strip() for label in labels):
                raise ValueError("labels must be a list of one or more names, none of them empty.")
            found = [tree.find(label) if tree.matches(label) else label for label in dict.fromkeys(labels)]
            options = [node for node in found if isinstance(node, int)]
            if len(options) < len(found):
                return self._by_name(tuple(found))
            unlisted_weight = self._saved.options.unlisted_weight
        elif depth is not None:
            options = cut_at_depth(tree, depth).nonzero().flatten().tolist()
        elif under is not None:
            options = tree.leaves[
                tree.contains(torch.tensor(tree.find(under, prefer_leaf=False)), tree.leaves)
            ].tolist()
        if accuracy is not None and not self.calibration:
            raise ValueError(
                "This model is not calibrated, so it cannot promise an accuracy. "
                "Run `protect calibrate` on labelled images that it was not trained on."
            )
        calibration = self.calibration or Calibration()
        threshold = None if accuracy is None else calibration.threshold(accuracy)
        return prediction.by_tree(self.classifier, calibration, Decoder(tree, options, threshold, unlisted_weight))

    # Labelled images.

    def _items(self, images: Any, reading: Reading | None) -> list[Datum]:
        return place_in_tree(labelled_from(images, reading), self.tree, reading)

    @on_our_terms()
    @speaking_aside()
    def calibrate(self, images: Any, reading: Reading | None = None) -> None:
        """Replace the calibration with one on labelled images, leaving out any that are like a training photo."""
        items = [item for item in self._items(images, reading) if item.label != INNER_LABEL]
        if not items:
            raise ValueError("Calibration needs images that are labelled with leaves.")
        spare = encode_photos(self.classifier, items, self.tree, self.batch_size, reading).with_role(Role.CHECK)
        seen = self.photos and self.photos.where(self.photos.is_fitted_on).with_role(Role.SEEN)
        photos = (seen + spare if seen else spare).without_copies()
        layout = self.classifier.layout if seen else [[photos.features.shape[1]]]
        held_out = Collection(photos, self.tree, layout).scored_by(self.classifier.score)
        if not held_out:
            raise ValueError(
                "The model was trained on all of these images, or on others of the same scenes. "
                "Calibrate it on photos that were taken apart from its training photos."
            )
        if left_out := len(spare) - len(held_out.labels):
            say(f"Left out {left_out:,} images that are copies, or are training photos or of their scenes")
        self._saved = self.after(self.classifier, held_out, photos)._saved

    @speaking_aside()
    def evaluate(self, images: Any, report: PathLike | None = None, reading: Reading | None = None) -> dict[str, Any]:
        """Every figure on labelled images, in percent. `report` names an HTML page to write as well."""
        assessment = self.assess(images, reading)
        if report:
            from protect.report import write_report

            with on_our_terms():
                write_report(assessment, Path(report))
        return assessment.metrics

    @on_our_terms()
    def assess(self, images: Any, reading: Reading | None = None) -> Assessment:
        return assess(self.classifier, self._saved, self._items(images, reading), self.batch_size, reading)

    # Changing it.

    @on_our_terms()
    @speaking_aside()
    def on_tree(self, tree: Tree, rename: Mapping[str, str] | None = None, drop: Names[str] = ()) -> "Model":
        """This model on another tree. A leaf that is still there keeps its photos, wherever it moved."""
        photos, old = self.photos, self.tree
        trained = old.leaf_nodes if not photos else photos.targets[photos.is_fitted_on].unique().tolist()
        changes = compare_trees(old, tree, rename or {}, drop, [] if self.classifier.is_zero_shot else trained)
        if photos:
            destinations = torch.tensor([changes.destinations.get(node, -1) for node in range(len(old))])
            photos = replace(photos, targets=destinations[photos.targets])
            photos = photos.where(photos.targets > 0) or None
        model = self.after(*self.classifier.refitted(tree, changes.origins, photos), photos)
        lost = " Its calibration cannot be rebuilt: run `protect calibrate`." if self.calibration else ""
        say(f"{changes.describe()}.{'' if model.calibration else lost}")
        return model


def check_destination(path: Path, overwrite: bool) -> None:
    if recorded_settings(path):
        raise FileExistsError(f"{path} holds a training run, whose records describe its model. Choose another folder.")
    if (path / DESCRIPTION_FILE).exists():
        if not overwrite:
            raise FileExistsError(f"{path} already holds a model. Choose another folder, or replace it with --force.")
        if b'"format_version"' not in (path / DESCRIPTION_FILE).read_bytes():
            raise FileExistsError(f"{path / DESCRIPTION_FILE} is another program's. A model needs a folder of its own.")
    elif path.exists() and not (path.is_dir() and all(map(is_leftover, path.iterdir()))):
        raise FileExistsError(f"{path} exists and is no model. A model needs a folder of its own.")
