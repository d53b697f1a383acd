"""A trained method as a model's classifier."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from protect.classifier.base import Classifier, Label
from protect.classifier.calibration import HeldOut
from protect.classifier.collection import Collection
from protect.classifier.estimation import sample_evenly
from protect.classifier.familiarity import Evidence, Scores
from protect.classifier.photos import Photos
from protect.classifier.regression import MAX_LANDMARKS, labels_of
from protect.classifier.saved_model import SavedModel, assign_tensors, learned_tensors
from protect.classifier.sharing import shared_out
from protect.encoders.backbone import Backbone
from protect.encoders.image_files import Picture
from protect.encoders.pipeline import Batch, Pipeline
from protect.hierarchy.tree import Tree
from protect.trainers.inference import Scorer, frozen_pipeline
from protect.trainers.method import Method
from protect.trainers.native import MODEL_NAME, native_trainer


class MethodClassifier(Classifier):
    """`photos` are those that it was trained on, by which it knows a familiar picture."""

    def __init__(self, method: Method, tree: Tree, photos: Photos | None = None) -> None:
        self.method, self.tree, self.backbones = method.eval(), tree, [method.backbone]
        self.is_zero_shot, self.changes_images = method.is_zero_shot, method.prompts_images
        self.scores_any_name = method.scores_any_name
        self.layout = [[photos.features.shape[1] if photos else method.backbone.dim]]
        self._shots, self._labels = torch.zeros(0, self.layout[0][0]), torch.zeros(0, dtype=torch.long)
        if photos and (shots := photos.where(photos.is_fitted_on)):
            chosen = sample_evenly(shots.targets, MAX_LANDMARKS, torch.Generator().manual_seed(0))
            self._shots = F.normalize(shots.features[chosen].float(), dim=-1)
            self._labels = labels_of(tree, shots.targets[chosen])

    @classmethod
    def restore(cls, saved: SavedModel, backbone: Backbone, source: object) -> "MethodClassifier":
        method_class = native_trainer(saved.settings["TRAINER.NAME"]).method_class
        # Built on the classes that it was trained on, which is what its tensors' shapes follow.
        method = method_class.from_settings(saved.settings, backbone, saved.tree.leaf_texts)
        assign_tensors(nn.ModuleDict({MODEL_NAME: method}), method.adopt(saved).tensors, source)
        return cls(method, saved.tree, saved.photos)

    def tensors(self) -> dict[str, Tensor]:
        return learned_tensors(nn.ModuleDict({MODEL_NAME: self.method}))

    def batches(self, pictures: Iterable[Picture], size: int, cached: bool = True) -> Iterator[Batch]:
        method, backbone = self.method, self.method.backbone
        prompted = Pipeline(backbone.preprocessing, backbone.device, method.encode_images)
        pipeline = prompted if method.prompts_images else frozen_pipeline(method, cached=cached)

        def encode(own: Iterable[Picture]) -> Iterator[Batch]:
            return (Batch(entries, rows.cpu()) for entries, rows in pipeline.batches(own, size))

        return shared_out(encode, pictures, size)

    def by_name(self, labels: Sequence[Label]) -> Callable[[Tensor], Tensor]:
        scorer = Scorer(self.method, [self.tree.texts[x] if isinstance(x, int) else x for x in labels])
        score = scorer.of_encoded if self.method.prompts_images else scorer
        return lambda features: score(features.to(self.method.backbone.device)).cpu()

    @cached_property
    def _leaf_logits(self) -> Callable[[Tensor], Tensor]:
        return self.by_name(self.tree.leaf_nodes)

    def score(self, features: Tensor, without: Tensor | None = None) -> Scores:
        logits, labels = self._leaf_logits(features), F.pad(self._labels, (1, 0), value=-1)
        shots = self._shots if len(self._shots) else features[:0]
        cosines = F.pad(F.normalize(features, dim=-1) @ shots.T, (1, 0))

        def evidence(best: Tensor) -> Evidence:
            own = labels == best[:, None]
            name = logits.gather(1, best[:, None])[:, 0]
            return Evidence((cosines * own).amax(-1), name, cosines.amax(-1), own.sum(-1).float())

        return Scores.of(logits, evidence, without)

    def refitted(
        self, tree: Tree, origins: Mapping[int, int], photos: Photos | None
    ) -> tuple[Classifier, HeldOut | None]:
        other = MethodClassifier(self.method, tree, photos)
        return other, Collection(photos, tree, other.layout).scored_by(other.score) if photos else None
