"""A trained classifier over a tree: save it, predict with it, measure it, change it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Collection as Names
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from protect.asking import Asker
from protect.assessment import Assessment, assess
from protect.classifier import prediction
from protect.classifier.base import Classifier
from protect.classifier.calibration import Calibration, HeldOut
from protect.classifier.collection import Collection
from protect.classifier.inputs import pictures_in
from protect.classifier.outlook import Outlook
from protect.classifier.photos import Photos, Role
from protect.classifier.prediction import Prediction
from protect.classifier.saved_model import SavedModel
from protect.classifier.suggestion import CANDIDATES, Suggestion, suggest
from protect.console import say, speaking_aside
from protect.datasets.base import INNER_LABEL, Datum
from protect.datasets.own import place_in_tree
from protect.destination import check_destination
from protect.encoders.image_files import UnreadableImageError
from protect.encoders.pipeline import Batch, with_progress
from protect.guest import each_on_our_terms, on_our_terms
from protect.hierarchy.changes import Changes, compare_trees
from protect.hierarchy.decoding import node_probabilities
from protect.hierarchy.reading import WORDNET, Reading
from protect.hierarchy.tree import Tree
from protect.labelled import BATCH_SIZE, PathLike, encode_photos, labelled_from, taxonomy_of
from protect.unlabelled import not_yet_labelled
from protect.updating import are_harder, check_can_learn, describe_gain, edited


class Model:
    def __init__(self, saved: SavedModel, classifier: Classifier, batch_size: int = BATCH_SIZE) -> None:
        self._saved, self.classifier, self.batch_size = replace(saved, tensors={}), classifier, batch_size
        self._asker = Asker(classifier, saved.options.unlisted_weight)

    @property
    def tree(self) -> Tree:
        return self.classifier.tree

    @property
    def classes(self) -> list[str]:
        """The leaves' names."""
        return [self.tree.names[leaf] for leaf in self.tree.leaf_nodes]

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

    def after(
        self, classifier: Classifier, held_out: HeldOut | None, photos: Photos | None, has_hard_photos: bool = False
    ) -> "Model":
        """This model with another classifier, calibrated on its held-out scores."""
        tree, options = classifier.tree, replace(self._saved.options, has_hard_photos=has_hard_photos)
        saved = replace(self._saved, tree=tree, calibration=None, outlook=None, photos=photos, options=options)
        if held_out:
            saved.calibration = Calibration.fit(tree, held_out, has_hard_photos)
            saved.outlook = Outlook.of(tree, held_out, has_hard_photos)
        return Model(saved, classifier, self.batch_size)

    def as_saved(self) -> SavedModel:
        return replace(self._saved, tensors={key: x.cpu() for key, x in self.classifier.tensors().items()})

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        check_destination(Path(path), overwrite)
        self.as_saved().save(Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the frozen weights, which the other process opens for itself."""
        from protect.opening import restore

        backbone = self.classifier.backbones[0]
        precision = "int8" if backbone.uses_int8 else "fp32" if backbone.dtype == torch.float32 else "bf16"
        return restore, (self.as_saved(), None, precision, backbone.device, self.batch_size)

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
        if top < 1 or (depth is not None and depth < 1):
            raise ValueError("top and depth count from 1.")
        question = self._asker.question(self.calibration, labels, depth, under, accuracy)
        return chain.from_iterable(each_on_our_terms(prediction.answer(self._batches(images, cache), question, top)))

    def _batches(self, images: Any, cache: bool) -> Iterator[Batch]:
        pictures = pictures_in(images, self.classifier.backbones[0].preprocessing)
        return self.classifier.batches(pictures, self.batch_size, cache)

    def _array(self, images: Any, cache: bool, of: Callable[[Tensor], Tensor], width: int) -> np.ndarray:
        parts = [of(batch.whole()).detach() for batch in self._batches(images, cache)]
        return torch.cat(parts or [torch.empty(0, width)]).numpy()

    @on_our_terms()
    def embed(self, images: Any, *, cache: bool = False) -> np.ndarray:
        """[image, dim]: unit embeddings from the first image tower, as this model has tuned it."""
        dim = self.classifier.backbones[0].dim
        return self._array(images, cache, lambda features: F.normalize(features[:, :dim], dim=-1), dim)

    @on_our_terms()
    def predict_proba(self, images: Any, *, known: bool = False, cache: bool = False) -> np.ndarray:
        """[image, leaf], in the order of `classes`. What a row lacks of 1 is the chance that it is none of them.

        Images that are `known` to be of one of the classes get rows that sum to 1.
        """
        tree, calibration = self.tree, self.calibration or Calibration()

        def probabilities(features: Tensor) -> Tensor:
            logits, evidence, _ = self.classifier.score(features)
            logits = calibration.tempered(tree, logits)
            if known:
                return logits.double().softmax(-1)
            return node_probabilities(tree, logits, calibration.doubt(evidence))[:, tree.leaves]

        return self._array(images, cache, probabilities, len(tree.leaves))

    @on_our_terms()
    @speaking_aside()
    def suggest(self, images: Any, count: int = 50) -> list[Suggestion]:
        """The unlabelled images that are most worth labelling next. Those that the model has are left out."""
        if not 1 <= count <= CANDIDATES:
            raise ValueError(f"The count is from 1 to {CANDIDATES:,}. For more, update the model and ask again.")
        batches = with_progress(self._batches(images, cache=True), 0)
        unlabelled = not_yet_labelled(batches, self.photos.hashes if self.photos else ())
        suggestions = suggest(self.classifier, self.calibration or Calibration(), self.photos, unlabelled, count)
        if not suggestions:
            raise ValueError("None of these images is both readable and new to the model.")
        return suggestions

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
        return self._changed(self._compared(tree, rename or {}, drop), None)

    @on_our_terms()
    @speaking_aside()
    def update(
        self,
        images: Any = None,
        tree: PathLike | Tree | None = None,
        *,
        rename: Mapping[str, str] | None = None,
        drop: Names[str] = (),
        reading: Reading | None = None,
    ) -> "Model":
        """A new model with more photos or other classes. It needs none of the earlier photos.

        Without `tree`, the model's own is edited, and gains the classes that only `images` have.
        A photo that it knows takes the label that it is given now.
        """
        if images is None and tree is None and not rename and not drop:
            raise ValueError("There is nothing to update: give images, --tree, --rename or --drop.")
        if tree == WORDNET:
            raise ValueError("An update takes a tree file. `protect tree build` makes one from WordNet.")
        if images is not None:
            check_can_learn(self.classifier, self.photos, self.settings["TRAINER.NAME"])
        labelled = [] if images is None else labelled_from(images, reading)
        drop = [drop] if isinstance(drop, str) else drop
        if tree is None:
            is_typed = not (isinstance(images, str | os.PathLike) and os.path.isdir(images))
            changes = edited(
                self.tree, rename or {}, drop, () if reading and reading.skip_unknown else labelled, is_typed
            )
            taxonomy_of((), changes.new, None)  # which refuses classes that cannot be told apart
        else:
            changes = self._compared(taxonomy_of((), tree, reading), rename or {}, drop)
        items = place_in_tree(labelled, changes.new, reading)
        given = encode_photos(self.classifier, items, changes.new, self.batch_size, reading) if items else None
        return self._changed(changes, given and given.without_copies(), is_update=True)

    def _compared(self, tree: Tree, rename: Mapping[str, str], drop: Names[str]) -> Changes:
        photos = self.photos
        trained = self.tree.leaf_nodes if not photos else photos.targets[photos.is_fitted_on].unique().tolist()
        return compare_trees(self.tree, tree, rename, drop, [] if self.classifier.is_zero_shot else trained)

    def _changed(self, changes: Changes, given: Photos | None, is_update: bool = False) -> "Model":
        photos, told = self.photos and self.photos.moved(changes.destinations), [changes.describe()]
        if given:
            known = set(photos.hashes if photos else ())
            photos, corrected = photos.joined_by(given) if photos else (given, 0)
            corrections = f", and corrected the labels of {corrected:,}" if corrected else ""
            told.append(f"Added {len(set(given.hashes) - known):,} photos{corrections}")
        classifier, held_out = self.classifier.refitted(changes.new, changes.origins, photos or None)
        were_hard = given and self.outlook and are_harder(self.classifier, self.outlook, changes, given)
        model = self.after(classifier, held_out, photos or None, self._saved.options.has_hard_photos or bool(were_hard))
        if self.calibration and not model.calibration:
            told.append("Its calibration cannot be rebuilt: run `protect calibrate`")
        say(". ".join(told) + ".")
        if is_update and photos and held_out:
            say(describe_gain(model.tree, self.outlook, held_out, len(photos) - len(given or ())))
        return model
